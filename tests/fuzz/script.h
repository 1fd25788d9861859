// The input of the target "requests": lines such as
//
//   0 put { name: "a" tensors { dtype: 2 shape: 9 block { id: 1 } } }
//
// Each is a client's digit and a ClientFrame in protobuf's text format, or else
// "close". A request's id defaults to the number of its line. A small id of a
// block, a segment, an endpoint or a session stands for the one that the daemon
// named first, second and so on, and the text "#1" for its first ref.
#ifndef TENSORLEND_TESTS_FUZZ_SCRIPT_H_
#define TENSORLEND_TESTS_FUZZ_SCRIPT_H_

#include <string>
#include <string_view>
#include <vector>

namespace tensorlend::internal::fuzz {

inline constexpr int kScriptClients = 4;

// Scripts that make every kind of request.
std::vector<std::string> SeedScripts();

// Changes a field, or adds, drops, moves or reassigns a line.
std::string MutateScript(std::string_view script, unsigned seed);

}  // namespace tensorlend::internal::fuzz

#endif  // TENSORLEND_TESTS_FUZZ_SCRIPT_H_
