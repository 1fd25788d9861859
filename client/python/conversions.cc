#include "client/python/conversions.h"

#include <nanobind/stl/string.h>

#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "client/python/bindings.h"
#include "common/messages.h"
#include "common/ref.h"
#include "tensorlend/files.h"

namespace tensorlend::python {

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

std::optional<Device> OptionalDevice(nb::handle name) {
  if (name.is_none()) return std::nullopt;
  return Check(ParseDevice(Text("device", name)));
}

PutOptions MakePutOptions(nb::handle name, nb::handle device, nb::handle meta,
                          nb::handle ttl, bool scoped, bool is_mutable,
                          nb::handle timeout) {
  PutOptions options = {.name = Text("name", name),
                        .device = OptionalDevice(device),
                        .meta = Text("metadata", meta),
                        .scoped = scoped,
                        .is_mutable = is_mutable,
                        .timeout = Seconds("timeout", timeout)};
  if (!name.is_none()) Check(internal::CheckName(options.name));
  if (!ttl.is(nb::ellipsis())) options.ttl = Seconds("ttl", ttl);
  return options;
}

Value ValueFromPython(nb::handle value) {
  if (!nb::isinstance<nb::dict>(value)) return nb::cast<const Tensor&>(value);
  std::vector<Bundle::Member> members;
  for (const auto [name, tensor] : nb::borrow<nb::dict>(value)) {
    members.emplace_back(Text("member name", name),
                         nb::cast<const Tensor&>(tensor));
  }
  return Bundle(std::move(members));
}

nb::object ValueToPython(Value value) {
  if (auto* tensor = std::get_if<Tensor>(&value)) {
    return ToPython(std::move(*tensor));
  }
  const Bundle& bundle = std::get<Bundle>(value);
  const nb::dict members;
  for (const auto& [name, tensor] : bundle) {
    members[nb::cast(name)] = ToPython(tensor);
  }
  return nb::make_tuple(members, bundle.ref(), bundle.meta());
}

void CheckFile(const absl::Status& status) {
  const int number = FileErrno(status);
  if (number == 0) return Check(status);
  RaiseFrom("tensorlend._files", "from_errno", number, status.message());
}

std::filesystem::path Path(const nb::bytes& path) {
  return std::string(path.c_str(), path.size());
}

}  // namespace tensorlend::python
