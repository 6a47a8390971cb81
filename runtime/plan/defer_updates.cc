// Finds the variable updates that can overwrite their variable.
//
// A failed run must change no variable, so an update may do that only after everything else has
// succeeded, and only if it cannot fail itself. Any other write makes a new buffer, which then
// takes the old one's place. Any launch on a GPU can fail, so there all updates must be one launch,
// and that only a plan for a single GPU has.
#include <algorithm>

#include "core/tensor/elements.h"
#include "runtime/passes/passes.h"
#include "runtime/plan/plan.h"

namespace freshet::internal {
namespace {

/// The slot of the variable that `instruction` can update in place, or -1.
int updated_slot(const Instruction& instruction, const Block& root,
                 const std::map<int, int>& first_by_final, const std::vector<bool>& read_later) {
  if (instruction.kind != Instruction::Kind::kernel || !instruction.prepared.kernel) return -1;
  if (instruction.accelerator != nullptr) return -1;
  const Traits& traits = instruction.node->primitive->traits;
  const auto found = first_by_final.find(instruction.output);
  // A user's kernel can still fail its checks.
  if (!traits.infallible || instruction.node->marks.is_users ||
      instruction.prepared.outputs.size() > 1 || found == first_by_final.end())
    return -1;
  if (is_half(root.slots[instruction.output].type.dtype)) return -1;  // widening allocates
  const int slot = found->second;
  return may_overwrite(instruction, {kRootLevel, slot}) && root.slots[slot].pins == 0 &&
                 !read_later[slot]
             ? slot
             : -1;
}

/// `variables` has those that the block's slots become the final values of.
void mark_final_writes(Block& block, std::map<int, int> variables) {
  std::erase_if(variables,
                [&](const auto& entry) { return block.slots[entry.first].references != 1; });
  for (Instruction& instruction : block.instructions) {
    for (Block& side : instruction.blocks) {
      std::map<int, int> inner;
      for (const Transfer& result : side.results) {
        if (result.from.level == side.level && variables.contains(result.to))
          inner[result.from.index] = variables.at(result.to);
      }
      if (instruction.kind == Instruction::Kind::branch) mark_final_writes(side, inner);
    }
    if (instruction.kind != Instruction::Kind::kernel || instruction.accelerator == nullptr ||
        !is_one_sweep(*instruction.node))
      continue;
    const auto first = variables.lower_bound(instruction.output);
    const auto last = variables.lower_bound(instruction.output +
                                            static_cast<int>(instruction.node->types.size()));
    if (std::distance(first, last) != std::ssize(instruction.node->types)) continue;
    for (auto each = first; each != last; ++each) instruction.writes.push_back(each->second);
  }
}

}  // namespace

void defer_updates(Plan& plan) {
  Block& root = plan.root;
  std::map<int, int> first_by_variable;
  for (const Plan::Argument read : plan.reads) first_by_variable[read.index] = read.slot.index;
  std::map<int, int> first_by_final;
  std::map<int, int> variable_by_final;
  for (const Plan::Argument write : plan.writes) {
    if (write.slot.level != kRootLevel) continue;
    first_by_final[write.slot.index] = first_by_variable.at(write.index);
    variable_by_final[write.slot.index] = write.index;
  }
  if (plan.accelerators.size() == 1 && plan.fetches_to_host && gpu_uses("commit")) {
    plan.commits_on = *plan.accelerators.begin();
    mark_final_writes(root, variable_by_final);
  }

  std::vector<bool> awaited(root.instructions.size());
  std::vector<bool> read_later(root.slots.size());
  for (std::size_t i = root.instructions.size(); i-- > 0;) {
    Instruction& instruction = root.instructions[i];
    const int slot = awaited[i] ? -1 : updated_slot(instruction, root, first_by_final, read_later);
    if (slot >= 0) {
      for (const int read : instruction.reads) read_later[read] = true;
      instruction.donors = {{slot, false}};
      plan.commit.push_back(std::exchange(instruction, Instruction()));
    } else if (instruction.kind == Instruction::Kind::wait && !awaited[i]) {
      instruction.after.clear();
    }
    for (const int earlier : instruction.after) awaited[earlier] = true;
  }
  std::ranges::reverse(plan.commit);
  for (std::size_t slot = 0; slot < root.slots.size(); ++slot) {
    if (read_later[slot]) ++root.slots[slot].pins;
  }
}

}  // namespace freshet::internal
