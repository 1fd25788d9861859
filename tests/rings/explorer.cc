#include "tests/rings/explorer.h"

#include <cstring>
#include <string_view>

#include "absl/strings/str_cat.h"

namespace tensorlend::testing {
namespace {

// SplitMix64's finaliser.
uint64_t Scramble(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

uint64_t Mix(uint64_t hash, uint64_t value) {
  return Scramble(Scramble(hash + 0x9e3779b97f4a7c15) + value);
}

uint64_t HashBytes(const void* data, size_t size) {
  return absl::HashOf(std::string_view(static_cast<const char*>(data), size));
}

}  // namespace

Verdict Explorer::Explore(absl::FunctionRef<void()> at_end) {
  for (Process& process : processes_) {
    process.progress.hash = HashBytes(process.object, process.size);
  }
  exploring_ = true;
  // Each new writer of a word makes more reads into steps, so start again.
  do {
    found_writer_ = false;
    seen_.clear();
    verdict_.endings = 0;
    Visit(at_end);
  } while (found_writer_ && verdict_.failure.empty());
  exploring_ = false;
  verdict_.states = seen_.size();
  return verdict_;
}

void Explorer::Visit(absl::FunctionRef<void()> at_end) {
  if (!seen_.insert(Fingerprint()).second) return;
  bool stuck = true;
  for (uint32_t index = 0; index < processes_.size(); ++index) {
    Process& process = processes_[index];
    if (process.progress.finished || process.halted->value != 0) continue;
    std::array<char, kMaxBytes> object;
    std::memcpy(object.data(), process.object, process.size);
    const Progress progress = process.progress;
    const size_t logged = process.log.size();
    const size_t written = undo_.size();
    const uint64_t memory_hash = memory_hash_;

    running_ = index;
    if (Advance(process)) {
      stuck = false;
      path_.emplace_back(index, where_);
      verdict_.failure.empty() ? Visit(at_end) : RecordTrace();
      path_.pop_back();
    }

    std::memcpy(process.object, object.data(), process.size);
    process.progress = progress;
    process.log.resize(logged);
    for (; undo_.size() > written; undo_.pop_back()) {
      undo_.back().first->value = undo_.back().second;
    }
    memory_hash_ = memory_hash;
    if (found_writer_ || !verdict_.failure.empty()) return;
  }
  if (!stuck) return;
  ++verdict_.endings;
  at_end();
  if (!verdict_.failure.empty()) RecordTrace();
}

// Returns false if the process is blocked.
bool Explorer::Advance(Process& process) {
  stepped_ = blocked_ = false;
  while (!stepped_ && !process.progress.finished) {
    std::array<char, kMaxBytes> before;
    std::memcpy(before.data(), process.object, process.size);
    replayed_ = process.progress.begin;
    atomic_ = false;
    const bool completed = RunOperation(process);
    atomic_ = true;
    if (!completed) {
      std::memcpy(process.object, before.data(), process.size);
      break;
    }
    process.progress.begin = process.log.size();
    process.progress.hash = HashBytes(process.object, process.size);
  }
  return !blocked_;
}

bool Explorer::RunOperation(Process& process) {
  if (_setjmp(exit_) != 0) return false;
  process.progress.finished = !process.run(process.object);
  return true;
}

uint64_t Explorer::Perform(absl::FunctionRef<uint64_t()> action, bool visible,
                           Where where) {
  if (atomic_) return action();
  Process& process = processes_[running_];
  if (replayed_ < process.log.size()) return process.log[replayed_++];
  if (visible) {
    if (std::exchange(stepped_, true)) _longjmp(exit_, 1);
    where_ = where;
  }
  atomic_ = true;
  const uint64_t result = action();
  atomic_ = false;
  process.log.push_back(result);
  process.progress.hash = Mix(process.progress.hash, result);
  ++replayed_;
  return result;
}

void Explorer::Await(absl::FunctionRef<bool()> ready, Where where) {
  if (Step([&]() -> uint64_t { return ready() ? 1 : 0; }, where) != 0) return;
  blocked_ = true;
  _longjmp(exit_, 1);
}

void Explorer::Note(absl::FunctionRef<void()> action) {
  Perform(
      [&]() -> uint64_t {
        action();
        return 0;
      },
      /*visible=*/false, {});
}

void Explorer::Write(Cell& cell, uint64_t value) {
  if (exploring_ && value != cell.value) {
    found_writer_ |= (cell.writers & 1U << running_) == 0;
    cell.writers |= 1U << running_;
    undo_.emplace_back(&cell, cell.value);
    const auto address = reinterpret_cast<uintptr_t>(&cell);
    memory_hash_ ^= Mix(address, cell.value) ^ Mix(address, value);
  }
  cell.value = value;
}

uint64_t Explorer::Fingerprint() const {
  uint64_t hash = memory_hash_;
  for (const Process& process : processes_) {
    const bool over = process.progress.finished || process.halted->value != 0;
    hash = Mix(hash, over ? 0 : process.progress.hash);
  }
  return hash;
}

void Explorer::RecordTrace() {
  size_t last = processes_.size();
  for (const auto& [index, where] : path_) {
    if (std::exchange(last, index) != index) {
      absl::StrAppend(&verdict_.trace, "\n", processes_[index].name, ":");
    }
    const std::string_view file = where.file_name();
    absl::StrAppend(&verdict_.trace, " ", file.substr(file.rfind('/') + 1), ":",
                    where.line());
  }
}

}  // namespace tensorlend::testing
