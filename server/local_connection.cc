#include "server/local_connection.h"

#include <sys/epoll.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <utility>

#include "absl/log/log.h"
#include "absl/strings/str_format.h"
#include "common/messages.h"
#include "common/status.h"
#include "common/text.h"
#include "server/listener.h"

namespace tensorlend::internal {
namespace {

// What the daemon keeps of a call while it waits.
template <typename Request>
uint64_t WaitingBytes(const Request& request) {
  constexpr uint64_t kPerCall = 512;
  constexpr uint64_t kPerTensor = 32;
  uint64_t bytes = kPerCall + request.ByteSizeLong();
  if constexpr (requires { request.tensors_size(); }) {
    bytes += kPerTensor * request.tensors_size();
  }
  return bytes;
}

v1::DaemonFrame ErrorFrame(const absl::Status& status) {
  v1::DaemonFrame frame;
  frame.mutable_error()->set_code(status.raw_code());
  frame.mutable_error()->set_message(status.message());
  return frame;
}

bool IsUnixStreamSocket(int fd) {
  const auto option = [fd](int name) {
    int value = -1;
    socklen_t size = sizeof(value);
    getsockopt(fd, SOL_SOCKET, name, &value, &size);
    return value;
  };
  return option(SO_DOMAIN) == AF_UNIX && option(SO_TYPE) == SOCK_STREAM;
}

}  // namespace

LocalConnection::LocalConnection(EventLoop& loop, Handlers& handlers,
                                 Owner& owner, UniqueFd socket,
                                 SessionId session)
    : loop_(loop),
      handlers_(handlers),
      owner_(owner),
      socket_(std::move(socket)),
      session_(session) {}

LocalConnection::~LocalConnection() {
  muted_ = true;
  CancelWaits();
  loop_.Cancel(dismissal_);
  loop_.Unwatch(socket_.get());
}

absl::Status LocalConnection::WatchSocket() {
  return loop_.Watch(socket_.get(), awaiting_room_ ? EPOLLOUT : EPOLLIN,
                     [this](uint32_t /*events*/) { OnReady(); });
}

void LocalConnection::OnReady() {
  if (awaiting_room_) {
    Flush();
    return HandleFrames();
  }
  const ssize_t received = reader_.Fill(socket_.get(), MSG_DONTWAIT);
  const bool ended =
      received == 0 || (received < 0 && errno != EAGAIN && errno != EINTR);
  HandleFrames();
  if (!ended) return;
  muted_ = true;
  CancelWaits();
  handlers_.CloseSession(session_);
  for (const auto& [id, take] : unconfirmed_takes_)
    handlers_.Restore(take.value);
  owner_.Drop(*this);
}

void LocalConnection::HandleFrames() {
  while (!hung_up_ && !awaiting_room_) {
    v1::ClientFrame frame;
    const absl::StatusOr<bool> parsed = reader_.Next(frame);
    if (IsResourceExhausted(parsed.status())) {
      Dismiss(parsed.status());
    } else if (!parsed.ok()) {
      HangUp(parsed.status());
    } else if (*parsed) {
      Handle(frame);
    } else {
      break;
    }
  }
  if (hung_up_) reader_.Discard();
  // Or a large frame's memory would stay until the next one came.
  if (reader_.empty() && reader_.grown_bytes() > kMiB) reader_.Shrink();
  CountBuffers();
}

void LocalConnection::Handle(const v1::ClientFrame& frame) {
  for (const uint64_t id : frame.confirm()) unconfirmed_takes_.erase(id);
  for (const uint64_t id : frame.cancel()) Cancel(id);
  for (const v1::SlotHold& hold : frame.convert()) {
    handlers_.channels().Convert(session_, hold);
  }
  // Releasing what it does not hold harms nobody else.
  handlers_.Release(session_, frame.release()).IgnoreError();
  handlers_.CloseSegments(session_, frame.closed_segments());

  if (frame.has_fork()) return Fork();
  if (dismissed_ || (frame.id() == 0 && frame.request_case() ==
                                            v1::ClientFrame::REQUEST_NOT_SET)) {
    return;
  }
  if (frame.id() == 0 || waiting_.contains(frame.id())) {
    return HangUp(absl::InvalidArgumentError("A request id is 0 or in use."));
  }
  if (handlers_.calls().enabled()) {
    unrecorded_[frame.id()] = {frame.request_case(), Now()};
  }
  if (const absl::Status status = Dispatch(frame); !status.ok()) {
    SendError(frame.id(), status);
  }
}

absl::Status LocalConnection::Dispatch(const v1::ClientFrame& frame) {
  const uint64_t id = frame.id();
  if (!greeted_ && !frame.has_hello() && !frame.has_goodbye()) {
    return absl::FailedPreconditionError("The first request must be a hello.");
  }
  v1::DaemonFrame response;
  switch (frame.request_case()) {
    case v1::ClientFrame::kHello:
      return Hello(id, frame.hello());
    case v1::ClientFrame::kOpenSegment:
      return OpenSegment(id, frame.open_segment());
    case v1::ClientFrame::kAllocate:
      Allocate(id, frame.allocate());
      return absl::OkStatus();
    case v1::ClientFrame::kGet:
      Get(id, frame.get());
      return absl::OkStatus();
    case v1::ClientFrame::kCopy:
      Copy(id, frame.copy());
      return absl::OkStatus();
    case v1::ClientFrame::kRun:
      Run(id, frame.run());
      return absl::OkStatus();
    case v1::ClientFrame::kStock:
      Stock(id, frame.stock());
      return absl::OkStatus();
    case v1::ClientFrame::kAttach:
    case v1::ClientFrame::kOpenControl:
    case v1::ClientFrame::kListSenders:
    case v1::ClientFrame::kCloseEndpoint:
    case v1::ClientFrame::kDeleteChannel:
      return DispatchChannel(frame);
    case v1::ClientFrame::kGoodbye:
      CancelWaits();
      handlers_.EndSession(session_);
      response.mutable_goodbye();
      break;
    case v1::ClientFrame::kPut: {
      TL_ASSIGN_OR_RETURN(*response.mutable_put(),
                          handlers_.Put(session_, frame.put()));
      break;
    }
    case v1::ClientFrame::kRemove:
      Delete(id, frame.remove());
      return absl::OkStatus();
    case v1::ClientFrame::kList:
      *response.mutable_list() = handlers_.List(frame.list());
      break;
    case v1::ClientFrame::kStats:
      *response.mutable_stats() = handlers_.Stats();
      break;
    case v1::ClientFrame::kFork:
    case v1::ClientFrame::REQUEST_NOT_SET:
      return absl::UnimplementedError(
          "The daemon does not know this request. It may be older than the "
          "client.");
  }
  Send(id, response);
  return absl::OkStatus();
}

absl::Status LocalConnection::Hello(uint64_t id,
                                    const v1::HelloRequest& request) {
  if (request.min_version() > kProtocolVersion ||
      request.max_version() < kProtocolVersion) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "The client speaks protocol versions %d to %d, and the daemon %d.",
        request.min_version(), request.max_version(), kProtocolVersion));
  }
  if (session_ == 0) {
    TL_RETURN_IF_ERROR(CheckRoomForClient(socket_));
    TL_ASSIGN_OR_RETURN(session_, handlers_.OpenSession(Session::Kind::kLocal,
                                                        request.client_name()));
  } else {
    TL_RETURN_IF_ERROR(
        handlers_.RenameSession(session_, request.client_name()));
  }
  greeted_ = true;
  name_ = request.client_name();
  v1::DaemonFrame response;
  v1::HelloResponse& hello = *response.mutable_hello();
  hello.set_version(kProtocolVersion);
  hello.set_session(session_);
  hello.set_incarnation(handlers_.incarnation());
  hello.set_ring_version(kRingVersion);
  Send(id, response);
  return absl::OkStatus();
}

