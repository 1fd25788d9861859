// Runs real code under every interleaving of its atomic operations.
//
// It models sequential consistency: it finds errors in a protocol, and none in
// the choice of memory orders. States are compared by 64-bit fingerprints.
//
// A process is a trivially copyable object whose Run() makes one short
// operation. To advance it by a step, the explorer calls Run() again from the
// start, replays the results of the steps already made, makes one more, and
// jumps out before the next. So Run() must be deterministic, have only
// trivially destructible locals, and change nothing but its own object and
// Words.
#ifndef TENSORLEND_TESTS_RINGS_EXPLORER_H_
#define TENSORLEND_TESTS_RINGS_EXPLORER_H_

#include <array>
#include <atomic>
#include <csetjmp>
#include <cstdint>
#include <source_location>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/functional/function_ref.h"

namespace tensorlend::testing {

using Where = std::source_location;

struct Cell {
  uint64_t value = 0;
  uint32_t writers = 0;  // A bit for each process that has been seen to write.
};

struct Verdict {
  std::string failure;  // Empty if there is none.
  std::string trace;    // The steps that led to it.
  size_t states = 0;
  size_t endings = 0;  // States in which nothing can move.
};

// One exists at a time. Outside Explore, Words are plain variables.
class Explorer {
 public:
  Explorer() { current_ = this; }
  Explorer(const Explorer&) = delete;
  Explorer& operator=(const Explorer&) = delete;
  ~Explorer() { current_ = nullptr; }
  static Explorer& Current() { return *current_; }

  // Run() returns false after the last operation. The process makes no step
  // once `halted` is set.
  template <typename T>
  void Add(std::string name, T& object, const Cell& halted) {
    static_assert(std::is_trivially_copyable_v<T> && sizeof(T) <= kMaxBytes);
    processes_.push_back(
        {std::move(name), &object, sizeof(T), &halted,
         [](void* self) { return static_cast<T*>(self)->Run(); }});
  }

  // Stops at the first failure. Calls `at_end` wherever nothing can move.
  Verdict Explore(absl::FunctionRef<void()> at_end);

  // The rest are for the processes.

  // Makes all of `action` one step.
  uint64_t Step(absl::FunctionRef<uint64_t()> action, Where where) {
    return Perform(action, /*visible=*/true, where);
  }
  // A step that cannot be made until `ready`.
  void Await(absl::FunctionRef<bool()> ready, Where where = Where::current());
  // Bookkeeping for a check, as a part of the neighbouring step.
  void Note(absl::FunctionRef<void()> action);
  void Require(bool holds, const char* failure) {
    if (!holds && verdict_.failure.empty()) verdict_.failure = failure;
  }

  uint64_t Read(const Cell& cell, Where where) {
    if (atomic_) return cell.value;
    // It commutes with every other process's steps if none of them writes it.
    return Perform([&] { return cell.value; },
                   (cell.writers & ~(1U << running_)) != 0, where);
  }
  // Within a step.
  void Write(Cell& cell, uint64_t value);

  // To show that the checks can fail: compare and swap become two steps.
  bool splits_swaps = false;

 private:
  static constexpr size_t kMaxBytes = 160;
  struct Progress {
    // The current operation's results are those in `log` from `begin`.
    size_t begin = 0;
    uint64_t hash = 0;
    bool finished = false;
  };
  struct Process {
    std::string name;
    void* object;
    size_t size;
    const Cell* halted;
    bool (*run)(void*);
    std::vector<uint64_t> log;
    Progress progress;
  };

  uint64_t Perform(absl::FunctionRef<uint64_t()> action, bool visible,
                   Where where);
  void Visit(absl::FunctionRef<void()> at_end);
  bool Advance(Process& process);
  bool RunOperation(Process& process);
  uint64_t Fingerprint() const;
  void RecordTrace();

  static inline Explorer* current_ = nullptr;

  std::vector<Process> processes_;
  absl::flat_hash_set<uint64_t> seen_;
  std::vector<std::pair<Cell*, uint64_t>> undo_;
  std::vector<std::pair<uint32_t, Where>> path_;
  uint64_t memory_hash_ = 0;
  Verdict verdict_;
  bool exploring_ = false;
  bool found_writer_ = false;

  // Of the step in progress.
  uint32_t running_ = 0;
  size_t replayed_ = 0;
  bool stepped_ = false;
  bool blocked_ = false;
  bool atomic_ = true;
  Where where_;
  jmp_buf exit_{};
};

// Stands in for std::atomic.
template <typename T>
class Word {
 public:
  const Cell& cell() const { return cell_; }

  T load(Where where = Where::current()) const {
    return static_cast<T>(Explorer::Current().Read(cell_, where));
  }
  void store(T value, std::memory_order = std::memory_order_seq_cst,
             Where where = Where::current()) {
    Update([&](T) { return value; }, where, /*reads=*/false);
  }
  T fetch_add(T amount, Where where = Where::current()) {
    return Update([&](T old) { return old + amount; }, where);
  }
  T fetch_sub(T amount, Where where = Where::current()) {
    return Update([&](T old) { return old - amount; }, where);
  }
  T fetch_or(T bits, Where where = Where::current()) {
    return Update([&](T old) { return old | bits; }, where);
  }
  bool compare_exchange_strong(T& expected, T to,
                               Where where = Where::current()) {
    const bool split = Explorer::Current().splits_swaps;
    const T found =
        split
            ? load(where)
            : Update([&](T old) { return old == expected ? to : old; }, where);
    if (split && found == expected) store(to);
    return std::exchange(expected, found) == found;
  }

 private:
  template <typename Change>
  T Update(const Change& change, Where where, bool reads = true) {
    Explorer& explorer = Explorer::Current();
    return static_cast<T>(explorer.Step(
        [&] {
          const uint64_t old = cell_.value;
          explorer.Write(cell_, static_cast<T>(change(static_cast<T>(old))));
          return reads ? old : 0;
        },
        where));
  }

  Cell cell_;
};

}  // namespace tensorlend::testing

#endif  // TENSORLEND_TESTS_RINGS_EXPLORER_H_
