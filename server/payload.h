#ifndef TENSORLEND_SERVER_PAYLOAD_H_
#define TENSORLEND_SERVER_PAYLOAD_H_

#include <cstddef>
#include <cstdint>
#include <deque>
#include <string>
#include <string_view>

#include "absl/types/span.h"

namespace tensorlend::internal {

// Several tensors' bytes, read or written end to end. Borrows the memory.
class Payload {
 public:
  void Add(std::byte* data, uint64_t size) {
    if (size > 0) ranges_.emplace_back(data, size);
    remaining_ += size;
  }

  uint64_t remaining() const { return remaining_; }

  // `bytes` must be no more than remain.
  void Write(std::string_view bytes) {
    while (!bytes.empty()) {
      const absl::Span<std::byte> range = Advance(bytes.size());
      bytes.copy(reinterpret_cast<char*>(range.data()), range.size());
      bytes.remove_prefix(range.size());
    }
  }

  // Sets `out` to the next `size` bytes, or as many as remain.
  void Read(uint64_t size, std::string& out) {
    out.clear();
    while (remaining_ > 0 && out.size() < size) {
      const absl::Span<std::byte> range = Advance(size - out.size());
      out.append(reinterpret_cast<const char*>(range.data()), range.size());
    }
  }

 private:
  absl::Span<std::byte> Advance(uint64_t at_most) {
    const absl::Span<std::byte> range = ranges_.front().subspan(0, at_most);
    ranges_.front().remove_prefix(range.size());
    if (ranges_.front().empty()) ranges_.pop_front();
    remaining_ -= range.size();
    return range;
  }

  std::deque<absl::Span<std::byte>> ranges_;
  uint64_t remaining_ = 0;
};

}  // namespace tensorlend::internal

#endif  // TENSORLEND_SERVER_PAYLOAD_H_