absl::Status LocalConnection::OpenSegment(
    uint64_t id, const v1::OpenSegmentRequest& request) {
  TL_ASSIGN_OR_RETURN(Handlers::OpenedSegment segment,
                      handlers_.OpenSegment(session_, request.segment_id()));
  opened_segments_.insert(request.segment_id());
  v1::DaemonFrame response;
  v1::OpenSegmentResponse& opened = *response.mutable_open_segment();
  opened.set_size(segment.handle.size);
  opened.set_cuda_ipc_handle(segment.handle.cuda_ipc_handle);
  WriteDevice(segment.device, *opened.mutable_device());
  Send(id, response, std::move(segment.handle.fd));
  return absl::OkStatus();
}

template <typename T, typename Request, typename Begin, typename Reply>
void LocalConnection::Await(uint64_t id, const Request& request,
                            const Begin& start, Reply reply) {
  const CallId call =
      start(Done<T>([this, id, reply](absl::StatusOr<T> result) {
        if (const auto wait = waiting_.extract(id);
            wait && !result.ok() && !wait.mapped().refusal.ok()) {
          result = wait.mapped().refusal;
        }
        if (!result.ok()) return SendError(id, result.status());
        reply(*std::move(result));
      }));
  if (call == 0) return;
  Wait& wait = waiting_[id];
  wait.call = call;
  // A call with no timeout is only waiting for the daemon's own work.
  if constexpr (requires { request.timeout(); }) {
    if (request.timeout() == 0) return;
    wait.refusal = traffic_.waiting_calls.CheckRoom();
    if (!wait.refusal.ok()) return handlers_.Cancel(call);
    wait.claim = traffic_.waiting_calls.Take(WaitingBytes(request));
  }
}

