#include "tests/fake_cuda/ptx.h"

#include <algorithm>
#include <bit>
#include <cctype>
#include <charconv>
#include <map>
#include <memory>
#include <utility>

namespace fake_cuda {
namespace {

constexpr size_t kMaxParameterBytes = 4096;
constexpr uint64_t kGarbageWord = 0xa5a5a5a5a5a5a5a5;

// An instruction's operands have a letter each:
//   p, w, d  a predicate, 32-bit or 64-bit register
//   W, D     a 32-bit or 64-bit register, or a number
//   S        as W, or a special register
//   N        as D, or a parameter's name
//   G        [register] or [register+number]
//   P        as G, or with a parameter's name for the register
//   L        a label
struct Form {
  std::string_view name;
  std::string_view operands;
  Op op;
  uint8_t width = 0;
};

// 32-bit slots are kept zero-extended, so widening is a move.
constexpr Form kForms[] = {
    {"mov.u32", "wS", Op::kMove},
    {"mov.u64", "dN", Op::kMove},
    {"cvt.u64.u32", "dw", Op::kMove},
    {"cvta.to.global.u64", "dd", Op::kMove},
    {"add.s64", "dDD", Op::kAdd},
    {"sub.s64", "dDD", Op::kSubtract},
    {"mul.lo.s64", "dDD", Op::kMultiply},
    {"mul.wide.u32", "dWW", Op::kMultiply},
    {"mad.lo.s64", "dDDD", Op::kMultiplyAdd},
    {"div.u64", "dDD", Op::kDivide},
    {"setp.eq.u64", "pDD", Op::kEqual},
    {"setp.ne.u64", "pDD", Op::kNotEqual},
    {"setp.ge.u64", "pDD", Op::kAtLeast},
    {"ld.param.u64", "dP", Op::kLoadParameter, 8},
    {"ld.global.u8", "dG", Op::kLoad, 1},
    {"ld.global.u16", "dG", Op::kLoad, 2},
    {"ld.global.u32", "dG", Op::kLoad, 4},
    {"ld.global.u64", "dG", Op::kLoad, 8},
    {"st.global.u8", "Gd", Op::kStore, 1},
    {"st.global.u16", "Gd", Op::kStore, 2},
    {"st.global.u32", "Gd", Op::kStore, 4},
    {"st.global.u64", "Gd", Op::kStore, 8},
    {"bra", "L", Op::kBranch},
    {"ret", "", Op::kReturn},
};

bool IsNameCharacter(unsigned char c) {
  return std::isalnum(c) != 0 || c == '_' || c == '$';
}

bool IsName(std::string_view token) {
  if (token.empty() || std::isdigit(token[0]) != 0) return false;
  if (std::isalpha(token[0]) == 0 && token.size() == 1) return false;
  return std::ranges::all_of(token.substr(token[0] == '%' ? 1 : 0),
                             IsNameCharacter);
}

// Splits text into words and single marks, dropping spaces and comments.
std::vector<std::string_view> Tokenize(std::string_view text) {
  const auto in_word = [](char c) {
    return IsNameCharacter(c) || c == '.' || c == '%';
  };
  std::vector<std::string_view> tokens;
  while (!text.empty()) {
    size_t length = 1;
    if (text.starts_with("//")) {
      length = std::min(text.find('\n'), text.size());
    } else if (std::isspace(text[0]) == 0) {
      while (in_word(text[0]) && length < text.size() && in_word(text[length]))
        ++length;
      tokens.push_back(text.substr(0, length));
    }
    text.remove_prefix(length);
  }
  return tokens;
}

// Each method that returns bool consumes one construct, or says it is not
// there.
class Parser {
 public:
  explicit Parser(std::string_view text) : tokens_(Tokenize(text)) {
    kernel_.slots.resize(kFixedSlots);
    kernel_.slots[kTrue] = 1;
  }

  std::optional<Kernel> Parse() && {
    if (!Heading() || !Take("{")) return std::nullopt;
    while (!Take("}")) {
      if (!Statement()) return std::nullopt;
    }
    if (next_ != tokens_.size()) return std::nullopt;
    kernel_.code.emplace_back();
    for (const auto& [index, label] : branches_) {
      if (!Lookup(label, 'L', kernel_.code[index].operands[0]))
        return std::nullopt;
    }
    return std::move(kernel_);
  }

 private:
  // `kind` is p, w or d for registers, S for special ones, N for parameters
  // and L for labels.
  struct Symbol {
    char kind;
    uint32_t value;
  };

  std::string_view Peek() const {
    return next_ < tokens_.size() ? tokens_[next_] : "";
  }

  std::string_view Next() {
    const std::string_view token = Peek();
    ++next_;
    return token;
  }

  bool Take(std::string_view token) {
    if (Peek() != token) return false;
    ++next_;
    return true;
  }

  bool Number(uint64_t& value) {
    const std::string_view token = Next();
    // A leading zero would mean octal.
    if (token.size() > 1 && token[0] == '0') return false;
    const auto result =
        std::from_chars(token.data(), token.data() + token.size(), value);
    return result.ec == std::errc() &&
           result.ptr == std::to_address(token.end());
  }

