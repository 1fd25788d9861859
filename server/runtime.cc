#include "server/runtime.h"

#include <dlfcn.h>

#include <filesystem>

#include "absl/base/no_destructor.h"
#include "absl/log/log.h"
#include "absl/strings/str_format.h"
#include "common/text.h"

namespace tensorlend::internal {
namespace {

std::string LibraryOfPackage(std::filesystem::path package) {
  namespace fs = std::filesystem;
  std::error_code error;
  if (package.empty()) {
    // In a wheel, this program is
    // site-packages/tensorlend/bin/tensorlend-daemon.
    package = fs::read_symlink("/proc/self/exe", error).parent_path() /
              "../../onnxruntime";
  }
  for (const fs::path& file : fs::directory_iterator(package / "capi", error)) {
    if (file.filename().native().starts_with("libonnxruntime.so")) return file;
  }
  return "";
}

absl::Status Load(const std::string& path) {
  // With a slash, dlopen takes this very file, not the linked one of that name.
  std::error_code ignored;
  void* library = dlopen(std::filesystem::absolute(path, ignored).c_str(),
                         RTLD_NOW | RTLD_LOCAL);
  void* entry = library == nullptr ? nullptr : dlsym(library, "OrtGetApiBase");
  if (entry == nullptr) {
    return absl::InvalidArgumentError(
        absl::StrFormat("Cannot use %s as ONNX Runtime: %s.", Quote(path),
                        Printable(dlerror())));
  }
  const OrtApiBase* base = reinterpret_cast<decltype(&OrtGetApiBase)>(entry)();
  const OrtApi* api = base->GetApi(ORT_API_VERSION);
  if (api == nullptr) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%s is ONNX Runtime %s; the daemon needs 1.%d or later.", Quote(path),
        base->GetVersionString(), ORT_API_VERSION));
  }
  Ort::detail::Global::Api(api);
  return absl::OkStatus();
}

}  // namespace

absl::Status ChooseRuntime(const std::string& path,
                           const std::string& package) {
  if (!path.empty()) return path == "built-in" ? absl::OkStatus() : Load(path);
  // One that is merely installed must not stop the store from starting.
  if (const std::string installed = LibraryOfPackage(package);
      !installed.empty()) {
    if (const absl::Status status = Load(installed); !status.ok()) {
      LOG(WARNING) << status.message() << " Using the built-in runtime.";
    }
  }
  return absl::OkStatus();
}

Ort::Env& RuntimeEnv() {
  // Failures go to the caller. In the log they would be users' text, unescaped.
  static absl::NoDestructor<Ort::Env> env(
      Ort::ThreadingOptions(), ORT_LOGGING_LEVEL_FATAL, "tensorlend");
  return *env;
}

}  // namespace tensorlend::internal
