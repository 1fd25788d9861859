#include "tensorlend/tensor.h"

#include <cstdlib>

#include "absl/strings/str_format.h"
#include "client/tensor_state.h"
#include "common/backends.h"
#include "common/bounds.h"
#include "common/status.h"
#include "common/text.h"

namespace tensorlend {
namespace internal {

Tensor TensorState::Wrap(TensorState state) {
  return Tensor(std::make_shared<const TensorState>(std::move(state)));
}

Tensor TensorState::WrapForeign(ImportedTensor tensor, Owner owner) {
  const bool ours = tensor.view.spec.nbytes > 0 &&
                    Lease::Covering(tensor.view.data, 1) != nullptr;
  return Wrap({.view = std::move(tensor.view),
               .readonly = tensor.readonly || ours,
               .owner = std::move(owner)});
}

bool TensorState::IsReadonly() const {
  return readonly ||
         (lease != nullptr && lease->state() == Lease::State::kImmutable);
}

std::byte* TensorState::Data() const {
  if (lease == nullptr) return view.data;
  return lease->data(IsReadonly() ? Access::kRead : Access::kReadWrite) +
         byte_offset;
}

View TensorState::CurrentView() const {
  View current = view;
  current.data = Data();
  return current;
}

}  // namespace internal

namespace {

using internal::TensorState;

template <typename Managed>
absl::StatusOr<Tensor> Import(Managed* managed) {
  internal::Owner owner = internal::AdoptDLPack(managed);
  TL_ASSIGN_OR_RETURN(internal::ImportedTensor tensor,
                      internal::ReadDLPack(managed));
  return TensorState::WrapForeign(std::move(tensor), std::move(owner));
}

}  // namespace

absl::StatusOr<Tensor> Tensor::Borrow(const void* data, DType dtype,
                                      absl::Span<const int64_t> shape,
                                      std::shared_ptr<const void> owner,
                                      Device device) {
  TensorState state = {.readonly = true, .owner = std::move(owner)};
  TL_ASSIGN_OR_RETURN(state.view.spec,
                      internal::MakeSpec(dtype, shape, device));
  if (state.view.spec.nbytes > 0) {
    if (data == nullptr) {
      return absl::InvalidArgumentError("The tensor has elements but no data.");
    }
    state.view.data = static_cast<std::byte*>(const_cast<void*>(data));
  }
  return TensorState::Wrap(std::move(state));
}

absl::StatusOr<Tensor> Tensor::FromDLPack(DLManagedTensorVersioned* managed) {
  return Import(managed);
}

absl::StatusOr<Tensor> Tensor::FromDLPack(DLManagedTensor* managed) {
  return Import(managed);
}

absl::StatusOr<DLManagedTensorVersioned*> Tensor::ToDLPack() const {
  // In this order, a buffer that is published meanwhile is marked read-only.
  const internal::View view = state_->CurrentView();
  return internal::ExportDLPack(view, state_,
                                readonly() ? DLPACK_FLAG_BITMASK_READ_ONLY : 0);
}

absl::StatusOr<DLManagedTensor*> Tensor::ToLegacyDLPack() const {
  return internal::ExportLegacyDLPack(state_->CurrentView(), state_);
}

absl::StatusOr<Tensor> Tensor::To(Device device) const {
  if (device == this->device()) return *this;
  TL_RETURN_IF_ERROR(internal::BackendFor(device).status());
  return Copy();
}

absl::StatusOr<Tensor> Tensor::Copy() const {
  TensorState copy = {.view = {.spec = state_->view.spec},
                      .ref = state_->ref,
                      .meta = state_->meta,
                      .copied = state_->copied};
  copy.view.spec.device = Device{};
  if (nbytes() > 0) {
    void* memory = std::aligned_alloc(
        internal::kBlockAlignment,
        internal::RoundUp(nbytes(), internal::kBlockAlignment));
    if (memory == nullptr) {
      return absl::ResourceExhaustedError(
          absl::StrFormat("This process has no memory for a copy of %s.",
                          internal::FormatBytes(nbytes())));
    }
    copy.owner = std::shared_ptr<void>(memory, std::free);
    copy.view.data = static_cast<std::byte*>(memory);
    TL_RETURN_IF_ERROR(
        internal::Transfer(state_->CurrentView(), Device{}, copy.view.data));
  }
  if (copy.copied != nullptr) *copy.copied += nbytes();
  return TensorState::Wrap(std::move(copy));
}

DType Tensor::dtype() const { return state_->view.spec.dtype; }

Device Tensor::device() const { return state_->view.spec.device; }

absl::Span<const int64_t> Tensor::shape() const {
  return state_->view.spec.shape;
}

size_t Tensor::nbytes() const { return state_->view.spec.nbytes; }

bool Tensor::is_row_major() const { return state_->view.compact(); }

bool Tensor::readonly() const { return state_->IsReadonly(); }

const void* Tensor::data() const { return state_->Data(); }

void* Tensor::mutable_data() const {
  void* data = state_->Data();
  return readonly() ? nullptr : data;
}

const std::string& Tensor::ref() const { return state_->ref; }

const std::string& Tensor::meta() const { return state_->meta; }

}  // namespace tensorlend
