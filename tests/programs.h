// Running the example programs as a user would.
#pragma once

#include "tests/support.h"

struct Outcome {
  int status;
  std::string output;  // both streams

  bool has(const std::string& text) const { return output.find(text) != std::string::npos; }
  /// Everything from `label` on.
  std::string from(const std::string& label) const { return output.substr(output.rfind(label)); }
  double number_after(const std::string& label) const {
    return std::stod(from(label).substr(label.size()));
  }
};

/// Runs a program from the folder of this one. `launcher` goes before it on the command line.
Outcome run(const std::string& arguments, const std::string& launcher = {});

/// Whether the program fails with all of `parts` in its output.
testing::AssertionResult refuses(const std::string& arguments,
                                 std::initializer_list<std::string> parts);

/// A launcher for that many processes, which talk over loopback; empty without MPI.
std::string on_ranks(int count);
/// The losses that a trainer prints, and its last figure.
Numbers figures_of(const Outcome& outcome, const std::string& last);
/// A command for each trainer on a little data in `folder`, and the label of its last figure.
std::vector<std::pair<std::string, std::string>> small_trainings(const TemporaryFolder& folder);

/// 8x8 images of horizontal or vertical stripes, as IDX files.
void write_stripes(const TemporaryFolder& folder, const std::string& part, std::uint32_t count);
/// A folder of photos under `folder`, in which each class is of one colour.
std::string write_photos(const TemporaryFolder& folder, const std::string& root,
                         const std::vector<std::string>& classes);
