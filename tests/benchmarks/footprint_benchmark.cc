// The daemon's memory for many small named values. Each iteration adds one.
#include <array>
#include <cstdint>
#include <cstring>
#include <fstream>
#include <string>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "benchmark/benchmark.h"
#include "tensorlend/client.h"
#include "tests/benchmarks/harness.h"
#include "tests/cpp/daemon_process.h"

namespace tensorlend::benchmarks {
namespace {

using Contents = std::array<int64_t, 2>;

Contents ContentsOf(int64_t index) { return {index, ~index}; }

// Too long for std::string to keep inline, as real names often are.
std::string NameOf(int64_t index) {
  return absl::StrFormat("features/user/%010d", index);
}

// Anonymous memory, resident or swapped. It excludes the shared segments.
double PrivateBytes(pid_t process) {
  std::ifstream status(absl::StrCat("/proc/", process, "/status"));
  double total_kib = 0;
  for (std::string word; status >> word;) {
    double kib = 0;
    if (word == "RssAnon:" || word == "VmSwap:") status >> kib;
    total_kib += kib;
  }
  CHECK_GT(total_kib, 0);
  return total_kib * 1024;
}

void Footprint(benchmark::State& state) {
  const testing::DaemonProcess daemon;
  Client client = daemon.Connect();
  // Only because the calls are quickest this way.
  const ScopedPlacement pinned(Placement::kSameCore, {daemon.pid()});
  const uint64_t pooled_before = client.GetStats().value().pooled_bytes;
  const double private_before = PrivateBytes(daemon.pid());

  Contents contents = {};
  const Tensor tensor =
      Tensor::Borrow(contents.data(), DType::kInt64, {contents.size()}).value();
  int64_t count = 0;
  while (state.KeepRunning()) {
    contents = ContentsOf(count);
    CHECK_OK(client.Put(tensor, {.name = NameOf(count++)}));
  }

  const Stats stats = client.GetStats().value();
  CHECK_EQ(stats.values, static_cast<uint64_t>(count));
  const auto per_value = [](double total) {
    return benchmark::Counter(total, benchmark::Counter::kAvgIterations);
  };
  state.counters["private_bytes"] =
      per_value(PrivateBytes(daemon.pid()) - private_before);
  state.counters["pooled_bytes"] =
      per_value(static_cast<double>(stats.pooled_bytes - pooled_before));
  state.counters["own_bytes"] = sizeof(Contents);
  state.counters["name_bytes"] = static_cast<double>(NameOf(0).size());

  constexpr int64_t kCheckEvery = 997;
  for (int64_t index = 0; index < count; index += kCheckEvery) {
    const Tensor stored = client.GetTensor(NameOf(index)).value();
    contents = ContentsOf(index);
    CHECK_EQ(std::memcmp(stored.data(), contents.data(), sizeof(contents)), 0);
  }
}

BENCHMARK(Footprint)->UseRealTime();

}  // namespace
}  // namespace tensorlend::benchmarks