void LocalConnection::Allocate(uint64_t id,
                               const v1::AllocateRequest& request) {
  Await<v1::AllocateResponse>(
      id, request,
      [&](auto done) {
        return handlers_.Allocate(session_, request, std::move(done));
      },
      [this, id](v1::AllocateResponse blocks) {
        v1::DaemonFrame response;
        *response.mutable_allocate() = std::move(blocks);
        Send(id, response);
      });
}

void LocalConnection::Get(uint64_t id, const v1::GetRequest& request) {
  if (request.take() && !unconfirmed_takes_.empty()) {
    const absl::Status room = traffic_.unconfirmed_takes.CheckRoom();
    if (!room.ok()) return SendError(id, room);
  }
  Await<ValuePtr>(
      id, request,
      [&](auto done) {
        return handlers_.Get(session_, request, std::move(done));
      },
      [this, id, take = request.take()](const ValuePtr& value) {
        v1::DaemonFrame response;
        // Cannot fail: the session lasts as long as this connection.
        handlers_
            .Lend(session_, *value, *response.mutable_get()->mutable_value())
            .IgnoreError();
        Send(id, response);
        if (!take) return;
        if (muted_) return handlers_.Restore(value);
        unconfirmed_takes_[id] = {
            value, traffic_.unconfirmed_takes.Take(value->index_bytes())};
      });
}

void LocalConnection::Delete(uint64_t id, const v1::DeleteRequest& request) {
  Await<v1::DeleteResponse>(
      id, request,
      [&](auto done) { return handlers_.Delete(request, std::move(done)); },
      [this, id](const v1::DeleteResponse& /*deleted*/) {
        v1::DaemonFrame response;
        response.mutable_remove();
        Send(id, response);
      });
}

void LocalConnection::Copy(uint64_t id, const v1::CopyRequest& request) {
  Await<v1::CopyResponse>(
      id, request,
      [&](auto done) {
        return handlers_.Copy(session_, request, std::move(done));
      },
      [this, id](const v1::CopyResponse& /*copied*/) {
        v1::DaemonFrame response;
        response.mutable_copy();
        Send(id, response);
      });
}

void LocalConnection::Run(uint64_t id, const v1::RunRequest& request) {
  Await<Models::Result>(
      id, request,
      [&](auto done) {
        return handlers_.Run(session_, request, std::move(done));
      },
      [this, id, publish = request.publish()](const Models::Result& result) {
        v1::DaemonFrame response;
        response.mutable_run()->set_copied_bytes(result.copied_bytes);
        v1::Value& outputs = *response.mutable_run()->mutable_outputs();
        if (publish) {
          outputs.set_ref(handlers_.RefOf(*result.outputs));
        } else {
          handlers_.Lend(session_, *result.outputs, outputs).IgnoreError();
        }
        Send(id, response);
      });
}

void LocalConnection::Stock(uint64_t id, const v1::StockRequest& request) {
  Await<v1::StockResponse>(
      id, request,
      [&](auto done) {
        return handlers_.Stock(session_, request, std::move(done));
      },
      [this, id](v1::StockResponse grants) {
        v1::DaemonFrame response;
        *response.mutable_stock() = std::move(grants);
        Send(id, response);
      });
}

void LocalConnection::Fork() {
  const bool came = reader_.has_fd();
  UniqueFd socket = reader_.TakeFd();
  if (session_ == 0 || !came ||
      (socket.valid() && !IsUnixStreamSocket(socket.get()))) {
    return HangUp(absl::InvalidArgumentError(
        "A fork needs a session and a Unix stream socket."));
  }
  const SessionId child = handlers_.ForkSession(session_);
  if (owner_.Adopt(std::move(socket), child)) return;
  LOG_EVERY_N_SEC(WARNING, 10)
      << "A forked client's socket was lost, probably for lack of "
         "descriptors. Its memory stays held until the daemon stops.";
  handlers_.KeepHoldsForEver(session_);
  handlers_.CloseSession(child);
}

