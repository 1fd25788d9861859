#ifndef TENSORLEND_CLIENT_CLI_DOCTOR_H_
#define TENSORLEND_CLIENT_CLI_DOCTOR_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "client/cli/commands.h"
#include "client/cli/settings.h"

namespace tensorlend::cli {

// The outcome of one of doctor's checks.
struct Finding {
  enum Verdict : uint8_t {
    kOk,
    kAbsent,  // Hardware that this machine lacks, and nobody asked for.
    kWarning,
    kFailed,
  };
  std::string check;
  Verdict verdict = kOk;
  std::string detail;
  std::string fix;
};

using Tell = absl::FunctionRef<void(const Finding&)>;

// What to do about running out of descriptors, in a client.
inline constexpr const char* kRaiseDescriptors =
    "Raise the limit with `ulimit -n 65536`, or a container's with `--ulimit "
    "nofile=65536`.";

// Tries a hand-over on each device. `daemon_gpus` are the UUIDs of the GPUs
// that the daemon is known to have. Only child processes touch a device, so a
// driver that crashes or hangs is a finding too.
void CheckDevices(const Settings& settings, const DoctorArguments& arguments,
                  const std::vector<std::string>& daemon_gpus, Tell tell);

}  // namespace tensorlend::cli

#endif  // TENSORLEND_CLIENT_CLI_DOCTOR_H_
