// What spinning costs when there are more processes than cores.
#include <sys/wait.h>
#include <unistd.h>

#include <functional>
#include <optional>
#include <vector>

#include "absl/log/check.h"
#include "benchmark/benchmark.h"
#include "tensorlend/client.h"
#include "tests/benchmarks/harness.h"
#include "tests/cpp/daemon_process.h"

namespace tensorlend::benchmarks {
namespace {

constexpr int kSenders = 8;
constexpr int kReceivers = 3;
constexpr int kMessagesEach = 10000;

// Runs `body` in a new process, which tells it when to say that it is ready.
pid_t Spawn(const std::function<void(const std::function<void()>&)>& body) {
  int ready[2];
  PCHECK(pipe(ready) == 0);
  const pid_t pid = fork();
  PCHECK(pid >= 0);
  if (pid == 0) {
    body([&] { close(ready[1]); });
    _exit(0);
  }
  close(ready[1]);
  char nothing = 0;
  PCHECK(read(ready[0], &nothing, 1) == 0);
  close(ready[0]);
  return pid;
}

// Returns the seconds for each message sent.
double Stream(const testing::DaemonProcess& daemon, const std::string& group,
              std::optional<absl::Duration> spin) {
  std::vector<pid_t> processes;
  processes.reserve(kReceivers + kSenders);
  for (int i = 0; i < kReceivers; ++i) {
    processes.push_back(Spawn([&](const auto& ready) {
      Client client = daemon.Connect();
      Receiver receiver =
          client
              .OpenReceiver("crowd",
                            {.group = group, .senders = kSenders, .spin = spin})
              .value();
      ready();
      absl::Status status;
      while (status.ok()) status = receiver.Receive().status();
      CHECK(IsOutOfRange(status)) << status;
    }));
  }
  int go[2];
  PCHECK(pipe(go) == 0);
  for (int i = 0; i < kSenders; ++i) {
    processes.push_back(Spawn([&](const auto& ready) {
      Client client = daemon.Connect();
      Sender sender = client.OpenSender("crowd", {.spin = spin}).value();
      close(go[1]);
      ready();
      char nothing = 0;
      PCHECK(read(go[0], &nothing, 1) == 0);
      for (int sent = 0; sent < kMessagesEach; ++sent) {
        CHECK_OK(sender.Send(sender.Empty({1024}).value()));
      }
      CHECK_OK(sender.Finish());
    }));
  }
  const double seconds = SecondsPerCall(1, [&] {
    close(go[1]);
    for (const pid_t pid : processes) {
      int status = -1;
      waitpid(pid, &status, 0);
      CHECK_EQ(status, 0);
    }
  });
  close(go[0]);
  daemon.Connect()
      .DeleteChannel("crowd")
      .IgnoreError();  // Only a group keeps it.
  return seconds / (kSenders * kMessagesEach);
}

void Crowd(benchmark::State& state, const std::string& group) {
  const testing::DaemonProcess daemon;
  Interleave(
      state,
      {{"ours", [&] { return Stream(daemon, group, std::nullopt); }},
       {"floor", [&] { return Stream(daemon, group, absl::ZeroDuration()); }}});
}

BENCHMARK_CAPTURE(Crowd, group, "workers")->UseManualTime();
BENCHMARK_CAPTURE(Crowd, broadcast, "")->UseManualTime();

}  // namespace
}  // namespace tensorlend::benchmarks
