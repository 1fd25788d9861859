// The daemon's program, which `tensorlend serve` runs.
#include <CLI/CLI.hpp>
#include <cstdlib>
#include <filesystem>
#include <iostream>
#include <string>

#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "server/daemon.h"

// NOLINTNEXTLINE(bugprone-exception-escape): only if the options are
// misdeclared.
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
  app.add_option(
         "--memory-limit", options.memory_limit,
         "The most memory for tensors, such as 512MB or 2GiB. Default: half of "
         "the machine's or the cgroup's.")
      ->type_name("SIZE")
      ->envname("TENSORLEND_MEMORY_LIMIT");
  app.add_option("--idle-seconds", idle_seconds,
                 "How long freed memory is kept for reuse.")
      ->check(CLI::Range(0.01, 1e9))
      ->capture_default_str()
      ->envname("TENSORLEND_IDLE_SECONDS");
  // For the Python package's serve().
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
