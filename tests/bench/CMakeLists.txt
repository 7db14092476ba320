find_package(CLI11 REQUIRED)

if(NORMD_CUDA)
  add_executable(kernel_bench cases.cc device_ops.cu kernel_bench.cc rig.cc)
  target_link_libraries(kernel_bench PRIVATE normd_examples CLI11::CLI11)
  target_compile_options(kernel_bench PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Og>)
endif()

add_executable(cpu_bench cases.cc cpu_bench.cc)
target_link_libraries(cpu_bench PRIVATE normd_examples)

if(NORMD_SERVICE)
  add_executable(echo_server echo_server.cc)
  target_link_libraries(echo_server PRIVATE normd_allocator normd_wire)
endif()
