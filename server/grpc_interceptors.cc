#include "server/grpc_interceptors.h"

#include <string>
#include <string_view>
#include <utility>

#include "google/protobuf/descriptor.h"
#include "google/protobuf/message.h"
#include "grpcpp/server_context.h"
#include "server/caller.h"
#include "server/sessions.h"

namespace tensorlend::internal {
namespace {

namespace pb = google::protobuf;
using grpc::experimental::Interceptor;
using grpc::experimental::InterceptorBatchMethods;
using grpc::experimental::ServerRpcInfo;
using Hook = grpc::experimental::InterceptionHookPoints;

// Returns null unless it is a method of our own services.
const pb::MethodDescriptor* OurMethod(const ServerRpcInfo& info) {
  const std::string_view path = info.method();
  if (!path.starts_with("/tensorlend.")) return nullptr;
  const size_t slash = path.rfind('/');
  const pb::ServiceDescriptor* service =
      pb::DescriptorPool::generated_pool()->FindServiceByName(
          path.substr(1, slash - 1));
  return service == nullptr ? nullptr
                            : service->FindMethodByName(path.substr(slash + 1));
}

// The caller's own text is never used: there is no end to what it could send.
std::string_view NameOf(const ServerRpcInfo& info) {
  const std::string_view path = info.method();
  if (path.starts_with("/grpc.health.")) return "health";
  if (path.starts_with("/grpc.reflection.")) return "reflection";
  const pb::MethodDescriptor* method = OurMethod(info);
  return method == nullptr ? "unknown" : std::string_view(method->name());
}

void ForbidLocalSessions(pb::Message& message) {
  const pb::Reflection& reflection = *message.GetReflection();
  std::vector<const pb::FieldDescriptor*> fields;
  reflection.ListFields(message, &fields);
  for (const pb::FieldDescriptor* field : fields) {
    if (field->message_type() == nullptr) {
      if ((field->name() == "session" || field->name() == "holder") &&
          !IsRemoteSession(reflection.GetUInt64(message, field))) {
        reflection.SetUInt64(&message, field, kForbiddenSession);
      }
    } else if (!field->is_repeated()) {
      ForbidLocalSessions(*reflection.MutableMessage(&message, field));
    } else {
      for (int i = 0; i < reflection.FieldSize(message, field); ++i) {
        ForbidLocalSessions(
            *reflection.MutableRepeatedMessage(&message, field, i));
      }
    }
  }
}

class SessionGuard final : public Interceptor {
 public:
  void Intercept(InterceptorBatchMethods* batch) override {
    if (batch->QueryInterceptionHookPoint(Hook::POST_RECV_MESSAGE)) {
      // Every method of ours has a generated request type.
      if (auto* request = static_cast<pb::Message*>(batch->GetRecvMessage())) {
        ForbidLocalSessions(*request);
      }
    }
    batch->Proceed();
  }
};

class Recorder final : public Interceptor {
 public:
  Recorder(EventLoop& loop, CallLog& calls, bool remote, ServerRpcInfo& info)
      : loop_(loop), calls_(calls), remote_(remote), info_(info) {}

  void Intercept(InterceptorBatchMethods* batch) override {
    if (batch->QueryInterceptionHookPoint(Hook::PRE_SEND_STATUS)) {
      const grpc::Status sent = batch->GetSendStatus();
      loop_.Post([&calls = calls_, remote = remote_, call = NameOf(info_),
                  client = Caller::Of(*info_.server_context(), remote_).name,
                  result = absl::Status(
                      static_cast<absl::StatusCode>(sent.error_code()),
                      sent.error_message()),
                  time = Now() - start_] {
        calls.Record(remote ? "tcp" : "grpc", call, client, result, time);
      });
    }
    batch->Proceed();
  }

 private:
  EventLoop& loop_;
  CallLog& calls_;
  bool remote_;
  ServerRpcInfo& info_;
  Instant start_ = Now();
};

template <typename Make>
class Factory final
    : public grpc::experimental::ServerInterceptorFactoryInterface {
 public:
  explicit Factory(Make make) : make_(std::move(make)) {}
  Interceptor* CreateServerInterceptor(ServerRpcInfo* info) override {
    return make_(*info);
  }

 private:
  Make make_;
};

}  // namespace

std::vector<
    std::unique_ptr<grpc::experimental::ServerInterceptorFactoryInterface>>
MakeInterceptors(EventLoop& loop, CallLog& calls, bool remote) {
  decltype(MakeInterceptors(loop, calls, remote)) factories;
  const auto add = [&](auto make) {
    factories.push_back(std::make_unique<Factory<decltype(make)>>(make));
  };
  if (remote) {
    add([](ServerRpcInfo& info) {
      return OurMethod(info) != nullptr ? new SessionGuard : nullptr;
    });
  }
  if (calls.enabled()) {
    add([&loop, &calls, remote](ServerRpcInfo& info) {
      return new Recorder(loop, calls, remote, info);
    });
  }
  return factories;
}

}  // namespace tensorlend::internal
