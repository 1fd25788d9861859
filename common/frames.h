// The framing of the local socket, which proto/tensorlend/v1/local.proto
// describes.
#ifndef TENSORLEND_COMMON_FRAMES_H_
#define TENSORLEND_COMMON_FRAMES_H_

#include <sys/types.h>

#include <cstdint>
#include <deque>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "common/unique_fd.h"
#include "google/protobuf/message.h"

namespace tensorlend::internal {

inline constexpr uint32_t kProtocolVersion = 1;

// Queues frames and sends them without ever blocking. Not thread-safe.
class FrameWriter {
 public:
  // Queues `message`, with `fd` if that is valid.
  void Add(const google::protobuf::MessageLite& message, UniqueFd fd = {});

  // Sends what the socket has room for. Returns 0, or the errno of a failure,
  // which drops the queue.
  int Flush(int socket);

  size_t queued_bytes() const { return queued_bytes_; }

 private:
  struct Frame {
    std::string bytes;
    UniqueFd fd;
  };
  std::deque<Frame> frames_;
  size_t sent_ = 0;  // Of the first frame.
  size_t queued_bytes_ = 0;
};

// Reassembles frames and their descriptors. Not thread-safe.
class FrameReader {
 public:
  explicit FrameReader(size_t max_frame_bytes) : max_bytes_(max_frame_bytes) {}

  // Reads from the socket once. Returns as recv(2) does.
  ssize_t Fill(int socket, int flags);

  // Parses the next frame into `message`, or returns false if it is not all
  // here yet. After an error the stream cannot be read further.
  absl::StatusOr<bool> Next(google::protobuf::Message& message);

  // Returns the oldest descriptor received. It is not valid if none came, or if
  // this process had no room for it.
  UniqueFd TakeFd();

  // Drops everything received so far.
  void Discard();

 private:
  size_t max_bytes_;
  std::vector<char> buffer_;
  size_t begin_ = 0;  // The unparsed bytes are [begin_, end_).
  size_t end_ = 0;
  std::deque<UniqueFd> fds_;
};

}  // namespace tensorlend::internal

#endif  // TENSORLEND_COMMON_FRAMES_H_
