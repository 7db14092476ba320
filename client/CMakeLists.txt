find_package(OpenSSL REQUIRED)
add_library(normd_client
  cpp/affinity.cc cpp/chunked.cc cpp/client.cc cpp/connection.cc cpp/messages.cc cpp/streams.cc)
add_library(normd::client ALIAS normd_client)
target_include_directories(normd_client PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/cpp/include>)
target_compile_features(normd_client PUBLIC cxx_std_20)
target_link_libraries(normd_client PUBLIC normd_proto absl::span absl::statusor PRIVATE normd_wire OpenSSL::Crypto)

# Debian's CMake package for libzip needs its command-line tools too.
find_library(NORMD_ZIP_LIBRARY zip REQUIRED)
find_path(NORMD_ZIP_INCLUDE_DIR zip.h REQUIRED)
add_library(normd_files
  files/array.cc files/io.cc files/npy.cc files/npz.cc files/safetensors.cc files/tensor_files.cc)
target_include_directories(normd_files SYSTEM PRIVATE ${NORMD_ZIP_INCLUDE_DIR})
target_include_directories(normd_files PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(normd_files PUBLIC normd::kernels PRIVATE nlohmann_json::nlohmann_json ${NORMD_ZIP_LIBRARY})

add_library(normd_load
  load/html.cc load/region.cc load/report.cc load/runner.cc load/sender.cc load/verifier.cc
  load/workload.cc)
target_link_libraries(normd_load
  PUBLIC normd::client normd_files normd_wire absl::str_format nlohmann_json::nlohmann_json)

add_executable(normctl
  cli/bench.cc cli/call.cc cli/health.cc cli/main.cc cli/progress.cc cli/request.cc cli/save.cc)
target_compile_definitions(normctl PRIVATE NORMD_VERSION="${PROJECT_VERSION}")
target_link_libraries(normctl PRIVATE normd_allocator normd_load normd_server_proto CLI11::CLI11)
set_source_files_properties(cli/main.cc files/safetensors.cc load/report.cc load/workload.cc
  PROPERTIES COMPILE_OPTIONS -Og)  # These run once, and their libraries are slow to optimize.
