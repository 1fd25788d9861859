// The daemon's program, which `tensorlend serve` runs.
#include <CLI/CLI.hpp>
#include <cstdlib>
#include <filesystem>
#include <iostream>
#include <string>

#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "server/daemon.h"

// Only misdeclared options could throw.
// NOLINTNEXTLINE(bugprone-exception-escape)
int main(int argc, char** argv) {
  namespace tl = tensorlend::internal;
  // Official builds of ONNX Runtime report usage unless told not to.
  setenv("ORT_DISABLE_TELEMETRY", "1", /*replace=*/1);
  absl::InitializeLog();
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kWarning);

  tl::DaemonOptions options;
  double idle_seconds = 5;
  std::string scratch;
  CLI::App app("Holds tensors and lends them to other processes.",
               "tensorlend serve");
  app.add_option("--address", options.address,
                 "Where to listen, as unix:///dir/name.sock. Default: "
                 "$TENSORLEND_ADDRESS, or else this user's default socket.");
  const auto add_limit = [&](const char* flag, const char* variable,
                             std::optional<std::string>& limit,
                             const char* help) {
    app.add_option(flag, limit, help)->type_name("SIZE")->envname(variable);
  };
  add_limit("--memory-limit", "TENSORLEND_MEMORY_LIMIT", options.memory_limit,
            "The most CPU memory for tensors, such as 512MB or 2GiB. Default: "
            "half of the machine's or the cgroup's.");
  add_limit("--gpu-memory-limit", "TENSORLEND_GPU_MEMORY_LIMIT",
            options.gpu_memory_limit, "For each GPU. Default: half of it.");
  add_limit("--pinned-memory-limit", "TENSORLEND_PINNED_MEMORY_LIMIT",
            options.pinned_memory_limit, "For the device cuda_host.");
  add_limit("--npu-memory-limit", "TENSORLEND_NPU_MEMORY_LIMIT",
            options.npu_memory_limit, "For each NPU.");
  app.add_flag(
         "--cuda-legacy-ipc", options.backends.cuda_legacy_ipc,
         "Share GPU memory as cudaIpcMemHandle, which needs a live daemon "
         "and cannot be read-only.")
      ->envname("TENSORLEND_CUDA_LEGACY_IPC");
  app.add_option(
         "--npu", options.backends.npus,
         "The allocator of npu:0, npu:1 and so on: a dma-buf heap's path, "
         "or \"emulate\". Default: /dev/dma_heap/system.")
      ->delimiter(',')
      ->envname("TENSORLEND_NPU");
  app.add_option("--model", options.models,
                 "Publish an ONNX model before serving. NAME@cuda:0=PATH puts "
                 "it on a GPU.")
      ->type_name("NAME=PATH");
  app.add_option("--onnxruntime", options.onnxruntime,
                 "The ONNX Runtime library to run models with, or "
                 "\"built-in\". Default: the onnxruntime "
                 "Python package's, if it is installed beside tensorlend.")
      ->type_name("PATH")
      ->envname("TENSORLEND_ONNXRUNTIME");
  app.add_option("--concurrent-runs", options.concurrent_runs,
                 "How many runs go at once; 0 refuses them.")
      ->check(CLI::Range(0, 1024))
      ->capture_default_str()
      ->envname("TENSORLEND_CONCURRENT_RUNS");
  app.add_flag("--prepack", options.prepack,
               "Keep a private, repacked copy of each model's weights, which "
               "is faster for small "
               "batches.")
      ->envname("TENSORLEND_PREPACK");
  app.add_option("--idle-seconds", idle_seconds,
                 "How long freed memory is kept for reuse.")
      ->check(CLI::Range(0.01, 1e9))
      ->capture_default_str()
      ->envname("TENSORLEND_IDLE_SECONDS");
  // For the Python package's serve().
  app.add_option("--python-onnxruntime", options.python_onnxruntime)->group("");
  app.add_option("--parent-fd", options.parent_fd)->group("");
  app.add_option("--remove-directory", scratch)->group("");
  CLI11_PARSE(app, argc, argv);
  options.idle_time = absl::Seconds(idle_seconds);

  const absl::Status status = tl::RunDaemon(options);
  std::error_code ignored;
  std::filesystem::remove(scratch, ignored);  // Only if it is empty.
  if (!status.message().empty()) {
    std::cerr << "tensorlend: " << status.message() << '\n';
  }
  return status.ok() ? EXIT_SUCCESS : EXIT_FAILURE;
}
