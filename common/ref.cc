#include "common/ref.h"

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/text.h"

namespace tensorlend::internal {
namespace {

constexpr std::string_view kPrefix = "tl:";
constexpr size_t kHexDigits = 16;
constexpr size_t kSerialAt = kPrefix.size() + kHexDigits + 1;

}  // namespace

bool LooksLikeRef(std::string_view key) { return key.starts_with(kPrefix); }

std::string FormatRef(Ref ref) {
  return absl::StrCat(kPrefix, absl::Hex(ref.incarnation, absl::kZeroPad16),
                      ":", ref.serial);
}

absl::StatusOr<Ref> ParseRef(std::string_view text) {
  Ref ref;
  if (text.size() > kSerialAt &&
      absl::SimpleHexAtoi(text.substr(kPrefix.size(), kHexDigits),
                          &ref.incarnation) &&
      absl::SimpleAtoi(text.substr(kSerialAt), &ref.serial) &&
      FormatRef(ref) == text) {
    return ref;
  }
  return absl::InvalidArgumentError(absl::StrFormat(
      "%s is not a ref. Refs are what put returns.", Quote(text)));
}

absl::Status CheckKey(std::string_view key) {
  if (key.empty()) return absl::InvalidArgumentError("The name is empty.");
  return CheckLabel("name", key);
}

absl::Status CheckName(std::string_view name) {
  if (LooksLikeRef(name)) {
    return absl::InvalidArgumentError(
        absl::StrFormat(R"(The name %s starts with "%s", which marks a ref.)",
                        Quote(name), kPrefix));
  }
  return CheckKey(name);
}

}  // namespace tensorlend::internal
