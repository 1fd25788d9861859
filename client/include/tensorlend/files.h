// Tensors to and from safetensors, .npy and .npz files. Link tensorlend::files.
#ifndef TENSORLEND_FILES_H_
#define TENSORLEND_FILES_H_

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>

#include "absl/status/statusor.h"
#include "tensorlend/bundle.h"
#include "tensorlend/client.h"

namespace tensorlend {

// Told how many of the tensors' bytes are done, on the calling thread, at least
// once for every few MiB. An error cancels the call, which returns it.
using Progress = std::function<absl::Status(uint64_t done, uint64_t total)>;

// Reads a file straight into shared memory, publishes it and returns its ref.
// A .npy file gives a Tensor, and the others a Bundle. `path` may also be the
// index of a sharded model, or a folder that has one index or one model file.
// The format is told from the content. The file's metadata becomes the value's,
// except for the keys that `options.meta` has.
//
// Fails like Client::Put; with InvalidArgument if the file is damaged or of
// another kind; or with the system's error, for which see FileErrno. A load
// that fails or is cancelled publishes nothing.
absl::StatusOr<std::string> PutFile(Client& client,
                                    const std::filesystem::path& path,
                                    const PutOptions& options = {},
                                    const Progress& progress = {});

// Writes a Tensor to a .npy file, or a Bundle to a .safetensors or .npz file,
// as the extension says. Only safetensors keeps the metadata. The file, or the
// target of a symbolic link, is replaced atomically and durably, or not at all.
//
// Fails with InvalidArgument if the format cannot hold the value, or with the
// system's error.
absl::Status Save(const Value& value, const std::filesystem::path& path,
                  const Progress& progress = {});

// The errno of the file operation that caused `status`, or 0 if none did.
int FileErrno(const absl::Status& status);

}  // namespace tensorlend

#endif  // TENSORLEND_FILES_H_
