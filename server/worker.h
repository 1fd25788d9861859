#ifndef TENSORLEND_SERVER_WORKER_H_
#define TENSORLEND_SERVER_WORKER_H_

#include <deque>
#include <thread>
#include <utility>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "server/event_loop.h"

namespace tensorlend::internal {

// A thread that runs slow tasks in order, off the event loop. Destroying it
// waits for the running task and drops the rest.
class Worker {
 public:
  Worker() : thread_([this] { Run(); }) {}
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker() {
    {
      const absl::MutexLock lock(&mutex_);
      stopping_ = true;
    }
    thread_.join();
  }

  void Add(Task task) {
    const absl::MutexLock lock(&mutex_);
    tasks_.push_back(std::move(task));
  }

 private:
  bool HasNews() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return stopping_ || !tasks_.empty();
  }

  // Returns null when it is time to stop.
  Task Next() {
    const absl::MutexLock lock(&mutex_,
                               absl::Condition(this, &Worker::HasNews));
    if (stopping_) return nullptr;
    Task task = std::move(tasks_.front());
    tasks_.pop_front();
    return task;
  }

  void Run() {
    while (Task task = Next()) task();
  }

  absl::Mutex mutex_;
  std::deque<Task> tasks_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace tensorlend::internal

#endif  // TENSORLEND_SERVER_WORKER_H_