void LocalConnection::Cancel(uint64_t id) {
  if (const auto call = waiting_.find(id); call != waiting_.end()) {
    handlers_.Cancel(call->second.call);
  } else if (auto take = unconfirmed_takes_.extract(id)) {
    handlers_.Restore(std::move(take.mapped().value));
  }
}

void LocalConnection::CancelWaits() {
  // Each call removes itself as it fails.
  while (!waiting_.empty()) handlers_.Cancel(waiting_.begin()->second.call);
}

void LocalConnection::OnRetired(uint64_t segment_id) {
  if (opened_segments_.erase(segment_id) == 0 &&
      !handlers_.KeepsSegment(session_, segment_id)) {
    return;
  }
  v1::DaemonFrame notice;
  notice.add_retired_segments(segment_id);
  Send(0, notice);
}

void LocalConnection::Send(uint64_t id, v1::DaemonFrame& frame, UniqueFd fd) {
  if (!unrecorded_.empty()) Record(id, frame.error());
  if (muted_) return;
  frame.set_id(id);
  const bool alone_with_fd = fd.valid() && !awaiting_room_;
  writer_.Add(frame, std::move(fd));
  const int error = alone_with_fd ? writer_.Flush(socket_.get()) : 0;
  // The kernel counts those in all the sockets against the daemon's limit.
  if (error == ETOOMANYREFS) {
    return SendError(
        id, absl::ResourceExhaustedError(
                "The daemon has too many open files on their way to clients "
                "that do not read their replies."));
  }
  if (error != 0) Mute();
  if (!awaiting_room_) Flush();
  // Requests are not read while responses are queued, so only calls that were
  // already waiting can add up to this.
  if (writer_.queued_bytes() >
      std::max(traffic_.local_buffers.limit_bytes(), kMaxFrameBytes)) {
    Dismiss(traffic_.local_buffers.Full());
  }
  CountBuffers();
}

void LocalConnection::SendError(uint64_t id, const absl::Status& status) {
  v1::DaemonFrame frame = ErrorFrame(status);
  Send(id, frame);
}

void LocalConnection::Record(uint64_t id, const v1::Error& error) {
  const auto call = unrecorded_.extract(id);
  if (call.empty()) return;
  const auto [number, start] = call.mapped();
  const auto* field = v1::ClientFrame::descriptor()->FindFieldByNumber(number);
  handlers_.calls().Record(
      "local", field == nullptr ? "unknown" : std::string_view(field->name()),
      name_, {static_cast<absl::StatusCode>(error.code()), error.message()},
      Now() - start);
}

void LocalConnection::Flush() {
  // Reading goes on after a failure: a dead parent's last frame may be a fork.
  if (writer_.Flush(socket_.get()) != 0) Mute();
  const bool blocked = writer_.queued_bytes() > 0;
  if (std::exchange(awaiting_room_, blocked) != blocked) {
    WatchSocket().IgnoreError();  // Changing a watch needs no resources.
  }
}

void LocalConnection::Mute() {
  muted_ = true;
  writer_ = FrameWriter();
  shutdown(socket_.get(), SHUT_WR);
  awaiting_room_ = false;
  WatchSocket().IgnoreError();
}

void LocalConnection::CountBuffers() {
  buffers_.Set(reader_.grown_bytes() + writer_.queued_bytes());
}

void LocalConnection::GiveUpBuffers() {
  if (!reader_.Shrink() || writer_.queued_bytes() > 0) {
    Dismiss(traffic_.local_buffers.Full());
  }
}

void LocalConnection::Dismiss(const absl::Status& reason) {
  if (std::exchange(dismissed_, true)) return;
  LOG_EVERY_N_SEC(WARNING, 1)
      << "Hanging up on client " << Quote(name_) << ": " << reason.message();
  if (!muted_) {
    writer_.Add(ErrorFrame(reason));
    writer_.Flush(socket_.get());
  }
  Mute();
  dismissal_ = loop_.Defer([this] {
    CancelWaits();
    handlers_.EndSession(session_);
    HandleFrames();
  });
}

void LocalConnection::HangUp(const absl::Status& reason) {
  hung_up_ = true;
  Dismiss(reason);
}

}  // namespace tensorlend::internal
