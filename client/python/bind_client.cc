#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <optional>
#include <utility>

#include "absl/strings/str_format.h"
#include "client/python/bindings.h"
#include "client/python/conversions.h"
#include "common/text.h"
#include "tensorlend/client.h"

namespace tensorlend::python {
namespace {

Mode ParseMode(nb::handle mode) {
  const std::string name = Text("mode", mode);
  if (name == "r") return Mode::kRead;
  if (name == "c") return Mode::kCopy;
  if (name == "r+") return Mode::kReadWrite;
  Raise(absl::InvalidArgumentError(
      absl::StrFormat(R"(The mode is %s; it must be "r", "c" or "r+".)",
                      internal::Quote(name))));
}

Client Connect(nb::handle address, nb::handle name, nb::handle timeout,
               nb::handle token, std::optional<bool> tls, nb::handle tls_ca,
               nb::handle client_cert, nb::handle client_key,
               nb::handle tls_server_name) {
  const ConnectOptions options = {
      .address = Text("address", address),
      .name = Text("client name", name),
      .timeout = Seconds("timeout", timeout),
      .check_interrupt = CheckSignals,
      .credentials = {
          .token = Text("token", token),
          .tls = tls,
          .tls_ca = Text("tls_ca", tls_ca),
          .client_cert = Text("client_cert", client_cert),
          .client_key = Text("client_key", client_key),
          .tls_server_name = Text("tls_server_name", tls_server_name)}};
  return CheckWithoutGil([&] { return Client::Connect(options); });
}

std::string Put(Client& self, nb::handle value, nb::handle name,
                nb::handle device, nb::handle meta, nb::handle ttl, bool scoped,
                bool is_mutable, nb::handle timeout, nb::handle stream,
                double linger) {
  PutOptions options =
      MakePutOptions(name, device, meta, ttl, scoped, is_mutable, timeout);
  options.linger = absl::Seconds(linger);
  options.stream = StreamFromPython(stream);
  const Value tensors = ValueFromPython(value);
  return CheckWithoutGil([&] { return self.Put(tensors, options); });
}

nb::object Fetch(Client& self, nb::handle key, nb::handle mode,
                 nb::handle device, nb::handle newer_than, nb::handle timeout,
                 bool take) {
  const std::string name = Text("name", key);
  const GetOptions options = {.mode = ParseMode(mode),
                              .device = OptionalDevice(device),
                              .newer_than = Text("newer_than", newer_than),
                              .timeout = Seconds("timeout", timeout)};
  return ValueToPython(CheckWithoutGil([&] {
    return take ? self.Take(name, options) : self.Get(name, options);
  }));
}

nb::object Empty(Client& self, const std::vector<int64_t>& shape,
                 nb::handle dtype_name, nb::handle device_name,
                 nb::handle seconds) {
  const DType dtype = Check(ParseDType(Text("dtype", dtype_name)));
  const Device device = OptionalDevice(device_name).value_or(Device{});
  const absl::Duration timeout = Seconds("timeout", seconds);
  return ToPython(CheckWithoutGil(
      [&] { return self.Empty(shape, dtype, device, timeout); }));
}

template <typename Usage>
nb::dict UsageToPython(const Usage& usage) {
  nb::dict out;
  out["used_bytes"] = usage.used_bytes;
  out["pooled_bytes"] = usage.pooled_bytes;
  out["limit_bytes"] = usage.limit_bytes;
  return out;
}

nb::dict GetStats(Client& self) {
  const Stats stats = CheckWithoutGil([&] { return self.GetStats(); });
  const nb::dict devices;
  for (const Stats::OfDevice& device : stats.devices) {
    const nb::dict entry = UsageToPython(device);
    entry["segments"] = device.segments;
    entry["quarantined_bytes"] = device.quarantined_bytes;
    entry["kind"] = device.kind;
    if (!device.uuid.empty()) entry["uuid"] = device.uuid;
    devices[DeviceName(device.device).c_str()] = entry;
  }
  nb::list clients;
  for (const Stats::OfClient& client : stats.clients) {
    const nb::dict entry;
    entry["name"] = client.name;
    entry["leases"] = client.leases;
    entry["held_bytes"] = client.held_bytes;
    clients.append(entry);
  }
  nb::dict out = UsageToPython(stats);
  out["values"] = stats.values;
  out["leases"] = stats.leases;
  out["waiters"] = stats.waiters;
  out["runs"] = stats.runs;
  out["devices"] = devices;
  out["clients"] = clients;
  return out;
}

}  // namespace

void BindClient(nb::module_& module) {
  // Any object, None included: the functions above give the errors.
  const auto any = nb::arg().none();
  module.def("connect", &Connect, any, any, any, any, any, any, any, any, any);
  nb::class_<Client>(module, "Client")
      .def("put", &Put, any, any, any, any, any, any, any, any, any, any)
      .def("fetch", &Fetch, any, any, any, any, any, any)
      .def("empty", &Empty, any, any, any, any)
      .def(
          "delete",
          [](Client& self, nb::handle key) {
            const std::string name = Text("name", key);
            CheckWithoutGil([&] { return self.Delete(name); });
          },
          any)
      .def(
          "list",
          [](Client& self, nb::handle prefix) {
            const std::string text = Text("prefix", prefix);
            return CheckWithoutGil([&] { return self.List(text); });
          },
          any)
      .def("stats", &GetStats)
      .def("close",
           [](Client& self) {
             const GilReleased released;
             self.Close();
           })
      .def_prop_ro("copied_bytes", &Client::copied_bytes)
      .def_prop_ro("address", &Client::address);
}

}  // namespace tensorlend::python
