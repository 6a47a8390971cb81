// Running the example programs as a user would.
#include "tests/programs.h"

#include <sys/wait.h>

#include <cstdio>
#include <filesystem>

Outcome run(const std::string& arguments, const std::string& launcher) {
  const std::string folder = std::filesystem::read_symlink("/proc/self/exe").parent_path();
  FILE* pipe = popen((launcher + " '" + folder + "'/" + arguments + " 2>&1").c_str(), "r");
  if (pipe == nullptr) throw std::runtime_error("cannot start a shell");
  std::string output;
  for (int c = std::fgetc(pipe); c != EOF; c = std::fgetc(pipe))
    output.push_back(static_cast<char>(c));
  const int status = pclose(pipe);
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -1, output};
}

void write_stripes(const TemporaryFolder& folder, const std::string& part, std::uint32_t count) {
  std::string pixels;
  std::string labels;
  for (std::uint32_t i = 0; i < count; ++i) {
    labels.push_back(static_cast<char>(i % 2));
    for (std::uint32_t p = 0; p < 64; ++p) {
      pixels.push_back(
          static_cast<char>(((i % 2 == 0 ? p / 8 : p) % 2 * 150) + ((i * 31 + p * p) % 50)));
    }
  }
  folder.write(part + "-images-idx3-ubyte.gz", gzipped(idx_file(0x08, {count, 8, 8}, pixels)));
  folder.write(part + "-labels-idx1-ubyte", idx_file(0x08, {count}, labels));
}
