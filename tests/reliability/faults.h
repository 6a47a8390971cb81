// Makes each node of a training step fail in turn, by default on three replicas.
//
// It changes the session's finished plan, so the library needs no hooks.
#pragma once

#include "tests/support.h"

struct Mishap {
  /// Whether it strikes as a node allocates on a CPU, instead of as a kernel starts.
  bool at_allocations = false;
  /// It may throw, or cancel the run.
  std::function<void(const fr::Cancellation&)> strike;
  /// Called after each run.
  std::function<void()> mend = [] {};
  /// What the error must say.
  std::string text;
  /// Whether the node that was struck must fail. Otherwise a later one may, or none.
  bool is_immediate = true;
};

struct Tally {
  int strikes = 0;
  int errors = 0;
};

/// Strikes each node, in each iteration or only in the first. Each time, the step must either
/// succeed or fail whole, and the next must give the bits of a session that was left alone.
Tally strike_everywhere(const Mishap& fault, fr::SessionOptions options, bool every_iteration,
                        int devices = 3);
