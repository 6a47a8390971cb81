// Appends instructions to a plan's nested blocks, and keeps track of what they depend on.
#pragma once

#include <deque>

#include "runtime/plan/plan.h"

namespace freshet::internal {

/// A value in a plan. Whoever uses it waits for its slot's producer, and for the instruction at
/// `after`, which stands for control edges.
struct Placed {
  Slot slot{};
  Slot after{};
};

class PlanBuilder {
 public:
  explicit PlanBuilder(Plan& plan);

  Block& block() { return *open_.back().block; }
  const Type& type(Slot slot) { return info(slot).type; }

  Slot add_constant(const Tensor& tensor);
  /// A slot of the root that is filled before the run starts.
  Slot add_argument(const Type& type);

  /// Starts an instruction of the current block. For a loop or branch, whatever its blocks use from
  /// this one becomes its own dependency.
  Instruction& begin(Instruction::Kind kind, const Node* node);
  void wait_for(const Placed& value);
  Slot read(const Placed& value);
  /// Makes `value` a result of the current block.
  Slot pin(const Placed& value);
  /// Makes `value` a result of the current loop for when its gate closes.
  Slot exit_with(const Placed& value);
  /// A slot that the instruction under way, `outward` blocks further out, fills.
  Slot add_output(const Type& type, int outward = 0);
  /// Completes the instruction, and gives its position.
  Slot end();

  /// Goes into a new block of the instruction under way, and back out.
  void enter();
  void leave() { open_.pop_back(); }

 private:
  struct Open {
    Block* block;
    Instruction instruction{};
  };

  SlotInfo& info(Slot slot) { return open_[slot.level].block->slots[slot.index]; }
  /// Waits for `value` only if it lies outside the current block, and gives whether it does.
  bool read_if_outer(const Placed& value);

  Plan& plan_;
  Block constants_;
  std::deque<Open> open_;  // by level
};

}  // namespace freshet::internal
