find_path(NORMD_DLPACK_INCLUDE_DIR dlpack/dlpack.h)
if(NOT NORMD_DLPACK_INCLUDE_DIR)
  if(SKBUILD)
    message(FATAL_ERROR "The wheel needs dlpack/dlpack.h, which Debian and Ubuntu have in libdlpack-dev")
  endif()
  message(WARNING "No dlpack/dlpack.h, so libnormd.so and the Python module are not built")
  return()
endif()

add_library(normd_device_plan OBJECT device_plan.cc dlpack.cc)
target_include_directories(normd_device_plan PUBLIC ${PROJECT_SOURCE_DIR} ${NORMD_DLPACK_INCLUDE_DIR})
target_link_libraries(normd_device_plan PUBLIC normd_kernels)

function(normd_shared_library target)
  target_link_libraries(${target} PRIVATE normd_device_plan)
  # The CPU's threads outlive any call, so their code must never be unloaded.
  target_link_options(${target} PRIVATE LINKER:--as-needed LINKER:-z,nodelete
    LINKER:--version-script=${PROJECT_SOURCE_DIR}/kernels/c/exports.map)
endfunction()

add_library(normd_c SHARED normd.cc)
normd_shared_library(normd_c)
target_include_directories(normd_c INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/kernels/include>)
target_compile_definitions(normd_c PRIVATE NORMD_VERSION="${PROJECT_VERSION}")
set_target_properties(normd_c PROPERTIES
  OUTPUT_NAME normd SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

add_subdirectory(../python ${CMAKE_CURRENT_BINARY_DIR}/python)
