// The `tensorlend` command.
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <iostream>
#include <string>
#include <system_error>
#include <vector>

namespace {

// The daemon is a program of its own, so that this one need not load ONNX
// Runtime. Returns only on failure.
int Serve(std::vector<std::string> arguments) {
  std::error_code ignored;
  std::string program = std::filesystem::read_symlink("/proc/self/exe", ignored)
                            .replace_filename("tensorlend-daemon");
  std::vector<char*> argv = {program.data()};
  for (std::string& argument : arguments) argv.push_back(argument.data());
  argv.push_back(nullptr);
  execv(program.c_str(), argv.data());
  const std::string reason = std::generic_category().message(errno);
  std::cerr << "tensorlend: cannot run " << program << ": " << reason << '\n';
  return EXIT_FAILURE;
}

}  // namespace

// Only misdeclared options could throw.
// NOLINTNEXTLINE(bugprone-exception-escape)
int main(int argc, char** argv) {
  CLI::App app("Shares tensors between processes with no copy.", "tensorlend");
  app.set_version_flag("--version", "tensorlend " TENSORLEND_VERSION);
  app.require_subcommand(1);
  CLI::App* serve = app.add_subcommand("serve", "Run the daemon.");
  serve->prefix_command()->set_help_flag();  // The daemon parses the rest.
  CLI11_PARSE(app, argc, argv);
  return Serve(serve->remaining());
}
