#ifndef TENSORLEND_TESTS_BENCHMARKS_PARTNER_H_
#define TENSORLEND_TESTS_BENCHMARKS_PARTNER_H_

#include <sys/prctl.h>
#include <sys/types.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstdlib>
#include <functional>

namespace tensorlend::benchmarks {

// A forked process that answers round trips. Between samples it sleeps, so one
// that spins does not disturb the others. It ends with this object or this
// process. Has no dependencies, as the iceoryx program uses it too.
class Partner {
 public:
  using Step = std::function<void()>;

  // `prepare` runs in the new process, and returns what answers one trip.
  explicit Partner(const std::function<Step()>& prepare) {
    if (pipe(orders_) != 0) std::abort();
    pid_ = fork();
    if (pid_ < 0) std::abort();
    if (pid_ > 0) return;
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    const Step answer = prepare();
    for (int trips = 0; read(orders_[0], &trips, sizeof(trips)) > 0;) {
      while (trips-- > 0) answer();
    }
    _exit(0);
  }
  Partner(const Partner&) = delete;
  Partner& operator=(const Partner&) = delete;
  ~Partner() {
    kill(pid_, SIGKILL);
    waitpid(pid_, nullptr, 0);
    close(orders_[0]);
    close(orders_[1]);
  }

  // Returns the mean seconds of `trips` calls of `trip`, once both are awake.
  template <typename Trip>
  double Sample(int trips, const Trip& trip) const {
    const int with_first = trips + 1;
    if (write(orders_[1], &with_first, sizeof(with_first)) < 0) std::abort();
    trip();
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < trips; ++i) trip();
    const std::chrono::duration<double> elapsed =
        std::chrono::steady_clock::now() - start;
    return elapsed.count() / trips;
  }

  pid_t pid() const { return pid_; }

 private:
  int orders_[2] = {};
  pid_t pid_ = 0;
};

}  // namespace tensorlend::benchmarks

#endif  // TENSORLEND_TESTS_BENCHMARKS_PARTNER_H_
