find_package(GTest REQUIRED)

add_library(normd_examples reference/reference.cc support/example.cc support/random_example.cc)
target_include_directories(normd_examples PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(normd_examples PUBLIC normd::kernels absl::str_format)
if(NORMD_CUDA)
  target_sources(normd_examples PRIVATE support/gpu.cc)
endif()

add_library(normd_backends support/backends.cc)
target_link_libraries(normd_backends PUBLIC normd_examples GTest::gmock GTest::gtest_main)

# Test files are built as one unit for each program, and lightly optimized:
# parsing the same headers again would be most of a clean build.
function(normd_test name)
  cmake_parse_arguments(PARSE_ARGV 1 ARG "" "" "SOURCES;LIBRARIES")
  add_executable(${name} ${ARG_SOURCES})
  target_link_libraries(${name} PRIVATE normd_backends ${ARG_LIBRARIES})
  target_compile_options(${name} PRIVATE -Og)
  set_target_properties(${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  add_test(NAME ${name} COMMAND ${name} --gtest_brief=1)
  set_tests_properties(${name} PROPERTIES TIMEOUT 900)
endfunction()

normd_test(kernels_test SOURCES kernels/random_test.cc)
if(NORMD_CUDA)
  target_sources(kernels_test PRIVATE kernels/gpu_test.cc)
  add_subdirectory(bench)
endif()
