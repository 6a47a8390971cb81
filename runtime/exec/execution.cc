// What each instruction does.
#include "runtime/exec/execution.h"

#include <algorithm>
#include <cmath>

#include "core/tensor/message.h"
#include "core/tensor/shapes.h"
#include "core/tensor/storage.h"

namespace freshet::internal {
namespace {

using Kind = Instruction::Kind;

bool is_last_reader(Activation& activation, LastUse use) {
  return !use.counted ||
         std::atomic_ref(activation.readers[use.slot]).load(std::memory_order_acquire) == 1;
}

void release_slots(const Instruction& instruction, Activation& activation) {
  for (const LastUse use : instruction.releases) {
    if (!use.counted ||
        std::atomic_ref(activation.readers[use.slot]).fetch_sub(1, std::memory_order_acq_rel) ==
            1) {
      TensorAccess::clear(activation.slots[use.slot]);
    }
  }
}

void clear(Activation& activation, const std::vector<int>& slots) {
  for (const int slot : slots) TensorAccess::clear(activation.slots[slot]);
}

/// Hands an input on. Swapping, where allowed, leaves the old tensor behind to be reused.
void pass(const Instruction& instruction, Activation& activation, Slot from, Tensor& to) {
  const auto use = std::ranges::lower_bound(instruction.donors, from.index, {}, &LastUse::slot);
  const bool may_take = from.level == activation.block->level && use != instruction.donors.end() &&
                        use->slot == from.index && is_last_reader(activation, *use);
  if (may_take) {
    to.swap(activation[from]);
  } else {
    to = activation[from];
  }
}

Tensor output_for(const Instruction& instruction, const Type& type, Activation& activation) {
  for (const LastUse use : instruction.donors) {
    if (!is_last_reader(activation, use)) continue;
    const Tensor& donor = activation.slots[use.slot];
    if (!is_unique(donor) || donor.dtype() != type.dtype || donor.shape() != type.shape) continue;
    if (memory_of(donor) != instruction.accelerator) continue;
    // Taking over one row would keep its whole array alive.
    if (TensorAccess::storage(donor)->bytes() <= (2 * donor.bytes().size()) + kAlignment)
      return donor;
  }
  return instruction.device->allocate(type.dtype, type.shape);
}

Tensor scalar(Device& device, std::int64_t value) {
  Tensor tensor = device.allocate(i64, {});
  *raw<std::int64_t>(tensor) = value;
  return tensor;
}

void check_next_shape(const Instruction& carry, const Type& declared, Activation& activation) {
  const Shape& next = activation[carry.inputs.front()].shape();
  const Shape& wanted = carry.node->get<CarriedInfo>().changes_shape
                            ? declared.shape
                            : activation.frame->first_shapes[carry.output];
  require(compatible(next, wanted),
          "it changes from {} to {}; declare the sizes that change as -1 in the loop's `shapes` "
          "option",
          wanted, next);
}

void check_nans(const Tensor& value) {
  const std::vector<double> numbers = value.to_vector<double>();
  const auto first = std::ranges::find_if(numbers, [](double x) { return std::isnan(x); });
  require(first == numbers.end(), "it gave the run's first NaN, at element {} of {}",
          first - numbers.begin(), Type{value.dtype(), value.shape()});
}

/// Other kernels trust their inputs' types, and this one may be a user's.
void check_outputs(const Types& types, const Tensor* outputs) {
  for (const Type& type : types) {
    const Tensor& made = *outputs++;
    if (type.list_depth > 0 || (made.dtype() == type.dtype && compatible(made.shape(), type.shape)))
      continue;
    fail("its kernel gave {}, where its shape rule says {}", Type{made.dtype(), made.shape()},
         type);
  }
}

/// An instruction's input tensors. Only unusually many take an allocation.
class Inputs {
 public:
  Inputs(const Instruction& instruction, Activation& activation)
      : count_(instruction.inputs.size()) {
    if (count_ > few_.size()) many_.resize(count_);
    const Tensor** next = many_.empty() ? few_.data() : many_.data();
    for (const Slot slot : instruction.inputs) *next++ = &activation[slot];
  }
  std::span<const Tensor* const> all() const {
    return {many_.empty() ? few_.data() : many_.data(), count_};
  }

