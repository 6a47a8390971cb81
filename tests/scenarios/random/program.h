// Random programs: a description that owes nothing to the library's IR, and its generator.
// Every value is a 3x2 array.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

namespace random_programs {

constexpr int kRows = 3;
constexpr int kColumns = 2;
constexpr int kSize = kRows * kColumns;
constexpr int kPlainVariables = 3;
constexpr int kNorms = 2;
/// Each norm has gamma, beta, the moving mean and the moving variance, after the plain variables.
constexpr int kVariables = kPlainVariables + (4 * kNorms);
constexpr double kEpsilon = 0.1;
/// Branches and loop tests compare a value's first element with this.
constexpr double kThreshold = -0.1234;

enum class Kind : std::uint8_t {
  input,
  blend,       // 0.6a - 0.5b
  product,     // a * tanh(b)
  wave,        // sin(1.5a + 1)
  dropout,     // tanh(a * mask)
  norm,        // with layer `which`
  read,        // of variable `which`
  assign,      // gives the new value
  assign_add,  // adds a / 4
  update,      // an assign that is registered, and so runs only on request
  parameter,   // of a loop: (initial, next)
  row,         // of a scan: one of its arguments in turn
  result,      // of `owner`: (parameter), or (a value from each side)
  stacked,     // of a scan `owner`: (output); gives the sum of row i / (i + 2)
  while_loop,  // blocks: test, body; runs at most `which` times, and while its argument is large
  scan,        // blocks: body; `which` iterations
  cond,        // blocks: true, false; tests its argument
  recompute,   // blocks: one
};

enum class Mode : std::uint8_t { training, inference, fed, in_place };

struct Node {
  Kind kind;
  /// The loop or branch that it lies in, or -1.
  int frame = -1;
  std::vector<int> arguments{};
  std::vector<int> controls{};
  int which = 0;
  Mode mode = Mode::training;
  /// For a scan, whether it is reversed; for a while loop, whether it recomputes its body.
  bool option = false;
  std::vector<std::vector<int>> blocks{};
  /// A construct's parameters and row, and its results.
  std::vector<int> entries{};
  std::vector<int> exits{};
  int owner = -1;
};

struct Program {
  std::vector<Node> nodes;  // the first is the input
  std::vector<int> root;
  std::vector<int> fetches;  // the first is differentiated
  std::vector<int> targets;
  bool requests_updates = false;
  /// When the input's sizes are known: at build (0), plan (1) or run time (2).
  int sizes_known = 0;
};

Program generate(std::uint64_t seed);

}  // namespace random_programs
