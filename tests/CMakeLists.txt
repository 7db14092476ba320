find_package(GTest REQUIRED)

add_library(normd_examples reference/reference.cc support/example.cc support/random_example.cc)
target_include_directories(normd_examples PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(normd_examples PUBLIC normd::kernels absl::str_format)
if(NORMD_CUDA)
  target_sources(normd_examples PRIVATE support/gpu.cc support/other_work.cu support/silu_error.cu)
endif()

add_library(normd_backends support/backends.cc)
target_link_libraries(normd_backends PUBLIC normd_examples GTest::gmock GTest::gtest_main)

# Test files are built as one unit for each program, and lightly optimized:
# parsing the same headers again would be most of a clean build.
option(NORMD_UNITY_TESTS "Compile each test program as one file" ON)
function(normd_test name)
  cmake_parse_arguments(PARSE_ARGV 1 ARG "" "" "SOURCES;LIBRARIES")
  add_executable(${name} ${ARG_SOURCES})
  target_link_libraries(${name} PRIVATE normd_backends ${ARG_LIBRARIES})
  target_compile_options(${name} PRIVATE -Og)
  set_target_properties(${name} PROPERTIES UNITY_BUILD ${NORMD_UNITY_TESTS} UNITY_BUILD_BATCH_SIZE 0)
  add_test(NAME ${name} COMMAND ${name} --gtest_brief=1 WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(${name} PROPERTIES TIMEOUT 900)
endfunction()

normd_test(kernels_test LIBRARIES normd_cases SOURCES
  kernels/copy_test.cc kernels/edges_test.cc kernels/fusions_test.cc kernels/hard_inputs_test.cc
  kernels/large_test.cc kernels/planner_test.cc kernels/problem_test.cc kernels/random_test.cc
  kernels/shards_test.cc kernels/spans_test.cc reference/reference_test.cc)
if(NORMD_CUDA)
  target_sources(kernels_test PRIVATE kernels/gpu_test.cc kernels/ordering_test.cc)
endif()

if(TARGET normd_c)
  normd_test(c_test LIBRARIES normd_c SOURCES kernels/c_api_test.cc)
endif()

if(NORMD_SERVICE)
  normd_test(engine_test LIBRARIES normd_engine SOURCES
    server/admission_test.cc server/arrival_gate_test.cc server/base_test.cc server/engine_test.cc
    server/chunk_receiver_test.cc server/load_shedder_test.cc server/pool_test.cc server/share_test.cc
    server/store_test.cc server/sync_test.cc)
  normd_test(service_test LIBRARIES normd_server normd_load SOURCES
    client/load_test.cc client/npy_test.cc server/chunked_test.cc server/guard_test.cc
    server/lifecycle_test.cc server/limits_test.cc server/poller_test.cc server/refusal_test.cc server/security_test.cc
    server/service_test.cc server/token_file_test.cc server/transport_test.cc wire/codec_test.cc
    wire/convert_test.cc)
  add_executable(client_relay client/relay.cc)
  target_link_libraries(client_relay PRIVATE normd::client)
  add_test(NAME programs_test
    COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/client/programs_test.sh ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
endif()

add_subdirectory(compat)
if(NORMD_FUZZ)
  add_subdirectory(fuzz)
endif()
