#include "server/daemon.h"

#include <sys/epoll.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <algorithm>
#include <csignal>
#include <iostream>
#include <thread>

#include "common/address.h"
#include "common/bounds.h"
#include "common/status.h"
#include "common/text.h"
#include "server/event_loop.h"
#include "server/grpc_server.h"
#include "server/handlers.h"
#include "server/local_front_end.h"
#include "server/memory_budget.h"
#include "server/preload.h"
#include "server/runtime.h"
#include "server/socket_claim.h"

namespace tensorlend::internal {
namespace {

absl::StatusOr<UniqueFd> CatchStopSignals() {
  std::ignore = std::signal(SIGPIPE, SIG_IGN);
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTERM);
  sigaddset(&signals, SIGINT);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  UniqueFd fd(signalfd(-1, &signals, SFD_CLOEXEC));
  if (!fd.valid()) return absl::ErrnoToStatus(errno, "Cannot catch signals");
  return fd;
}

// Returns how many clients may connect. A quarter of the descriptors is kept
// for segments and for forked children, which cannot be refused.
size_t RaiseDescriptorLimit() {
  rlimit limit = {};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
  getrlimit(RLIMIT_NOFILE, &limit);
  return std::min<size_t>(kMaxSessions, limit.rlim_cur / 4 * 3);
}

absl::StatusOr<std::optional<uint64_t>> ParseLimit(
    std::string_view what, const std::optional<std::string>& text) {
  if (!text.has_value()) return std::nullopt;
  const absl::StatusOr<uint64_t> bytes = ParseBytes(*text);
  if (!bytes.ok()) return WithContext(bytes.status(), what);
  return *bytes;
}

absl::StatusOr<Handlers::Options> Plan(const DaemonOptions& options) {
  const std::vector<std::string>& npus = options.backends.npus;
  for (size_t i = 0; i < npus.size(); ++i) {
    TL_RETURN_IF_ERROR(
        MakeBackend({DeviceType::kNpu, static_cast<int>(i)}, options.backends)
            .status());
  }
  MemoryRequest request = {.npus = std::max<size_t>(npus.size(), 1)};
  TL_ASSIGN_OR_RETURN(request.tensor_bytes,
                      ParseLimit("Memory limit", options.memory_limit));
  TL_ASSIGN_OR_RETURN(
      request.pinned_bytes,
      ParseLimit("Pinned memory limit", options.pinned_memory_limit));
  TL_ASSIGN_OR_RETURN(request.npu_bytes,
                      ParseLimit("NPU memory limit", options.npu_memory_limit));
  TL_ASSIGN_OR_RETURN(const std::optional<uint64_t> gpu_bytes,
                      ParseLimit("GPU memory limit", options.gpu_memory_limit));
  TL_ASSIGN_OR_RETURN(const MemoryBudget budget,
                      PlanMemory(AvailableMemory(), request));
  return Handlers::Options{
      .devices = {.backends = options.backends,
                  .cpu_limit_bytes = budget.tensor_bytes,
                  .pinned_limit_bytes = budget.pinned_bytes,
                  .npu_limit_bytes = budget.npu_bytes,
                  .gpu_limit_bytes = gpu_bytes},
      .index_limit_bytes = budget.index_bytes,
      .max_sessions = RaiseDescriptorLimit(),
      .models = {options.concurrent_runs, options.prepack},
      .idle_time = options.idle_time};
}

void TellParent(int fd, const std::string& text) {
  send(fd, text.data(), text.size(), MSG_NOSIGNAL);
}

absl::Status Serve(const DaemonOptions& options) {
  TL_ASSIGN_OR_RETURN(const UniqueFd signals, CatchStopSignals());
  TL_ASSIGN_OR_RETURN(const Address address, Address::Resolve(options.address));
  TL_ASSIGN_OR_RETURN(const Handlers::Options plan, Plan(options));
  // Whoever may connect may read and write every value.
  umask(S_IRWXG | S_IRWXO);
  TL_ASSIGN_OR_RETURN(const auto claim, SocketClaim::Acquire(address));
  umask(S_IXUSR | S_IRWXG | S_IRWXO);

  TL_ASSIGN_OR_RETURN(const auto loop, EventLoop::Create());
  TL_RETURN_IF_ERROR(
      ChooseRuntime(options.onnxruntime, options.python_onnxruntime));
  Handlers handlers(*loop, plan);
  for (const std::string& model : options.models) {
    TL_RETURN_IF_ERROR(PreloadModel(*loop, handlers, model));
  }
  const auto stop = [&](uint32_t /*events*/) { loop->Stop(); };
  TL_RETURN_IF_ERROR(loop->Watch(signals.get(), EPOLLIN, stop));
  if (options.parent_fd >= 0) {
    TL_RETURN_IF_ERROR(loop->Watch(options.parent_fd, EPOLLRDHUP, stop));
  }
  TL_ASSIGN_OR_RETURN(auto local,
                      LocalFrontEnd::Start(*loop, handlers, address));
  TL_ASSIGN_OR_RETURN(const auto grpc,
                      GrpcServer::Start(*loop, handlers, address));
  if (options.parent_fd >= 0) {
    TellParent(options.parent_fd, address.uri() + "\n");
  } else {
    std::cout << "tensorlend: serving " << address.uri()
              << " with a memory limit of "
              << FormatBytes(plan.devices.cpu_limit_bytes) << '\n'
              << std::flush;
  }
  loop->Run();

  loop->Unwatch(signals.get());
  loop->Unwatch(options.parent_fd);
  handlers.Stop();
  local.reset();
  grpc->StopAccepting();
  std::thread closer([&] {
    grpc->Shutdown();
    loop->Post([&] { loop->Stop(); });
  });
  loop->Run();
  closer.join();
  return absl::OkStatus();
}

}  // namespace

absl::Status RunDaemon(const DaemonOptions& options) {
  absl::Status status = Serve(options);
  if (status.ok() || options.parent_fd < 0) return status;
  TellParent(options.parent_fd, std::string(status.message()));
  return absl::CancelledError();
}

}  // namespace tensorlend::internal
