#include "client/link.h"
#include "common/layout.h"
#include "common/ref.h"
#include "common/status.h"
#include "tensorlend/client.h"

namespace tensorlend {

absl::StatusOr<Description> Client::Describe(std::string_view key) {
  TL_RETURN_IF_ERROR(internal::CheckKey(key));
  v1::ClientFrame request;
  request.mutable_get()->set_key(key);
  TL_ASSIGN_OR_RETURN(const auto connection, link_->Connect());
  TL_ASSIGN_OR_RETURN(const internal::Reply reply,
                      link_->Call(*connection, request));
  const v1::Value& value = reply.frame.get().value();
  for (const v1::Tensor& tensor : value.tensors()) {
    if (tensor.has_block()) connection->wire().Release(tensor.block().id());
  }
  // Now: GPU blocks that a process still holds when it ends are quarantined.
  connection->wire().SendReleases();

  Description description = {.ref = value.ref(),
                             .meta = value.meta(),
                             .is_bundle = value.bundle(),
                             .is_mutable = value.writable()};
  for (const v1::Tensor& tensor : value.tensors()) {
    TL_ASSIGN_OR_RETURN(const DType dtype, DTypeFromOnnx(tensor.dtype()));
    TL_ASSIGN_OR_RETURN(const internal::Spec spec,
                        internal::MakeSpec(dtype, tensor.shape()));
    description.tensors.push_back(
        {.name = tensor.name(),
         .dtype = dtype,
         .shape = {spec.shape.begin(), spec.shape.end()},
         .device = {static_cast<DeviceType>(tensor.device().type()),
                    tensor.device().index()},
         .nbytes = spec.nbytes});
  }
  return description;
}

}  // namespace tensorlend
