#include "tensorlend/files.h"

#include <array>
#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <string>
#include <vector>

#include "absl/log/check.h"
#include "tests/cpp/daemon_process.h"
#include "tests/cpp/read.h"
#include "tests/unit/matchers.h"

namespace tensorlend {
namespace {

using ::testing::ElementsAre;
using testing::FailsWith;
using testing::IsInvalid;
using testing::IsOk;

constexpr std::array<int32_t, 6> kValues = {1, 2, 3, 4, 5, 6};

class FilesTest : public ::testing::Test {
 protected:
  FilesTest() {
    std::string name = ::testing::TempDir() + "tensorlend-files-XXXXXX";
    CHECK(mkdtemp(name.data()) != nullptr);
    folder_ = name;
  }
  ~FilesTest() override {
    std::error_code ignored;
    std::filesystem::remove_all(folder_, ignored);
  }

  testing::DaemonProcess daemon_;
  Client client_ = daemon_.Connect();
  Tensor tensor_ =
      Tensor::Borrow(kValues.data(), DType::kInt32, {2, 3}).value();
  std::filesystem::path folder_;
};

TEST_F(FilesTest, TensorComesBackWithNoCopy) {
  ASSERT_THAT(Save(tensor_, folder_ / "a.npy"), IsOk());
  ASSERT_THAT(PutFile(client_, folder_ / "a.npy", {.name = "a"}), IsOk());

  const Tensor loaded = client_.GetTensor("a").value();
  EXPECT_THAT(loaded.shape(), ElementsAre(2, 3));
  EXPECT_EQ(Read(loaded), Read(tensor_));
  EXPECT_EQ(client_.copied_bytes(), 0);
}

TEST_F(FilesTest, BundleComesBackWithItsMetadataUnderTheCallers) {
  const Bundle bundle({{"z", tensor_}, {"a", tensor_}}, "",
                      R"({"x":"file","y":"file"})");
  ASSERT_THAT(Save(bundle, folder_ / "a.safetensors"), IsOk());
  ASSERT_THAT(PutFile(client_, folder_, {.name = "a", .meta = R"( {"y":1})"}),
              IsOk());

  const Bundle loaded = client_.GetBundle("a").value();
  EXPECT_EQ(loaded.begin()->first, "z");
  EXPECT_EQ(Read(loaded.Find("a").value()), Read(tensor_));
  EXPECT_EQ(loaded.meta(), R"({"x":"file","y":1})");
}

TEST_F(FilesTest, CancellingLeavesNothing) {
  const Progress cancel = [](uint64_t done, uint64_t) {
    return done > 0 ? absl::CancelledError("Enough.") : absl::OkStatus();
  };
  EXPECT_EQ(Save(tensor_, folder_ / "a.npy", cancel),
            absl::CancelledError("Enough."));
  EXPECT_TRUE(std::filesystem::is_empty(folder_));

  ASSERT_THAT(Save(tensor_, folder_ / "a.npy"), IsOk());
  EXPECT_EQ(PutFile(client_, folder_ / "a.npy", {}, cancel).status(),
            absl::CancelledError("Enough."));
  EXPECT_EQ(client_.GetStats().value().values, 0);
}

TEST_F(FilesTest, OnlyTheSystemsErrorsHaveAnErrno) {
  const absl::Status missing = PutFile(client_, folder_ / "no.npy").status();
  EXPECT_THAT(missing, FailsWith(absl::StatusCode::kNotFound, "no.npy"));
  EXPECT_EQ(FileErrno(missing), ENOENT);
  EXPECT_EQ(FileErrno(PutFile(client_, folder_).status()), 0);
}

TEST_F(FilesTest, BundlesThatPutWouldRefuseAreNotSaved) {
  const std::filesystem::path path = folder_ / "a.safetensors";
  EXPECT_THAT(Save(Bundle({{"a", tensor_}, {"a", tensor_}}), path),
              IsInvalid("repeated"));
  EXPECT_THAT(Save(Bundle({{"\xff", tensor_}}), path), IsInvalid("UTF-8"));
  EXPECT_THAT(Save(Bundle({{"a", tensor_}}, "", "[1"), path),
              IsInvalid("not a JSON object"));
  EXPECT_TRUE(std::filesystem::is_empty(folder_));
}

}  // namespace
}  // namespace tensorlend
