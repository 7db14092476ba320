find_package(OpenSSL REQUIRED)
find_package(prometheus-cpp CONFIG REQUIRED)
find_package(spdlog REQUIRED)

# Links no gRPC and no protobuf.
add_library(normd_engine
  base/budget.cc base/cores.cc base/workers.cc
  device/cpu_device.cc device/open.cc device/pool.cc device/self_test.cc
  engine/attachments.cc engine/device_memory.cc engine/engine.cc engine/executor.cc engine/chunk_receiver.cc
  engine/job.cc engine/plan_cache.cc engine/scheduler.cc engine/storage.cc engine/sync_groups.cc
  engine/update_locks.cc
  rpc/arrival_gate.cc rpc/load_shedder.cc
  store/regions.cc store/residents.cc store/shared_file.cc)
target_include_directories(normd_engine PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(normd_engine PUBLIC normd::kernels absl::cord absl::str_format Threads::Threads)
if(NORMD_CUDA)
  target_sources(normd_engine PRIVATE device/copy_kernel.cu device/cuda_device.cc device/cuda_stream.cc)
endif()

# Others' protocols, which the server speaks.
set(out ${CMAKE_CURRENT_BINARY_DIR})
file(READ rpc/grpc/reflection/v1/reflection.proto reflection)
string(REPLACE "grpc.reflection.v1;" "grpc.reflection.v1alpha;" reflection "${reflection}")
file(CONFIGURE OUTPUT ${out}/grpc/reflection/v1alpha/reflection.proto CONTENT "${reflection}")
set(standard grpc/health/v1/health grpc/reflection/v1/reflection grpc/reflection/v1alpha/reflection)
list(TRANSFORM standard APPEND .proto OUTPUT_VARIABLE inputs)
list(TRANSFORM standard REPLACE "(.+)" "${out}/\\1.pb.cc" OUTPUT_VARIABLE sources)
list(APPEND sources ${out}/inference.pb.cc)
list(TRANSFORM sources REPLACE "cc$" "h" OUTPUT_VARIABLE headers)
add_custom_command(OUTPUT ${sources} ${headers}
  COMMAND protobuf::protoc -I rpc -I ${out} --cpp_out=${out} ${inputs}
  COMMAND protobuf::protoc -I rpc/inference --cpp_out=${out} rpc/inference/inference.proto
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
  DEPENDS rpc/grpc/health/v1/health.proto rpc/grpc/reflection/v1/reflection.proto rpc/inference/inference.proto)
add_custom_target(normd_server_generated DEPENDS ${headers})
add_library(normd_server_proto ${sources})
add_dependencies(normd_server_proto normd_server_generated)
set_target_properties(normd_server_proto PROPERTIES UNITY_BUILD OFF)
target_include_directories(normd_server_proto SYSTEM PUBLIC ${out})
target_link_libraries(normd_server_proto PUBLIC protobuf::libprotobuf)
target_compile_options(normd_server_proto PRIVATE -w -O1)

add_library(normd_translate rpc/inference/infer.cc rpc/inference/models.cc rpc/translate.cc)
target_link_libraries(normd_translate PUBLIC normd_engine normd_server_proto normd_wire)

add_library(normd_server
  base/socket.cc gauges.cc lifecycle.cc server.cc
  rpc/call.cc rpc/gated_call.cc rpc/submit.cc rpc/unary_call.cc
  rpc/health/health.cc rpc/inference/service.cc rpc/reflection/reflection.cc
  rpc/norm/call_stream.cc rpc/norm/chunked_call.cc rpc/norm/chunked_stream.cc rpc/norm/service.cc
  rpc/norm/transfer_calls.cc
  rpc/transport/connections.cc rpc/transport/lent_socket.cc rpc/transport/listener.cc
  rpc/transport/poller.cc rpc/transport/reactor.cc
  security/tls.cc security/token_file.cc security/tokens.cc security/watched_files.cc
  telemetry/http_server.cc telemetry/library_logs.cc telemetry/log.cc telemetry/metrics.cc
  telemetry/nvml.cc)
target_compile_definitions(normd_server PUBLIC NORMD_VERSION="${PROJECT_VERSION}")
target_link_libraries(normd_server
  PUBLIC normd_translate spdlog::spdlog
  PRIVATE nlohmann_json::nlohmann_json OpenSSL::SSL prometheus-cpp::core ${CMAKE_DL_LIBS})

if(TARGET absl::log_initialize)
  target_link_libraries(normd_server PRIVATE absl::log_globals absl::log_initialize absl::log_sink_registry)
endif()

add_executable(normd flag_sources.cc flag_values.cc flags.cc main.cc)
target_link_libraries(normd PRIVATE normd_allocator normd_server absl::time CLI11::CLI11)
target_compile_options(normd PRIVATE -Og)  # Runs once, and CLI11 is slow to optimize.
