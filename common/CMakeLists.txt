add_library(tensorlend_common STATIC
  address.cc backends.cc copier.cc device.cc dlpack.cc dtype.cc frames.cc host_copy.cc layout.cc
  messages.cc npu_backend.cc ref.cc shm_backend.cc text.cc
  bulk_copy.cc cgroup.cc parallel.cc parse_cost.cc plane_copy.cc
  channels/bell.cc channels/errors.cc channels/manifest.cc channels/options.cc
  cuda/backend.cc cuda/copy.cc cuda/driver.cc cuda/fence.cc cuda/gpu.cc cuda/identity.cc
  cuda/pinned_backend.cc
  files/errors.cc files/input_file.cc files/temp_folder.cc
  host_port.cc secrets.cc rpc/dial_plan.cc
  onnx/model_file.cc)
target_include_directories(tensorlend_common PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include> $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>)
target_compile_features(tensorlend_common PUBLIC cxx_std_20)
target_link_libraries(tensorlend_common
  PUBLIC tensorlend_proto dlpack::dlpack absl::check absl::flat_hash_map absl::log
    absl::statusor absl::str_format absl::time Threads::Threads
  PRIVATE CUDA::cuda_headers ${CMAKE_DL_LIBS} nlohmann_json::nlohmann_json utf8_range::utf8_validity)

# Apart from the rest, so that the Python extension does not load ONNX Runtime.
add_library(tensorlend_common_ort STATIC
  ort_dlpack.cc ort_view.cc onnx/library.cc onnx/run.cc onnx/scratch.cc onnx/session.cc
  onnx/signature.cc)
target_link_libraries(tensorlend_common_ort PUBLIC tensorlend_common tensorlend::onnxruntime
  PRIVATE ${CMAKE_DL_LIBS} nlohmann_json::nlohmann_json)

# Apart too, so that a local client does not load gRPC. It uses only headers of the rest.
add_library(tensorlend_dial STATIC rpc/dial.cc rpc/room.cc)
target_include_directories(tensorlend_dial PUBLIC
  "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include;${PROJECT_SOURCE_DIR}>")
target_link_libraries(tensorlend_dial PUBLIC gRPC::grpc++ absl::statusor absl::synchronization)
