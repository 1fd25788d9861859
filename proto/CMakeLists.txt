# The messages are a library of their own, so that clients need not link gRPC.
add_library(tensorlend_proto STATIC
  tensorlend/onnx/outline.proto tensorlend/v1/channel.proto tensorlend/v1/ring.proto
  tensorlend/v1/local.proto tensorlend/v1/message.proto tensorlend/v1/store.proto
  tensorlend/v1/tensor.proto)
protobuf_generate(TARGET tensorlend_proto)
target_include_directories(tensorlend_proto SYSTEM PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_BINARY_DIR}>)
target_link_libraries(tensorlend_proto PUBLIC protobuf::libprotobuf)

add_library(tensorlend_grpc STATIC tensorlend/v1/service.proto)
protobuf_generate(TARGET tensorlend_grpc)
protobuf_generate(TARGET tensorlend_grpc LANGUAGE grpc
  GENERATE_EXTENSIONS .grpc.pb.h .grpc.pb.cc
  PLUGIN "protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>")
target_link_libraries(tensorlend_grpc PUBLIC tensorlend_proto gRPC::grpc++)

# Generated files share their private names.
set_target_properties(tensorlend_proto tensorlend_grpc PROPERTIES UNITY_BUILD OFF)
target_compile_options(tensorlend_proto PRIVATE -w)
target_compile_options(tensorlend_grpc PRIVATE -w)
