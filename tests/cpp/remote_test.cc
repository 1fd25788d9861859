#include <array>
#include <cstring>

#include "tensorlend/client.h"
#include "tests/cpp/daemon_process.h"
#include "tests/unit/matchers.h"

namespace tensorlend {
namespace {

using testing::FailsWith;
using testing::IsOk;

// In a process of its own: once gRPC has started its threads, the other tests
// could not fork safely.
void Converse() {
  const testing::DaemonProcess daemon({"--listen=0"});
  Client remote = Client::Connect({.address = daemon.tcp_address()}).value();
  const std::array<int32_t, 3> data = {1, 2, 3};
  const Tensor tensor = Tensor::Borrow(data.data(), DType::kInt32, {3}).value();
  ASSERT_THAT(remote.Put(tensor, {.name = "x"}), IsOk());

  const Tensor view = daemon.Connect().GetTensor("x").value();
  EXPECT_EQ(std::memcmp(view.data(), data.data(), sizeof(data)), 0);
  EXPECT_EQ(remote.Describe("x").value().tensors.at(0).nbytes, sizeof(data));
  const Tensor copy = std::get<Tensor>(remote.Take("x").value());
  EXPECT_EQ(std::memcmp(copy.data(), data.data(), sizeof(data)), 0);
  EXPECT_EQ(remote.copied_bytes(), 2 * sizeof(data));
  EXPECT_THAT(remote.Get("x"), FailsWith(absl::StatusCode::kNotFound, "x"));
}

TEST(RemoteDeathTest, AProgramThatLinksTheLibraryConnectsOverTcp) {
  EXPECT_EXIT((Converse(), std::exit(::testing::Test::HasFailure())),
              ::testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace tensorlend
