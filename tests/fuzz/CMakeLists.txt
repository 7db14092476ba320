# Needs clang, and -fsanitize=fuzzer-no-link on everything: see ./run fuzz.
add_executable(npy_fuzzer npy_fuzzer.cc)
target_link_libraries(npy_fuzzer PRIVATE normd_files)

add_executable(safetensors_fuzzer safetensors_fuzzer.cc)
target_link_libraries(safetensors_fuzzer PRIVATE normd_files)

add_executable(token_fuzzer token_fuzzer.cc ${PROJECT_SOURCE_DIR}/server/security/token_file.cc)
target_link_libraries(token_fuzzer PRIVATE normd_engine)

add_executable(wire_fuzzer wire_fuzzer.cc)
target_link_libraries(wire_fuzzer PRIVATE normd_translate)

add_executable(write_seeds write_seeds.cc)
target_link_libraries(write_seeds PRIVATE normd_examples normd_files normd_server_proto normd_wire)

foreach(fuzzer npy_fuzzer safetensors_fuzzer token_fuzzer wire_fuzzer)
  target_link_options(${fuzzer} PRIVATE -fsanitize=fuzzer)
endforeach()
