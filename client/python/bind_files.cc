#include <nanobind/stl/string.h>

#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "client/python/bindings.h"
#include "common/clock.h"
#include "common/messages.h"
#include "common/ref.h"
#include "tensorlend/files.h"

namespace tensorlend::python {
namespace {

// A Progress that answers Ctrl-C and calls `callback`, unless that is None. It
// takes the GIL only now and then, since a busy thread is slow to give it up.
class Reporter {
 public:
  explicit Reporter(nb::handle callback) : callback_(callback) {}

  absl::Status operator()(uint64_t done, uint64_t total) {
    if (done < total && internal::Now() < next_) return absl::OkStatus();
    next_ = internal::Now() + absl::Milliseconds(50);
    done_ = done;
    total_ = total;
    if (!callback_.is_none()) {
      ReleaseWithGil([](void* self) { static_cast<Reporter*>(self)->Call(); },
                     this);
    }
    return raised_ ? absl::AbortedError("Cancelled.") : CheckSignals();
  }

 private:
  // Leaves an exception set, for Raise to find.
  void Call() {
    try {
      callback_(done_, total_);
    } catch (nb::python_error& error) {
      error.restore();
      raised_ = true;
    }
  }

  nb::handle callback_;
  internal::Instant next_ = internal::Now();
  uint64_t done_ = 0;
  uint64_t total_ = 0;
  bool raised_ = false;
};

// Like Check, but raises an OSError for the system's errors.
void CheckFile(const absl::Status& status) {
  const int number = FileErrno(status);
  if (number == 0) return Check(status);
  const std::string_view message = status.message();
  const nb::object error =
      nb::module_::import_("tensorlend._files")
          .attr("from_errno")(number,
                              nb::bytes(message.data(), message.size()));
  PyErr_SetObject(error.type().ptr(), error.ptr());
  throw nb::python_error();
}

std::filesystem::path Path(const nb::bytes& path) {
  return std::string(path.c_str(), path.size());
}

// None is for ever.
absl::Duration Seconds(std::string_view what, nb::handle seconds) {
  if (seconds.is_none()) return absl::InfiniteDuration();
  double number = 0;
  if (!nb::try_cast(seconds, number)) {
    Raise(absl::InvalidArgumentError(
        absl::StrFormat("The %s must be a number of seconds or None, not %s.",
                        what, nb::inst_name(seconds).c_str())));
  }
  return Check(internal::ReadSeconds(what, number));
}

std::string PutPath(Client& client, const nb::bytes& path, nb::handle name,
                    nb::handle device, nb::handle meta, nb::handle ttl,
                    bool scoped, bool is_mutable, nb::handle timeout,
                    nb::handle progress) {
  PutOptions options = {.name = Text("name", name),
                        .meta = Text("metadata", meta),
                        .scoped = scoped,
                        .is_mutable = is_mutable,
                        .timeout = Seconds("timeout", timeout)};
  if (!name.is_none()) Check(internal::CheckName(options.name));
  if (!device.is_none()) {
    options.device = Check(ParseDevice(Text("device", device)));
  }
  if (!ttl.is(nb::ellipsis())) options.ttl = Seconds("ttl", ttl);
  const std::filesystem::path file = Path(path);
  absl::StatusOr<std::string> ref;
  {
    const GilReleased released;
    ref = PutFile(client, file, options, Reporter(progress));
  }
  CheckFile(ref.status());
  return *std::move(ref);
}

void SaveValue(const Value& value, const nb::bytes& path) {
  const std::filesystem::path file = Path(path);
  const Reporter reporter(Py_None);
  absl::Status status;
  {
    const GilReleased released;
    status = Save(value, file, reporter);
  }
  CheckFile(status);
}

void SaveTensor(const Tensor& tensor, const nb::bytes& path) {
  SaveValue(tensor, path);
}

void SaveBundle(const nb::dict& tensors, std::string meta,
                const nb::bytes& path) {
  std::vector<Bundle::Member> members;
  for (const auto [name, tensor] : tensors) {
    members.emplace_back(Text("member name", name),
                         nb::cast<const Tensor&>(tensor));
  }
  SaveValue(Bundle(std::move(members), "", std::move(meta)), path);
}

}  // namespace

void BindFiles(nb::module_& module) {
  const auto any = nb::arg().none();
  module.def("put_file", &PutPath, nb::arg(), nb::arg(), any, any, any, any,
             any, any, any, any);
  module.def("save_tensor", &SaveTensor);
  module.def("save_bundle", &SaveBundle);
}

}  // namespace tensorlend::python
