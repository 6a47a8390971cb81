// Appends instructions to a plan's nested blocks.
#include "runtime/plan/plan_builder.h"

#include <algorithm>

namespace freshet::internal {

PlanBuilder::PlanBuilder(Plan& plan) : plan_(plan) {
  constants_.slots.emplace_back();
  open_.push_back({&constants_});
  open_.push_back({&plan.root});
}

Slot PlanBuilder::add_constant(const Tensor& tensor) {
  plan_.constants.push_back(tensor);
  constants_.slots.push_back({.type = {tensor.dtype(), tensor.shape()}});
  return {0, static_cast<int>(plan_.constants.size()) - 1};
}

Slot PlanBuilder::add_argument(const Type& type) {
  plan_.root.slots.push_back({.type = type});
  return {kRootLevel, static_cast<int>(plan_.root.slots.size()) - 1};
}

Instruction& PlanBuilder::begin(Instruction::Kind kind, const Node* node) {
  Instruction& instruction = open_.back().instruction = Instruction();
  instruction.kind = kind;
  instruction.id = plan_.instructions++;
  instruction.node = node;
  instruction.output = static_cast<int>(block().slots.size());
  return instruction;
}

void PlanBuilder::wait_for(const Placed& value) {
  const int producer = info(value.slot).producer;
  if (producer >= 0) open_[value.slot.level].instruction.after.push_back(producer);
  if (value.after.level > 0)
    open_[value.after.level].instruction.after.push_back(value.after.index);
}

Slot PlanBuilder::read(const Placed& value) {
  wait_for(value);
  ++info(value.slot).references;
  if (value.slot.level > 0) open_[value.slot.level].instruction.reads.push_back(value.slot.index);
  return value.slot;
}

bool PlanBuilder::read_if_outer(const Placed& value) {
  // A block ends only when all its own instructions have, so those need no edge.
  const Slot after = value.after.level < block().level ? value.after : Slot{};
  if (value.slot.level < block().level) {
    read({value.slot, after});
    return true;
  }
  wait_for({.after = after});
  ++info(value.slot).references;
  return false;
}

Slot PlanBuilder::pin(const Placed& value) {
  if (!read_if_outer(value)) ++info(value.slot).pins;
  return value.slot;
}

Slot PlanBuilder::exit_with(const Placed& value) {
  if (!read_if_outer(value)) info(value.slot).exits = true;
  return value.slot;
}

Slot PlanBuilder::add_output(const Type& type, int outward) {
  Block& owner = *open_[block().level - outward].block;
  owner.slots.push_back({.type = type, .producer = static_cast<int>(owner.instructions.size())});
  return {owner.level, static_cast<int>(owner.slots.size()) - 1};
}

Slot PlanBuilder::end() {
  Instruction& instruction = open_.back().instruction;
  std::ranges::sort(instruction.after);
  instruction.after.erase(std::ranges::unique(instruction.after).begin(), instruction.after.end());
  std::ranges::sort(instruction.reads);
  block().instructions.push_back(std::move(instruction));
  return {block().level, static_cast<int>(block().instructions.size()) - 1};
}

void PlanBuilder::enter() {
  const int level = block().level + 1;
  Block& inner = open_.back().instruction.blocks.emplace_back();
  inner.id = plan_.blocks++;
  inner.level = level;
  open_.push_back({&inner});
}

}  // namespace freshet::internal
