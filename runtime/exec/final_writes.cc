// A GPU's share of a commit. By then the host has seen the rest of the run succeed.
#include "core/tensor/message.h"
#include "core/tensor/storage.h"
#include "ops/defs/kernels.h"
#include "runtime/exec/execution.h"

namespace freshet::internal {

void Execution::put_off(const Instruction& instruction, Activation& activation) {
  std::vector<Tensor> inputs;
  for (const Slot slot : instruction.inputs) inputs.push_back(activation[slot]);
  const std::scoped_lock lock(put_off_mutex_);
  put_off_.emplace_back(&instruction, std::move(inputs));
}

void Execution::commit_on_gpu(const Plan& plan, Activation& root, std::vector<Tensor>& values) try {
  std::vector<FinalWrite> writes;
  std::ranges::sort(put_off_, {}, [](const auto& each) { return each.first->id; });
  for (auto& [instruction, inputs] : put_off_) {
    writes.push_back({&prepared(*instruction).kernel, std::move(inputs), {}});
    for (const int variable : instruction->writes)
      writes.back().variables.push_back(&values[variable]);
  }
  // Other values are copied, so that variables keep their addresses, and stay out of the arena.
  for (const Plan::Argument write : plan.writes) {
    const Tensor& value = root[write.slot];
    if (memory_of(value) != nullptr && value.size() > 0 &&
        raw<void>(value) != raw<void>(values[write.index]))
      writes.push_back({nullptr, {value}, {&values[write.index]}});
  }
  for (Tensor& slot : root.slots) {
    if (memory_of(slot) != nullptr) TensorAccess::clear(slot);
  }
  if (writes.empty()) return;
  std::vector<const Tensor*> inputs;
  for (const FinalWrite& write : writes) {
    for (const Tensor& input : write.inputs) inputs.push_back(&input);
  }
  const std::function<void(const KernelContext&, std::span<const FinalWrite>)> commit =
      FRESHET_IF_CUDA(cuda::commit);
  const KernelContext context({{}, {}, plan.commits_on, &pool_, nullptr, false});
  plan.commits_on->submit({inputs, false, nullptr, faults_}, [&] { commit(context, writes); });
} catch (const Error& error) {
  fail("the run could not commit, and no variable has changed: {}", error.what());
}

}  // namespace freshet::internal
