#include "server/jobs.h"

#include <utility>

namespace tensorlend::internal {

CallId Jobs::Start(std::unique_ptr<Job> job) {
  const CallId call = loop_.NextId();
  Entry& entry = jobs_[call];
  entry.job = std::move(job);
  worker_.Add([this, call, &entry] {
    const absl::Status status =
        entry.answered ? absl::CancelledError() : entry.job->Run();
    loop_.Post([this, call, status, &entry] {
      if (!entry.answered.exchange(true)) entry.job->Finish(status);
      jobs_.erase(call);
    });
  });
  return call;
}

void Jobs::Cancel(CallId call, const absl::Status& status) {
  const auto entry = jobs_.find(call);
  if (entry == jobs_.end() || entry->second.answered.exchange(true)) return;
  entry->second.job->Interrupt();
  entry->second.job->Finish(status);
}

void Jobs::CancelAll(const absl::Status& status) {
  for (const auto& [call, entry] : jobs_) Cancel(call, status);
}

}  // namespace tensorlend::internal
