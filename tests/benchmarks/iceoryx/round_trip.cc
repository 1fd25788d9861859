// The round trip of channel_benchmark.cc, with data, through iceoryx 2.0.
// Prints the median seconds. channel_rows.py builds it where that is installed.
//
// Usage: round_trip blocking|spinning CLIENT_CPU PARTNER_CPU SAMPLES
#if __has_include("iceoryx_posh/popo/untyped_publisher.hpp")

#include <sched.h>

#include <algorithm>
#include <cstdio>
#include <memory>
#include <string>
#include <vector>

#include "iceoryx_hoofs/log/logmanager.hpp"
#include "iceoryx_posh/popo/untyped_publisher.hpp"
#include "iceoryx_posh/popo/untyped_subscriber.hpp"
#include "iceoryx_posh/popo/wait_set.hpp"
#include "iceoryx_posh/runtime/posh_runtime.hpp"
#include "tests/benchmarks/partner.h"

namespace {

void Require(bool condition) {
  if (!condition) std::abort();
}

// Names are per run, as RouDi takes a while to notice that a process has gone.
const std::string kRun = std::to_string(getpid());

iox::capro::ServiceDescription Service(const std::string& name) {
  return {"bench",
          {iox::cxx::TruncateToCapacity, kRun},
          {iox::cxx::TruncateToCapacity, name}};
}

void Join(const std::string& name, int cpu) {
  cpu_set_t cpus = {};
  CPU_SET(cpu, &cpus);
  Require(sched_setaffinity(0, sizeof(cpus), &cpus) == 0);
  iox::log::LogManager::GetLogManager().SetDefaultLogLevel(
      iox::log::LogLevel::kError, iox::log::LogLevelOutput::kHideLogLevel);
  iox::runtime::PoshRuntime::initRuntime(
      {iox::cxx::TruncateToCapacity, name + kRun});
}

// Untyped ports, polled or waited for with a WaitSet, as in iceoryx's iceperf
// and waitset examples.
class Ends {
 public:
  Ends(bool blocking, const std::string& out, const std::string& in)
      : publisher_(Service(out)), subscriber_(Service(in)) {
    if (blocking) {
      waitset_ = std::make_unique<iox::popo::WaitSet<1>>();
      Require(
          !waitset_
               ->attachState(subscriber_, iox::popo::SubscriberState::HAS_DATA)
               .has_error());
    }
    while (!publisher_.hasSubscribers()) usleep(1000);
  }

  void Send() {
    void* payload = publisher_.loan(4096).value();
    *static_cast<uint64_t*>(payload) = sent_++;
    publisher_.publish(payload);
  }

  void Receive() {
    while (true) {
      if (waitset_ != nullptr) waitset_->wait();
      const auto taken = subscriber_.take();
      if (taken.has_error()) continue;
      Require(*static_cast<const uint64_t*>(taken.value()) == received_++);
      return subscriber_.release(taken.value());
    }
  }

 private:
  iox::popo::UntypedPublisher publisher_;
  iox::popo::UntypedSubscriber subscriber_;
  std::unique_ptr<iox::popo::WaitSet<1>> waitset_;
  uint64_t sent_ = 0;
  uint64_t received_ = 0;
};

}  // namespace

int main(int argc, char** argv) {
  Require(argc == 5);
  const bool blocking = std::string(argv[1]) == "blocking";
  const tensorlend::benchmarks::Partner partner([&] {
    Join("pong", std::stoi(argv[3]));
    return [ends = std::make_shared<Ends>(blocking, "pong", "ping")] {
      ends->Receive();
      ends->Send();
    };
  });
  Join("ping", std::stoi(argv[2]));
  Ends ends(blocking, "ping", "pong");
  std::vector<double> samples(std::stoi(argv[4]));
  for (double& sample : samples) {
    sample = partner.Sample(1000, [&] {
      ends.Send();
      ends.Receive();
    });
  }
  std::sort(samples.begin(), samples.end());
  std::printf("%.9f\n", samples[samples.size() / 2]);
}

#endif
