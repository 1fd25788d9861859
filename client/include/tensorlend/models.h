// Models whose weights are shared. Link tensorlend::ort. To run a model in the
// daemon, see Client::Run.
#ifndef TENSORLEND_MODELS_H_
#define TENSORLEND_MODELS_H_

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "onnxruntime_cxx_api.h"
#include "tensorlend/client.h"

namespace tensorlend {

// Reads an ONNX model and its external data, optimises it for `options.device`
// (by default the CPU), and publishes graph and weights as one value. Fails
// like PutFile, or with FailedPrecondition if the runtime has no provider for
// that device.
absl::StatusOr<std::string> PutModel(Client& client, Ort::Env& env,
                                     const std::filesystem::path& path,
                                     const PutOptions& options = {});

// A session over the shared weights of one version of a model, which it keeps
// whatever happens to the value. Copies refer to the same session.
class ModelSession {
 public:
  // Optimisation is turned off in `options`, and so is prepacking unless they
  // say otherwise. `env` must outlive the session.
  static absl::StatusOr<ModelSession> Open(Client& client, Ort::Env& env,
                                           std::string_view key,
                                           Ort::SessionOptions options = {});

  Ort::Session& session() const;
  const std::string& ref() const;

 private:
  struct State;
  explicit ModelSession(std::shared_ptr<State> state)
      : state_(std::move(state)) {}

  std::shared_ptr<State> state_;
};

// Prepares `options`, for a session of your own, so that RunSession need not
// copy its outputs. Registers an allocator for `device` with `env`. A
// ModelSession is prepared already.
absl::Status ShareOutputs(Ort::Env& env, Ort::SessionOptions& options,
                          Device device = {});

// Runs `session` in this thread, with its outputs in shared memory on
// `options.device` (by default the CPU), whatever their shapes. Otherwise like
// Client::Run. The outputs of a session that was not prepared are copied there,
// and counted.
absl::StatusOr<Bundle> RunSession(Client& client, Ort::Session& session,
                                  const Value& inputs,
                                  const RunOptions& options = {});

}  // namespace tensorlend

#endif  // TENSORLEND_MODELS_H_
