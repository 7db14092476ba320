# Outside a wheel's build, the module goes into build/python for the tests.
if(SKBUILD)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
elseif(NORMD_TESTS)
  find_package(Python 3.10 COMPONENTS Interpreter Development.Module)
endif()
if(NOT Python_Development.Module_FOUND)
  return()
endif()

set(package ${PROJECT_BINARY_DIR}/python/normd_kernels)
add_library(normd_python MODULE call.cc exchange.cc module.cc plans.cc)
normd_shared_library(normd_python)
target_link_libraries(normd_python PRIVATE Python::Module)
# The stable ABI lets one wheel serve every Python from 3.10 on.
target_compile_definitions(normd_python PRIVATE Py_LIMITED_API=0x030a0000 NORMD_VERSION="${PROJECT_VERSION}")
set_target_properties(normd_python PROPERTIES
  PREFIX "" OUTPUT_NAME _native SUFFIX .abi3.so LIBRARY_OUTPUT_DIRECTORY ${package})
configure_file(src/normd_kernels/__init__.py ${package}/__init__.py COPYONLY)

if(SKBUILD)
  install(TARGETS normd_python DESTINATION normd_kernels COMPONENT python)
endif()
