#include "tensorlend/client.h"

#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <functional>
#include <numeric>
#include <thread>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "tensorlend/ort.h"
#include "tests/cpp/daemon_process.h"
#include "tests/cpp/read.h"
#include "tests/unit/matchers.h"

namespace tensorlend {
namespace {

using absl::StatusCode;
using ::testing::ElementsAre;
using testing::FailsWith;
using testing::IsInvalid;
using testing::IsOk;

Tensor Ints(std::vector<int32_t> values) {
  auto owner = std::make_shared<std::vector<int32_t>>(std::move(values));
  return Tensor::Borrow(owner->data(), DType::kInt32,
                        {static_cast<int64_t>(owner->size())}, owner)
      .value();
}

bool Eventually(const std::function<bool()>& condition) {
  const absl::Time deadline = absl::Now() + absl::Seconds(30);
  while (!condition()) {
    if (absl::Now() > deadline) return false;
    absl::SleepFor(absl::Milliseconds(1));
  }
  return true;
}

// Runs `body` in a forked child, and returns its wait status.
int InChild(const std::function<bool()>& body) {
  const pid_t pid = fork();
  if (pid == 0) _exit(body() ? 0 : 1);
  int status = -1;
  waitpid(pid, &status, 0);
  return status;
}

class ClientTest : public ::testing::Test {
 protected:
  Stats stats() { return client_.GetStats().value(); }

