#include <dlfcn.h>

#include <array>
#include <cstdlib>
#include <string>

#include "tensorlend/client.h"
#include "tensorlend/ort.h"
#include "tests/cpp/daemon_process.h"
#include "tests/unit/matchers.h"

namespace tensorlend {
namespace {

using testing::IsOk;

constexpr Device kGpu = {DeviceType::kCuda, 0};

// Loads a real driver that has a GPU, or else the fake one, here and in the
// daemons that start later.
bool FindDriver() {
  if (void* real = dlopen("libcuda.so.1", RTLD_NOW)) {
    return reinterpret_cast<int (*)(unsigned int)>(dlsym(real, "cuInit"))(0) ==
           0;
  }
  const char* fake = std::getenv("TENSORLEND_FAKE_CUDA");
  return fake != nullptr && setenv("LD_LIBRARY_PATH", fake, 1) == 0 &&
         dlopen((std::string(fake) + "/libcuda.so.1").c_str(), RTLD_NOW) !=
             nullptr;
}

TEST(Cuda, ATensorGoesToTheGpuAndComesBack) {
  if (!FindDriver())
    GTEST_SKIP() << "There is no GPU, and no fake CUDA driver.";
  const testing::DaemonProcess daemon({"--memory-limit=64MiB"});
  Client client = daemon.Connect();
  const std::array<int32_t, 3> values = {4, 5, 6};
  const Tensor host = Tensor::Borrow(values.data(), DType::kInt32, {3}).value();
  ASSERT_THAT(
      client.Put(host,
                 {.name = "x", .device = kGpu, .stream = Stream{nullptr}}),
      IsOk());

  const Tensor view = daemon.Connect().GetTensor("x").value();
  EXPECT_EQ(view.device(), kGpu);
  const Ort::Value value = ToOrtValue(view).value();
  EXPECT_EQ(value.GetTensorRawData(), view.data());
  EXPECT_EQ(value.GetTensorMemoryInfo().GetDeviceType(),
            OrtMemoryInfoDeviceType_GPU);
  EXPECT_THAT(view.ReleaseAfter(nullptr), IsOk());
  for (const Tensor& back :
       {view.To(Device{}).value(),
        client.GetTensor("x", {.device = Device{}}).value()}) {
    EXPECT_THAT(values, ::testing::ElementsAreArray(
                            static_cast<const int32_t*>(back.data()), 3));
  }
}

}  // namespace
}  // namespace tensorlend
