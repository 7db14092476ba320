add_library(normd_wire codec.cc convert.cc shards.cc transport.cc)
target_include_directories(normd_wire PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>)
target_link_libraries(normd_wire PUBLIC normd::kernels normd_proto PRIVATE absl::synchronization)
