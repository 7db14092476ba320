find_package(CLI11 REQUIRED)

add_library(normd_cases kernels/cases.cc kernels/random_cases.cc kernels/sweep.cc)
target_link_libraries(normd_cases PUBLIC normd_examples)
target_compile_options(normd_cases PRIVATE -Og)

if(NORMD_CUDA)
  add_executable(kernel_bench kernels/device_ops.cu kernels/kernel_bench.cc kernels/rig.cc)
  target_link_libraries(kernel_bench PRIVATE normd_cases CLI11::CLI11)
  target_compile_options(kernel_bench PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Og>)
endif()

add_executable(cost_terms kernels/cost_terms.cc)
target_link_libraries(cost_terms PRIVATE normd_cases)

add_executable(cpu_bench kernels/cpu_bench.cc)
target_link_libraries(cpu_bench PRIVATE normd_cases)

if(NORMD_SERVICE)
  add_executable(echo_server service/echo_server.cc)
  target_link_libraries(echo_server PRIVATE normd_allocator normd_wire)
endif()
