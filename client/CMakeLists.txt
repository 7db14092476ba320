find_package(nlohmann_json REQUIRED)

add_library(normd_client cpp/client.cc)
add_library(normd::client ALIAS normd_client)
target_include_directories(normd_client PUBLIC cpp/include)
target_link_libraries(normd_client PUBLIC normd_proto absl::span absl::statusor PRIVATE normd_wire)

add_library(normd_npy cli/npy.cc)
target_include_directories(normd_npy PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(normd_npy PUBLIC normd::kernels)

add_executable(normctl cli/bench.cc cli/call.cc cli/main.cc cli/request.cc)
target_compile_definitions(normctl PRIVATE NORMD_VERSION="${PROJECT_VERSION}")
target_link_libraries(normctl PRIVATE
  normd::client normd_npy normd_wire absl::str_format absl::synchronization CLI11::CLI11
  nlohmann_json::nlohmann_json)
set_source_files_properties(cli/main.cc PROPERTIES COMPILE_OPTIONS -Og)  # CLI11 is slow to optimize.
