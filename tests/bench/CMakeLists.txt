find_package(CLI11 REQUIRED)

add_library(normd_bench_cases cases.cc)
target_link_libraries(normd_bench_cases PUBLIC normd_examples)

add_executable(kernel_bench kernel_bench.cc rig.cc device_ops.cu)
target_link_libraries(kernel_bench PRIVATE normd_bench_cases CLI11::CLI11)
target_compile_options(kernel_bench PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Og>)
