// A small training step that has a bit of everything, for tests that disturb it.
#pragma once

#include "tests/support.h"

/// A norm in a scan, another in a while loop, a branch, dropout, clipping and Adam.
struct LoopyModel {
  LoopyModel();

  /// The step's inputs.
  static std::vector<fr::Tensor> batch(unsigned seed, std::int64_t rows = 7,
                                       std::int64_t steps = 2);
  fr::Step prepare(fr::Session& session) const { return session.prepare({loss}, inputs, {train}); }
  /// The bytes of what each replica holds of each variable.
  std::string state(fr::Session& session) const;

  fr::Graph g;
  fr::Values inputs;
  fr::Value loss;
  fr::Op train;
};
