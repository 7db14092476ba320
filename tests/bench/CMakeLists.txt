find_package(CLI11 REQUIRED)

add_library(normd_cases cases.cc random_cases.cc sweep.cc)
target_link_libraries(normd_cases PUBLIC normd_examples)
target_compile_options(normd_cases PRIVATE -Og)

if(NORMD_CUDA)
  add_executable(kernel_bench device_ops.cu kernel_bench.cc rig.cc)
  target_link_libraries(kernel_bench PRIVATE normd_cases CLI11::CLI11)
  target_compile_options(kernel_bench PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Og>)
endif()

add_executable(cost_terms cost_terms.cc)
target_link_libraries(cost_terms PRIVATE normd_cases)

add_executable(cpu_bench cpu_bench.cc)
target_link_libraries(cpu_bench PRIVATE normd_cases)

if(NORMD_SERVICE)
  add_executable(echo_server echo_server.cc)
  target_link_libraries(echo_server PRIVATE normd_allocator normd_wire)
endif()
