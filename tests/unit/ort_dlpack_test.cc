#include "tensorlend/ort_dlpack.h"

#include <array>
#include <string>
#include <vector>

#include "tests/unit/matchers.h"

namespace tensorlend {
namespace {

using ::testing::ElementsAreArray;
using testing::IsInvalid;
using testing::IsOk;

// A foreign tensor that counts the calls to its deleter.
template <typename Managed = DLManagedTensorVersioned>
struct Foreign {
  Foreign(DType dtype, std::vector<int64_t> dims) : shape(std::move(dims)) {
    if constexpr (std::is_same_v<Managed, DLManagedTensorVersioned>) {
      managed.version = {1, 0};
    }
    managed.manager_ctx = this;
    managed.deleter = [](Managed* self) {
      ++static_cast<Foreign*>(self->manager_ctx)->deletions;
    };
    managed.dl_tensor = {.data = bytes.data(),
                         .device = {kDLCPU, 0},
                         .ndim = static_cast<int32_t>(shape.size()),
                         .dtype = DTypeToDLPack(dtype),
                         .shape = shape.data()};
  }

  alignas(64) std::array<std::byte, 512> bytes = {};
  std::vector<int64_t> shape;
  Managed managed = {};
  int deletions = 0;
};

std::vector<DType> AllDTypes() {
  std::vector<DType> all;
  for (int number = 0; number < 256; ++number) {
    if (auto dtype = DTypeFromOnnx(number); dtype.ok()) all.push_back(*dtype);
  }
  return all;
}

class EveryDType : public ::testing::TestWithParam<DType> {};

TEST_P(EveryDType, SurvivesARoundTripWithItsPointer) {
  for (const std::vector<int64_t>& shape :
       std::vector<std::vector<int64_t>>{{2, 3}, {5}, {}, {0, 6}}) {
    Foreign foreign(GetParam(), shape);
    absl::StatusOr<Ort::Value> value = OrtValueFromDLPack(&foreign.managed);
    ASSERT_THAT(value, IsOk());
    const auto back = OrtValueToDLPack(*std::move(value), GetParam());
    ASSERT_THAT(back, IsOk());

    const DLTensor& tensor = (*back)->dl_tensor;
    const bool empty = !shape.empty() && shape[0] == 0;
    EXPECT_EQ(tensor.data, empty ? nullptr : foreign.bytes.data());
    EXPECT_EQ(DTypeFromDLPack(tensor.dtype).value(), GetParam());
    EXPECT_THAT(shape, ElementsAreArray(tensor.shape, tensor.ndim));
    EXPECT_EQ(foreign.deletions, 0);
    (*back)->deleter(*back);
    EXPECT_EQ(foreign.deletions, 1);
  }
}

INSTANTIATE_TEST_SUITE_P(OrtDLPack, EveryDType,
                         ::testing::ValuesIn(AllDTypes()),
                         [](const auto& info) {
                           return std::string(DTypeName(info.param));
                         });

TEST(OrtDLPack, BoolIsNeverConfusedWithUint8) {
  Foreign<DLManagedTensor> bytes(DType::kUInt8, {3});
  const auto type_as = [&](std::optional<DType> dtype) {
    return OrtValueFromDLPack(&bytes.managed, dtype)
        ->GetTensorTypeAndShapeInfo()
        .GetElementType();
  };
  EXPECT_EQ(type_as({}), ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8);
  EXPECT_EQ(type_as(DType::kBool), ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL);

  Foreign flags(DType::kBool, {3});
  DLManagedTensor* back =
      OrtValueToLegacyDLPack(OrtValueFromDLPack(&flags.managed).value())
          .value();
  EXPECT_EQ(back->dl_tensor.dtype.code, kDLBool);
  back->deleter(back);
}

TEST(OrtDLPack, DevicesKeepTheirTypeAndId) {
  for (const DLDevice device : {DLDevice{kDLCUDA, 1}, DLDevice{kDLCUDAHost, 0},
                                DLDevice{kDLExtDev, 3}}) {
    Foreign foreign(DType::kFloat32, {2});
    foreign.managed.dl_tensor.device = device;
    Ort::Value value = OrtValueFromDLPack(&foreign.managed).value();
    EXPECT_EQ(value.GetTensorMemoryInfo().GetDeviceType(),
              device.device_type == kDLExtDev ? OrtMemoryInfoDeviceType_NPU
                                              : OrtMemoryInfoDeviceType_GPU);
    DLManagedTensorVersioned* back = OrtValueToDLPack(std::move(value)).value();
    EXPECT_EQ(back->dl_tensor.device.device_type, device.device_type);
    EXPECT_EQ(back->dl_tensor.device.device_id, device.device_id);
    back->deleter(back);
  }
}

TEST(OrtDLPack, TheByteOffsetIsHonoured) {
  Foreign foreign(DType::kInt32, {8});
  foreign.managed.dl_tensor.byte_offset = 32;
  EXPECT_EQ(OrtValueFromDLPack(&foreign.managed)->GetTensorRawData(),
            &foreign.bytes[32]);
}

TEST(OrtDLPack, ARefusedTensorIsStillDeleted) {
  std::array<int64_t, 2> transposed = {1, 2};
  Foreign strided(DType::kInt32, {2, 3});
  strided.managed.dl_tensor.strides = transposed.data();
  EXPECT_THAT(OrtValueFromDLPack(&strided.managed), IsInvalid("row-major"));
  EXPECT_EQ(strided.deletions, 1);

  Foreign huge(DType::kInt32, {int64_t{1} << 40, int64_t{1} << 40});
  EXPECT_THAT(OrtValueFromDLPack(&huge.managed), IsInvalid("overflows"));
  EXPECT_EQ(huge.deletions, 1);

  Foreign future(DType::kInt32, {2});
  future.managed.version.major = 2;
  EXPECT_THAT(OrtValueFromDLPack(&future.managed), IsInvalid("version 2"));
  EXPECT_EQ(future.deletions, 1);
}

TEST(OrtDLPack, StringsAreRefusedAndLeftIntact) {
  const int64_t length = 2;
  Ort::Value strings =
      Ort::Value::CreateTensor(Ort::AllocatorWithDefaultOptions(), &length, 1,
                               ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING);
  EXPECT_THAT(OrtValueToDLPack(std::move(strings)), IsInvalid("String"));
  EXPECT_TRUE(strings.IsTensor());  // NOLINT(bugprone-use-after-move)
}

}  // namespace
}  // namespace tensorlend
