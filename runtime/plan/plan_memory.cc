// Decides when each slot is freed, and whose memory an instruction may take.
#include <algorithm>

#include "core/tensor/storage.h"
#include "runtime/plan/plan.h"

namespace freshet::internal {
namespace {

using Kind = Instruction::Kind;

/// Small results of fixed shape stay in their slot, so that cheap code runs without allocating.
bool keeps_its_tensor(const Block& block, const SlotInfo& slot) {
  if (slot.producer < 0 || slot.type.list_depth > 0 || !slot.type.shape.known() ||
      byte_size(slot.type.dtype, slot.type.shape) > kKeptBytes) {
    return false;
  }
  const Instruction& producer = block.instructions[slot.producer];
  return producer.kind == Kind::parameter ||
         (producer.kind == Kind::kernel && producer.prepared.cache == nullptr &&
          !producer.node->primitive->traits.makes_outputs);
}

bool may_take(const Instruction& instruction, Slot slot, bool kept) {
  const auto [first, last] = std::ranges::equal_range(instruction.reads, slot.index);
  if (last - first != 1) return false;
  if (instruction.kind != Kind::kernel)
    return instruction.kind == Kind::carry || instruction.kind == Kind::loop;
  return !kept && may_overwrite(instruction, slot);
}

/// For each slot, its last reader in each task that has one.
std::vector<std::vector<int>> last_readers(const Block& block) {
  std::vector<std::vector<int>> readers(block.slots.size());
  std::vector<const Task*> seen_in(block.slots.size());
  for (const Task& task : block.tasks) {
    for (const int i : task.instructions) {
      for (const int slot : block.instructions[i].reads) {
        if (std::exchange(seen_in[slot], &task) != &task) readers[slot].emplace_back();
        readers[slot].back() = i;
      }
    }
  }
  return readers;
}

void plan_slot(Block& block, int index, const std::vector<int>& readers) {
  const SlotInfo& slot = block.slots[index];
  const bool counted = readers.size() > 1;
  const bool kept = !counted && keeps_its_tensor(block, slot);
  // A loop's result must outlive the test, so only the body may free it.
  const bool read_in_body = std::ranges::any_of(readers, [&](int i) { return i > block.gate; });
  const bool lasts = slot.pins > 0 || (slot.exits && !read_in_body) ||
                     (readers.empty() && slot.producer < block.parameters);
  if (!kept && slot.producer <= block.gate) block.left_at_gate.push_back(index);
  if (kept) block.kept.push_back(index);
  if (lasts) {
    if (!kept) block.left_at_end.push_back(index);
    return;
  }
  block.readers[index] = static_cast<int>(readers.size());
  if (readers.empty() && !kept)
    block.instructions[slot.producer].releases.push_back({index, false});
  for (const int i : readers) {
    Instruction& reader = block.instructions[i];
    if (!kept) reader.releases.push_back({index, counted});
    if (may_take(reader, {block.level, index}, kept)) reader.donors.push_back({index, counted});
  }
}

/// `outer` holds the enclosing blocks by level. Those from `since` on run at most once for each
/// turn of the one at `since`.
void plan_block(Block& block, std::vector<const Block*>& outer, int since) {
  block.readers.resize(block.slots.size());
  const std::vector<std::vector<int>> readers = last_readers(block);
  for (int index = 0; index < std::ssize(block.slots); ++index)
    plan_slot(block, index, readers[index]);
  outer.push_back(&block);
  for (Instruction& instruction : block.instructions) {
    if (instruction.kind == Kind::item) {
      const Slot list = instruction.inputs.front();
      instruction.consumes_list =
          list.level >= since && outer[list.level]->slots[list.index].references == 1;
    }
    for (Block& inner : instruction.blocks) {
      plan_block(inner, outer, block.gate >= 0 ? block.level : since);
    }
  }
  outer.pop_back();
}

}  // namespace

void plan_memory(Block& block) {
  std::vector<const Block*> outer(kRootLevel);
  plan_block(block, outer, kRootLevel);
}

}  // namespace freshet::internal
