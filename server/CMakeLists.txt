find_package(prometheus-cpp CONFIG REQUIRED)
find_package(spdlog REQUIRED)

# Links no gRPC and no protobuf.
add_library(normd_engine
  device/cpu_device.cc device/open.cc device/pool.cc
  engine/engine.cc engine/job.cc engine/scheduler.cc engine/sync_groups.cc
  rpc/arrival_gate.cc)
target_include_directories(normd_engine PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(normd_engine PUBLIC normd::kernels absl::str_format Threads::Threads)
if(NORMD_CUDA)
  target_sources(normd_engine PRIVATE device/cuda_device.cc)
endif()

add_library(normd_server metrics.cc rpc/service.cc rpc/tensor_call.cc rpc/translate.cc server.cc)
target_compile_definitions(normd_server PUBLIC NORMD_VERSION="${PROJECT_VERSION}")
target_link_libraries(normd_server
  PUBLIC normd_engine normd_wire spdlog::spdlog
  PRIVATE gRPC::grpc++_reflection prometheus-cpp::pull)

set(health ${CMAKE_CURRENT_BINARY_DIR}/grpc/health/v1/health.pb)
add_custom_command(OUTPUT ${health}.cc ${health}.h
  COMMAND protobuf::protoc -I rpc --cpp_out=${CMAKE_CURRENT_BINARY_DIR} rpc/grpc/health/v1/health.proto
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
  DEPENDS rpc/grpc/health/v1/health.proto)

add_executable(normd flags.cc main.cc ${health}.cc)
target_include_directories(normd SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(normd PRIVATE normd_server absl::synchronization CLI11::CLI11)
target_compile_options(normd PRIVATE -Og)  # Runs once, and CLI11 is slow to optimize.