  uint32_t NewSlot(uint64_t value) {
    kernel_.slots.push_back(value);
    return static_cast<uint32_t>(kernel_.slots.size() - 1);
  }

  bool Define(std::string_view name, char kind, uint32_t value) {
    return IsName(name) && symbols_.emplace(name, Symbol{kind, value}).second;
  }

  bool Lookup(std::string_view name, char kind, uint32_t& value) const {
    const auto found = symbols_.find(name);
    if (found == symbols_.end() || found->second.kind != kind) return false;
    value = found->second.value;
    return true;
  }

  bool Named(char kind, uint32_t& slot) {
    return Lookup(Peek(), kind, slot) && Take(Peek());
  }

  bool Constant(uint64_t limit, uint32_t& slot) {
    uint64_t value = 0;
    if (!Number(value) || value > limit) return false;
    slot = NewSlot(value);
    return true;
  }

  bool Heading() {
    for (const char* token : {".version", "6.0", ".target", "sm_50",
                              ".address_size", "64", ".visible", ".entry"}) {
      if (!Take(token)) return false;
    }
    kernel_.name = Next();
    if (!IsName(kernel_.name) || !Take("(")) return false;
    if (Take(")")) return true;
    do {
      if (!ParameterDeclaration()) return false;
    } while (Take(","));
    return Take(")");
  }

  bool ParameterDeclaration() {
    if (!Take(".param")) return false;
    uint64_t alignment = 8;
    uint64_t size = 8;
    const bool array = Take(".align");
    if (!(array ? Number(alignment) && Take(".b8") : Take(".u64")))
      return false;
    const std::string_view name = Next();
    if (array && !(Take("[") && Number(size) && Take("]"))) return false;
    if (!std::has_single_bit(alignment) || size == 0 ||
        size > kMaxParameterBytes)
      return false;
    const size_t offset =
        (kernel_.parameter_bytes + alignment - 1) & ~(alignment - 1);
    kernel_.parameters.push_back({offset, size});
    kernel_.parameter_bytes = offset + size;
    return kernel_.parameter_bytes <= kMaxParameterBytes &&
           Define(name, 'N', NewSlot(offset));
  }

  bool Registers() {
    const std::string_view type = Next();
    if (type != ".pred" && type != ".b32" && type != ".b64") return false;
    const char kind = type == ".pred" ? 'p' : type == ".b32" ? 'w' : 'd';
    do {
      if (!Define(Next(), kind,
                  NewSlot(kind == 'd' ? kGarbageWord : kGarbageWord >> 32)))
        return false;
    } while (Take(","));
    return Take(";");
  }

  bool Statement() {
    if (Take(".reg")) return Registers();
    Instruction instruction;
    const bool guarded = Take("@");
    if (guarded && !Named('p', instruction.guard)) return false;
    const std::string_view word = Next();
    if (!guarded && Take(":"))
      return Define(word, 'L', static_cast<uint32_t>(kernel_.code.size()));
    const Form* form = std::ranges::find(kForms, word, &Form::name);
    if (form == std::end(kForms)) return false;
    instruction.op = form->op;
    instruction.width = form->width;
    uint32_t* slot = instruction.operands;
    for (const char letter : form->operands) {
      if (slot != instruction.operands && !Take(",")) return false;
      if (!Operand(letter, slot)) return false;
      slot += letter == 'G' || letter == 'P' ? 2 : 1;
    }
    kernel_.code.push_back(instruction);
    return Take(";");
  }

  bool Operand(char letter, uint32_t* slot) {
    switch (letter) {
      case 'S':
      case 'W':
        return (letter == 'S' && Named('S', *slot)) || Named('w', *slot) ||
               Constant(UINT32_MAX, *slot);
      case 'N':
      case 'D':
        return (letter == 'N' && Named('N', *slot)) || Named('d', *slot) ||
               Constant(UINT64_MAX, *slot);
      case 'P':
      case 'G':
        if (!Take("[") ||
            !((letter == 'P' && Named('N', *slot)) || Named('d', *slot)))
          return false;
        if (Take("+")) return Constant(INT32_MAX, slot[1]) && Take("]");
        slot[1] = NewSlot(0);
        return Take("]");
      case 'L':
        branches_.emplace_back(kernel_.code.size(), Next());
        return true;
      default:
        return Named(letter, *slot);
    }
  }

  std::vector<std::string_view> tokens_;
  size_t next_ = 0;
  Kernel kernel_;
  std::map<std::string_view, Symbol> symbols_ = {
      {"%tid.x", {'S', kThread}},
      {"%ntid.x", {'S', kThreads}},
      {"%ctaid.x", {'S', kBlock}},
      {"%nctaid.x", {'S', kBlocks}},
  };
  std::vector<std::pair<size_t, std::string_view>> branches_;
};

}  // namespace

std::optional<Kernel> ParsePtx(std::string_view text) {
  // PTX is ASCII, even in comments.
  if (std::ranges::any_of(text, [](unsigned char c) { return c > 127; }))
    return std::nullopt;
  return Parser(text).Parse();
}

}  // namespace fake_cuda