 private:
  std::size_t count_;
  std::array<const Tensor*, 64> few_;
  std::vector<const Tensor*> many_;
};

void take_item(const Instruction& instruction, const Prepared& prepared, Activation& activation) {
  Tensor& list = activation[instruction.inputs.front()];
  Tensor* item = &list;  // a branch runs once at most, so its list is the item itself
  bool owned = instruction.consumes_list;
  if (activation.block->gate >= 0) {
    std::vector<Tensor>& items = items_of(list);
    const auto i = static_cast<std::size_t>(activation.iteration);
    item = &items.at(instruction.node->get<ItemInfo>().reversed ? items.size() - 1 - i : i);
    owned = owned && is_unique(list);
  }
  for (const Type& type : prepared.outputs) {
    require(item->dtype() == type.dtype && compatible(item->shape(), type.shape),
            "it takes {} from a branch that was not taken", type);
  }
  activation.slots[instruction.output] = owned ? std::move(*item) : *item;
}

}  // namespace

void Workspace::bind(const BoundKernels& bound) {
  bound_ = &bound;
  if (std::exchange(bound_id_, bound.id) == bound.id) return;
  for (Activation& activation : all_) clear(activation, activation.block->kept);
}

Activation& Workspace::acquire(const Block& block, Activation* parent) {
  std::unique_lock lock(mutex_);
  std::vector<Activation*>& spare = spare_[block.id];
  Activation& activation = spare.empty() ? all_.emplace_back() : *spare.back();
  if (!spare.empty()) spare.pop_back();
  lock.unlock();
  activation.block = &block;
  activation.parent = parent;
  activation.iteration = 0;
  activation.slots.resize(block.slots.size());
  if (parent != nullptr) {
    activation.levels = parent->levels;
  } else {
    activation.levels = {
        const_cast<Tensor*>(bound_->constants.data())};  // no instruction writes them
  }
  activation.levels.push_back(activation.slots.data());
  if (!block.serial) activation.readers = block.readers;
  return activation;
}

void Workspace::release(Activation& activation) {
  // Neither a row of a large array, which a small loop variable may be, nor a part of a GPU's arena
  // must outlive the run.
  for (const int slot : activation.block->kept) {
    const Storage* storage = TensorAccess::storage(activation.slots[slot]);
    if (storage != nullptr && (storage->bytes() > kKeptBytes || storage->memory() != nullptr))
      TensorAccess::clear(activation.slots[slot]);
  }
  const std::scoped_lock lock(mutex_);
  spare_[activation.block->id].push_back(&activation);
}

std::uint64_t RandomSteps::key() {
  std::call_once(claimed_, [this] { step_ = counter_ != nullptr ? ++*counter_ : 0; });
  return mix(seed_, step_);
}

void RandomSteps::undo() {
  if (step_ > 0) counter_->compare_exchange_strong(step_, step_ - 1);
}

void Execution::check_limits(const Instruction& instruction) const {
  if (instruction.node == nullptr) return;
  if (const char* reason = limits_.exceeded()) fail("{}: {}", describe(*instruction.node), reason);
}

void Execution::run(const Instruction& instruction, Activation& activation) {
  if (limits_.any()) check_limits(instruction);
  if (!instruction.blocks.empty()) {
    run_frame(instruction, activation);
    return;
  }
  if (instruction.kind == Kind::await)
    wait_until(instruction, [&] { return can_run(instruction, activation); });
  if (instruction.kind != Kind::wait)
    as_node(*instruction.node, [&] { run_leaf(instruction, activation); });
  release_slots(instruction, activation);
}

void Execution::run_leaf(const Instruction& instruction, Activation& activation) {
  const Prepared& prepared = this->prepared(instruction);
  switch (instruction.kind) {
    case Kind::kernel:
      if (!instruction.writes.empty() && prepared.kernel) return put_off(instruction, activation);
      if (prepared.cache == nullptr) return run_kernel(instruction, prepared, activation);
      return run_kernel(instruction, *prepare_now(instruction, prepared, activation), activation);
    case Kind::check_shape: {
      const Tensor& input = activation[instruction.inputs.front()];
      const Shape& wanted = prepared.outputs.front().shape;
      require(compatible(input.shape(), wanted), "the value has the shape {}, where {} is needed",
              input.shape(), wanted);
      activation.slots[instruction.output] = input;
      return;
    }
    case Kind::check_nans:
      return check_nans(activation[instruction.inputs.front()]);
    case Kind::random_key: {
      std::uint64_t key = mix(random_.key(), instruction.node->get<RandomKey>().id);
      for (const Activation* turn = &activation; turn != nullptr; turn = turn->parent) {
        if (turn->block->gate >= 0) key = mix(key, turn->iteration);
      }
      activation.slots[instruction.output] =
          scalar(*instruction.device, static_cast<std::int64_t>(key));
      return;
    }
    case Kind::copy:
      if (instruction.accelerator == nullptr) collect_faults();
      activation.slots[instruction.output] =
          copy_to(instruction.accelerator, activation[instruction.inputs.front()], true);
      return;
    case Kind::await:
      activation.slots[instruction.output] =
          landed(activation[instruction.inputs.front()], *instruction.device);
      return;
    case Kind::item:
      return take_item(instruction, prepared, activation);
    case Kind::carry:
      if (!prepared.outputs.empty())
        check_next_shape(instruction, prepared.outputs.front(), activation);
      return pass(instruction, activation, instruction.inputs.front(),
                  activation.next->slots[instruction.output]);
    case Kind::gate: {
      const Tensor& condition = activation[instruction.inputs.front()];
      activation.is_last = condition.dtype() == boolean
                               ? !*raw<bool>(condition)
                               : activation.iteration >= *raw<std::int64_t>(condition);
      // Another thread's error is the one that is reported.
      require(!abandoned_.load(std::memory_order_relaxed), "the run has failed");
      return;
    }
    default:
      return;
  }
}

void Execution::run_kernel(const Instruction& instruction, const Prepared& prepared,
                           Activation& activation) {
  if (instruction.accelerator == nullptr) return compute(instruction, prepared, activation);
  const auto enqueue = [&] { compute(instruction, prepared, activation); };
  instruction.accelerator->submit({Inputs(instruction, activation).all(), instruction.forks,
                                   instruction.node, faults_, batching_ != nullptr},
                                  std::cref(enqueue));
}

void Execution::compute(const Instruction& instruction, const Prepared& prepared,
                        Activation& activation) {
  Tensor* output = activation.slots.data() + instruction.output;
  if (instruction.node->primitive->traits.makes_outputs) {
    call(instruction, prepared.kernel, activation);
    return check_outputs(prepared.outputs, output);
  }
  for (const Type& type : prepared.outputs) {
    // Only a slot that keeps its tensor has one now, and then it is of this type.
    if (!is_unique(*output) || TensorAccess::storage(*output)->bytes() > kKeptBytes) {
      *output = &type == prepared.outputs.data()
                    ? output_for(instruction, type, activation)
                    : instruction.device->allocate(type.dtype, type.shape);
    }
    if (instruction.accelerator != nullptr) instruction.accelerator->overwrite(*output);
    ++output;
  }
  if (prepared.kernel) call(instruction, prepared.kernel, activation);
  if (instruction.node->marks.is_users)
    check_outputs(prepared.outputs, activation.slots.data() + instruction.output);
}

void Execution::call(const Instruction& instruction, const Kernel& kernel, Activation& activation) {
  const Inputs inputs(instruction, activation);
  const std::span outputs(activation.slots.data() + instruction.output,
                          instruction.node->types.size());
  const KernelContext context({inputs.all(), outputs, instruction.device, &pool_, &reason_to_stop_,
                               instruction.node->marks.is_users});
  if (recorder_ == nullptr) return kernel(context);
  recorder_->record(instruction, outputs, [&] { kernel(context); });
}

std::shared_ptr<const Prepared> Execution::prepare_now(const Instruction& instruction,
                                                       const Prepared& planned,
                                                       Activation& activation) const {
  Prepared::Cache& cache = *planned.cache;
  Types types = cache.inputs;
  for (std::size_t i = 0; i < types.size(); ++i) {
    if (types[i].list_depth == 0) types[i].shape = activation[instruction.inputs[i]].shape();
  }
  std::unique_lock lock(cache.mutex);
  std::shared_ptr<const std::pair<Types, Prepared>> last = cache.last;
  lock.unlock();
  if (last == nullptr || last->first != types) {
    last = std::make_shared<std::pair<Types, Prepared>>(
        types,
        prepare(*instruction.node, {cache.attributes, types, planned.outputs, pool_.threads()},
                *instruction.device));
    lock.lock();
    cache.last = last;
  }
  return {last, &last->second};
}

void Execution::run_range(Activation& activation, std::size_t first, std::size_t last) {
  const Instruction* instructions = activation.block->instructions.data();
  for (std::size_t i = first; i < last; ++i) run(instructions[i], activation);
}

void Execution::run_frame(const Instruction& instruction, Activation& parent) {
  FrameRun frame{&instruction, &parent};
  Activation* current = &begin_frame(frame);
  const Block& block = *current->block;
  if (instruction.kind == Kind::branch) {
    run_range(*current, 0, block.instructions.size());
  } else {
    // Two activations take turns, each writing the other's loop variables.
    next_iteration(*current).next = current;
    run_range(*current, block.parameters, block.gate + 1);
    while (!current->is_last) {
      run_range(*current, block.gate + 1, block.instructions.size());
      end_iteration(frame, *current);
      current->next->iteration = current->iteration + 1;
      current = current->next;
      run_range(*current, block.parameters, block.gate + 1);
    }
    release(*current->next);
  }
  end_frame(frame, *current);
}

Activation& Execution::begin_frame(FrameRun& frame) {
  const Instruction& instruction = *frame.instruction;
  Activation& parent = *frame.parent;
  if (instruction.kind == Kind::branch) {
    const bool taken = *raw<bool>(parent[instruction.inputs.front()]);
    Activation& side = workspace_.acquire(instruction.blocks[taken ? 0 : 1], &parent);
    side.frame = &frame;
    return side;
  }
  Activation& first = workspace_.acquire(instruction.blocks.front(), &parent);
  frame.lists.resize(first.block->lists.size());
  for (std::size_t i = 0; i < instruction.inputs.size(); ++i) {
    pass(instruction, parent, instruction.inputs[i], first.slots[i]);
    if (first.block->checks_shapes) frame.first_shapes.push_back(first.slots[i].shape());
  }
  first.frame = &frame;
  return first;
}

Activation& Execution::next_iteration(Activation& iteration) {
  iteration.next = &workspace_.acquire(*iteration.block, iteration.parent);
  iteration.next->iteration = iteration.iteration + 1;
  iteration.next->frame = iteration.frame;
  return *iteration.next;
}

void Execution::end_iteration(FrameRun& frame, Activation& iteration) {
  const Block& block = *iteration.block;
  for (std::size_t i = 0; i < block.lists.size(); ++i) {
    frame.lists[i].push_back(iteration[block.lists[i].from]);
  }
  clear(iteration, block.left_at_end);
}

void Execution::end_frame(FrameRun& frame, Activation& last) {
  const Instruction& instruction = *frame.instruction;
  const Block& block = *last.block;
  std::vector<Tensor>& outer = frame.parent->slots;
  for (const Transfer& result : block.results) outer[result.to] = last[result.from];
  if (instruction.kind == Kind::branch) {
    for (const Transfer& list : block.lists) outer[list.to] = last[list.from];
    clear(last, block.left_at_end);
  } else {
    outer[instruction.output] =
        as_node(*instruction.node, [&] { return scalar(*instruction.device, last.iteration); });
    for (std::size_t i = 0; i < block.lists.size(); ++i) {
      if (block.lists[i].reversed) std::ranges::reverse(frame.lists[i]);
      outer[block.lists[i].to] = make_list(std::move(frame.lists[i]));
    }
    clear(last, block.left_at_gate);
  }
  release(last);
  release_slots(instruction, *frame.parent);
}

}  // namespace freshet::internal
