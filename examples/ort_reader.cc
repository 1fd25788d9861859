// Runs an ONNX model on tensors that another process has put, without copying
// them, and puts the outputs back as a bundle.
//
//   client.put({"x": array}, "inputs")            # Python
//   ort_reader model.onnx inputs outputs          # finds $TENSORLEND_ADDRESS
//   client.get("outputs").numpy()                 # Python
//
// The input bundle needs a member for each of the model's inputs.
#include <cstddef>
#include <cstdlib>
#include <exception>
#include <iostream>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "onnxruntime_cxx_api.h"
#include "tensorlend/bundle.h"
#include "tensorlend/client.h"
#include "tensorlend/ort.h"
#include "tensorlend/tensor.h"

namespace {

namespace tl = tensorlend;

// Throws what ONNX Runtime throws.
absl::StatusOr<tl::Bundle> Infer(Ort::Session& session,
                                 const tl::Bundle& inputs) {
  Ort::IoBinding binding(session);
  for (const std::string& name : session.GetInputNames()) {
    absl::StatusOr<tl::Tensor> tensor = inputs.Find(name);
    if (!tensor.ok()) return tensor.status();
    // A view of the shared bytes, which it keeps alive.
    absl::StatusOr<Ort::Value> value = tl::ToOrtValue(*tensor);
    if (!value.ok()) return value.status();
    binding.BindInput(name.c_str(), *value);
  }
  const std::vector<std::string> names = session.GetOutputNames();
  const auto cpu =
      Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault);
  for (const std::string& name : names) binding.BindOutput(name.c_str(), cpu);

  session.Run(Ort::RunOptions(), binding);

  std::vector<Ort::Value> values = binding.GetOutputValues();
  std::vector<tl::Bundle::Member> outputs;
  for (size_t i = 0; i < names.size(); ++i) {
    absl::StatusOr<tl::Tensor> tensor = tl::FromOrtValue(std::move(values[i]));
    if (!tensor.ok()) return tensor.status();
    outputs.emplace_back(names[i], *std::move(tensor));
  }
  return tl::Bundle(std::move(outputs));
}

absl::Status Run(const char* model, const char* input_name,
                 const char* output_name) try {
  Ort::Env env(ORT_LOGGING_LEVEL_FATAL, "ort_reader");
  Ort::Session session(env, model, Ort::SessionOptions());

  absl::StatusOr<tl::Client> client = tl::Client::Connect();
  if (!client.ok()) return client.status();
  absl::StatusOr<tl::Bundle> inputs = client->GetBundle(input_name);
  if (!inputs.ok()) return inputs.status();
  absl::StatusOr<tl::Bundle> outputs = Infer(session, *inputs);
  if (!outputs.ok()) return outputs.status();
  std::cout << "Bytes copied to read the inputs: " << client->copied_bytes()
            << "\n";

  // The outputs are in ONNX Runtime's private memory, so this copies them once.
  absl::StatusOr<std::string> ref =
      client->Put(*std::move(outputs), {.name = output_name});
  if (!ref.ok()) return ref.status();
  std::cout << "Bytes copied in all: " << client->copied_bytes() << "\n";
  return absl::OkStatus();
} catch (const std::exception& error) {
  return absl::UnknownError(error.what());
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 4) {
    std::cerr << "Usage: ort_reader MODEL.onnx INPUT_NAME OUTPUT_NAME\n";
    return 2;
  }
  setenv("ORT_DISABLE_TELEMETRY", "1", /*replace=*/1);
  const absl::Status status = Run(argv[1], argv[2], argv[3]);
  if (!status.ok()) std::cerr << "ort_reader: " << status.message() << "\n";
  return status.ok() ? 0 : 1;
}
