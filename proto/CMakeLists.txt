set(protos normd/v1/tensor normd/v1/norm normd/v1/service)
set(out ${CMAKE_CURRENT_BINARY_DIR})
list(TRANSFORM protos APPEND .proto OUTPUT_VARIABLE inputs)
list(TRANSFORM protos REPLACE "(.+)" "${out}/\\1.pb.cc" OUTPUT_VARIABLE sources)
list(APPEND sources ${out}/normd/v1/service.grpc.pb.cc)
list(TRANSFORM sources REPLACE "cc$" "h" OUTPUT_VARIABLE headers)

add_custom_command(
  OUTPUT ${sources} ${headers} ${out}/normd.binpb
  COMMAND protobuf::protoc -I . --cpp_out=${out} --descriptor_set_out=${out}/normd.binpb ${inputs}
  COMMAND protobuf::protoc -I . --grpc_out=${out}
    --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin> normd/v1/service.proto
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
  DEPENDS ${inputs})

add_custom_target(normd_generated DEPENDS ${headers})

add_library(normd_proto ${sources})
add_dependencies(normd_proto normd_generated)
set_target_properties(normd_proto PROPERTIES UNITY_BUILD OFF)
target_include_directories(normd_proto SYSTEM PUBLIC $<BUILD_INTERFACE:${out}>)
target_link_libraries(normd_proto PUBLIC gRPC::grpc++ protobuf::libprotobuf)
target_compile_options(normd_proto PRIVATE -w)