  testing::DaemonProcess daemon_{{"--memory-limit=64MiB"}};
  Client client_ = daemon_.Connect("test");
};

TEST_F(ClientTest, AValueOutlivesItsKilledProducer) {
  const int status = InChild([&] {
    daemon_.Connect().Put(Ints({1, 2, 3}), {.name = "x"}).IgnoreError();
    return raise(SIGKILL) == 0;
  });
  ASSERT_TRUE(WIFSIGNALED(status));
  EXPECT_THAT(Read(client_.GetTensor("x").value()), ElementsAre(1, 2, 3));
  EXPECT_EQ(client_.copied_bytes(), 0);
}

TEST_F(ClientTest, ABufferIsPublishedWithNoCopyAndBecomesReadOnly) {
  const Tensor buffer = client_.Empty({3}, DType::kInt32).value();
  auto* data = static_cast<int32_t*>(buffer.mutable_data());
  std::iota(data, data + 3, 7);
  const std::string ref = client_.Put(buffer, {.meta = R"({"n":1})"}).value();

  const Tensor view = client_.GetTensor(ref).value();
  EXPECT_THAT(Read(view), ElementsAre(7, 8, 9));
  EXPECT_EQ(view.data(), buffer.data());
  EXPECT_EQ(view.meta(), R"({"n":1})");
  EXPECT_EQ(buffer.mutable_data(), nullptr);
  EXPECT_EQ(client_.copied_bytes(), 0);
}

TEST_F(ClientTest, ABundleKeepsItsOrder) {
  ASSERT_THAT(client_.Put(Bundle({{"z", Ints({1})}, {"a", Ints({2, 3})}}),
                          {.name = "b"}),
              IsOk());
  const Bundle bundle = client_.GetBundle("b").value();
  EXPECT_EQ(bundle.begin()->first, "z");
  EXPECT_THAT(Read(bundle.Find("a").value()), ElementsAre(2, 3));
  EXPECT_THAT(bundle.Find("q"), FailsWith(StatusCode::kNotFound, "\"q\""));
  EXPECT_THAT(client_.GetTensor("b"), IsInvalid("a bundle"));
  EXPECT_THAT(client_.Put(Bundle({{"a", Ints({1})}, {"a", Ints({2})}})),
              IsInvalid("two members"));
}

TEST_F(ClientTest, AnOrtValueKeepsItsTensorAliveAndGoesBackWithNoCopy) {
  ASSERT_THAT(client_.Put(Ints({4, 5}), {.name = "x"}), IsOk());
  Ort::Value value =
      ToOrtValue(std::get<Tensor>(client_.Take("x").value())).value();
  ASSERT_THAT(client_.Put(Ints({0, 0}), {.name = "other"}), IsOk());
  EXPECT_EQ(value.GetTensorData<int32_t>()[1], 5);

  const uint64_t copied = client_.copied_bytes();
  ASSERT_THAT(client_.Put(FromOrtValue(std::move(value)).value()), IsOk());
  EXPECT_EQ(client_.copied_bytes(), copied);
  EXPECT_EQ(stats().leases, 0);
}

TEST_F(ClientTest, ADeleterDoesNotWaitForAStoppedDaemon) {
  const std::string ref = client_.Put(Ints({1})).value();
  // Enough releases to fill the socket.
  std::vector<DLManagedTensorVersioned*> exports;
  const std::vector<Bundle::Member> members = [&] {
    std::vector<Bundle::Member> all;
    all.reserve(20000);
    const Tensor shared = client_.GetTensor(ref).value();
    for (int i = 0; i < 20000; ++i) all.emplace_back(absl::StrCat(i), shared);
    return all;
  }();
  ASSERT_THAT(client_.Put(Bundle(members), {.name = "many"}), IsOk());
  for (int i = 0; i < 15; ++i) {
    const Bundle bundle = client_.GetBundle("many").value();
    for (const auto& [name, tensor] : bundle) {
      exports.push_back(tensor.ToDLPack().value());
    }
  }
  kill(daemon_.pid(), SIGSTOP);
  for (DLManagedTensorVersioned* managed : exports) managed->deleter(managed);
  kill(daemon_.pid(), SIGCONT);

  Client observer = daemon_.Connect();
  EXPECT_TRUE(Eventually([&] { return observer.GetStats()->leases == 1; }));
}

TEST_F(ClientTest, AnInterruptedTakeLosesNothing) {
  // The daemon carries the take out only after the caller has given up on it.
  std::atomic<bool> interrupt = false;
  Client taker = Client::Connect({.address = daemon_.address(),
                                  .check_interrupt =
                                      [&] {
                                        return interrupt
                                                   ? absl::AbortedError("stop")
                                                   : absl::OkStatus();
                                      }})
                     .value();
  const std::string ref = client_.Put(Ints({6}), {.name = "job"}).value();
  kill(daemon_.pid(), SIGSTOP);
  waitpid(daemon_.pid(), nullptr, WUNTRACED);
  interrupt = true;
  EXPECT_THAT(taker.Take("job"), FailsWith(StatusCode::kAborted, "stop"));
  interrupt = false;
  kill(daemon_.pid(), SIGCONT);

  EXPECT_EQ(taker.GetTensor("job")->ref(), ref);
  EXPECT_TRUE(Eventually([&] { return stats().leases == 0; }));
}

TEST_F(ClientTest, ForkingAmongBusyThreadsNeitherHangsNorLeaks) {
  ASSERT_THAT(client_.Put(Ints({1, 2}), {.name = "x"}), IsOk());
  std::atomic<int> errors = 0;
  {
    const Tensor view = client_.GetTensor("x").value();
    std::array<std::jthread, 3> threads;
    for (std::jthread& thread : threads) {
      thread = std::jthread([&](const std::stop_token& stop) {
        while (!stop.stop_requested()) {
          errors += client_.GetTensor("x").ok() ? 0 : 1;
        }
      });
    }
    for (int i = 0; i < 50; ++i) {
      ASSERT_EQ(InChild([&] {
                  return Read(view) == Read(client_.GetTensor("x").value());
                }),
                0);
    }
  }
  EXPECT_EQ(errors, 0);
  EXPECT_TRUE(Eventually(
      [&] { return stats().leases == 0 && stats().clients.size() == 1; }));
}

TEST_F(ClientTest, ViewsSurviveTheDaemonAndTheClientReconnects) {
  const std::string ref = client_.Put(Ints({8, 9})).value();
  const Tensor view = client_.GetTensor(ref).value();
  std::thread waiter([&] {
    EXPECT_THAT(client_.Get("never", {.timeout = absl::InfiniteDuration()}),
                FailsWith(StatusCode::kUnavailable, "lost"));
  });
  EXPECT_TRUE(Eventually([&] { return stats().waiters == 1; }));
  daemon_.Kill();
  waiter.join();
  daemon_.Start();

  EXPECT_THAT(client_.Get(ref), FailsWith(StatusCode::kNotFound, "stale"));
  const uint64_t copied = client_.copied_bytes();
  const std::string again = client_.Put(view).value();
  EXPECT_EQ(client_.copied_bytes(), copied + view.nbytes());
  EXPECT_THAT(Read(client_.GetTensor(again).value()), ElementsAre(8, 9));
}

}  // namespace
}  // namespace tensorlend
