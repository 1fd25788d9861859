#include "client/cli/put_model.h"

#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>
#include <system_error>

#include "absl/strings/str_format.h"
#include "common/status.h"
#include "common/text.h"
#include "tensorlend/models.h"

namespace {

const OrtApiBase* loaded_runtime = nullptr;

}  // namespace

// All of ONNX Runtime is reached through this function. With it defined here,
// the program is not linked to the library, and `health` does not load it.
const OrtApiBase* OrtGetApiBase() noexcept { return loaded_runtime; }

namespace tensorlend::cli {
namespace {

absl::Status LoadRuntime(const std::string& choice) {
  // Official builds report usage unless told not to.
  setenv("ORT_DISABLE_TELEMETRY", "1", /*replace=*/1);
  // The built-in one is found through the program's RPATH.
  std::error_code ignored;
  const std::string path =
      choice.empty() || choice == "built-in"
          ? TENSORLEND_ONNXRUNTIME_SONAME
          : std::filesystem::absolute(choice, ignored).native();
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = library == nullptr ? nullptr : dlsym(library, "OrtGetApiBase");
  if (entry == nullptr) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "Cannot load ONNX Runtime, which optimises the model: %s. Give "
        "--onnxruntime the path of a libonnxruntime.so.",
        dlerror()));
  }
  loaded_runtime = reinterpret_cast<decltype(&OrtGetApiBase)>(entry)();
  if (loaded_runtime->GetApi(ORT_API_VERSION) == nullptr) {
    return absl::FailedPreconditionError(
        absl::StrFormat("%s is ONNX Runtime %s, and 1.%d or later is needed.",
                        internal::Quote(path),
                        loaded_runtime->GetVersionString(), ORT_API_VERSION));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::string> LoadRuntimeAndPutModel(
    Client& client, const PutArguments& arguments) {
  TL_RETURN_IF_ERROR(LoadRuntime(arguments.onnxruntime));
  // Its log would show the model's text unescaped.
  Ort::Env env(ORT_LOGGING_LEVEL_FATAL, "tensorlend");
  return PutModel(client, env, arguments.file, arguments.options);
}

}  // namespace tensorlend::cli
