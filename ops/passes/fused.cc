// Builds the sweeps of a fused node.
#include "ops/passes/fused.h"

#include <algorithm>

#include "core/elements.h"
#include "ops/kernels.h"
#include "ops/records.h"

namespace freshet::internal {
namespace {

struct Fused {
  std::vector<Sweep> sweeps;
  Types outputs;
};

template <Kernel (*Make)(const Sweep&)>
Kernel fused_kernel(const Signature& s) {
  std::vector<Kernel> kernels;
  for (const Sweep& sweep : s.get<Fused>().sweeps) kernels.push_back(Make(sweep));
  if (kernels.size() == 1) return kernels[0];
  return [kernels](const KernelContext& c) {
    for (const Kernel& kernel : kernels) kernel(c);
  };
}

double fused_cost(const Signature& s) {
  double cost = 0;
  for (const Sweep& sweep : s.get<Fused>().sweeps) {
    const std::size_t loops = sweep.loads.size() + sweep.steps.size() + sweep.stores.size();
    cost += 0.15 * static_cast<double>(loops) * static_cast<double>(sweep.space.elements());
  }
  return cost;
}

const Primitive& fused_record(bool in_place) {
  const auto make = [](int donors) {
    return Primitive{.name = "fused",
                     .infer = [](const Signature& s) { return s.get<Fused>().outputs; },
                     .cpu = fused_kernel<cpu::sweep>,
                     .cuda = FRESHET_IF_CUDA(fused_kernel<cuda::sweep>),
                     .cost = fused_cost,
                     .traits = {.in_place = donors, .takes_host_scalars = true}};
  };
  static const std::array records{make(0), make(kMaxArrays)};
  return records[in_place ? 1 : 0];
}

/// A region of an array of `shape`, as that is broadcast to `rank` axes.
Region aligned(const Region& region, const Shape& shape, int rank) {
  Region result{{}, region.offset};
  for (int i = 1; i <= shape.rank(); ++i)
    result.strides[rank - i] = shape[-i] == 1 ? 0 : region.strides[shape.rank() - i];
  return result;
}

class Builder {
 public:
  Builder(Editor& editor, Node* concat) : editor_(editor), concat_(concat) {
    if (concat == nullptr) return;
    add_output(*concat);
    parts_ = concat_moves(signature_of(*concat)).copies;
  }

  void add_sweep(const Members& members) {
    const std::vector<Node*>& nodes = members.nodes;
    Sweep& sweep = begin(nodes[0]->types[0].shape, members.dtype);
    for (const Node* node : nodes) {
      for (const Port input : node->inputs) {
        if (std::ranges::count(nodes, input.node) == 0 && !values_.contains(input))
          load(sweep, input);
      }
    }
    for (Node* node : nodes) add_step(sweep, *node);
    std::erase_if(parts_, [&](const Move& part) {
      const Port port = concat_->inputs[part.input];
      const bool is_here = std::ranges::count(nodes, port.node) > 0;
      if (is_here) sweep.stores.push_back({0, port.type().dtype, part.to, values_.at(port)});
      return is_here;
    });
    // The last comes first, since only output 0 can take an input's memory.
    for (std::size_t i = nodes.size(); i-- > 0;) {
      Node& node = *nodes[i];
      const auto is_inside = [&](const Node* user) {
        return user != nullptr && (user == concat_ || std::ranges::count(nodes, user) > 0);
      };
      if (std::ranges::all_of(editor_.users(node), is_inside)) continue;
      sweep.stores.push_back(
          {add_output(node), node.types[0].dtype, whole(sweep.space), values_.at({&node})});
    }
  }

  void finish() {
    for (const Move& part : parts_) {
      const Port port = concat_->inputs[part.input];
      Sweep& sweep = begin(part.space, port.type().dtype == f64 ? f64 : f32);
      load(sweep, port);
      sweep.stores.push_back({0, port.type().dtype, part.to, 0});
    }
    const Types types = fused_.outputs;
    Node& made = *add_node(editor_.graph(), Role::kernel, inputs_, types, std::move(fused_));
    made.primitive = &fused_record(in_place_ && concat_ == nullptr);
    made.controls = std::move(controls_);
    for (int i = 0; i < std::ssize(outputs_); ++i) {
      editor_.replace({outputs_[i]}, {&made, i});
      editor_.supersede(*outputs_[i], made);
    }
  }

 private:
  Sweep& begin(const Shape& space, DType dtype) {
    values_.clear();
    return fused_.sweeps.emplace_back(Sweep{space, dtype == boolean ? f32 : dtype});
  }

  void wait_as(const Node& node) {
    for (Node* control : node.controls) {
      if (std::ranges::count(controls_, control) == 0) controls_.push_back(control);
    }
  }

  std::size_t add_output(Node& node) {
    wait_as(node);
    outputs_.push_back(&node);
    fused_.outputs.push_back(node.types[0]);
    return outputs_.size() - 1;
  }

  void load(Sweep& sweep, Port port) {
    const auto [source, region] = view_of(editor_, port);
    if (source != port) wait_as(*port.node);
    // An array that is read elsewhere than where the result goes cannot be overwritten.
    in_place_ = in_place_ && (source == port || source.type().shape != sweep.space);
    const auto known = std::ranges::find(inputs_, source);
    const auto tensor = static_cast<std::size_t>(known - inputs_.begin());
    if (known == inputs_.end()) inputs_.push_back(source);
    values_[port] = static_cast<int>(sweep.loads.size());
    sweep.loads.push_back(
        {tensor, port.type().dtype, aligned(region, port.type().shape, sweep.space.rank())});
  }

  void add_step(Sweep& sweep, Node& node) {
    wait_as(node);
    Sweep::Step step{table_op(node.primitive), {}, node.types[0].dtype};
    for (std::size_t k = 0; k < node.inputs.size(); ++k)
      step.operands.at(k) = static_cast<std::uint8_t>(values_.at(node.inputs[k]));
    if (!step.op && !is_half(step.dtype)) {  // a cast that loses nothing
      values_[{&node}] = step.operands[0];
      in_place_ = false;
      return;
    }
    values_[{&node}] = static_cast<int>(sweep.loads.size() + sweep.steps.size());
    sweep.steps.push_back(step);
  }

  Editor& editor_;
  Node* concat_;
  /// The concat's parts that nothing writes yet.
  std::vector<Move> parts_;
  Fused fused_;
  Ports inputs_;
  std::vector<Node*> outputs_;
  std::vector<Node*> controls_;
  std::map<Port, int> values_;
  bool in_place_ = true;
};

}  // namespace

View view_of(const Editor& editor, Port port) {
  const Node& node = *port.node;
  const auto moves = editor.is(node, split_record())       ? split_moves
                     : editor.is(node, slice_record())     ? slice_moves
                     : editor.is(node, broadcast_record()) ? broadcast_moves
                                                           : nullptr;
  if (moves == nullptr) return {port, whole(port.type().shape)};
  return {node.inputs[0], moves(signature_of(node)).copies[port.index].from};
}

void add_fused(Editor& editor, const std::vector<Members>& sweeps, Node* concat) {
  Builder builder(editor, concat);
  for (const Members& members : sweeps) builder.add_sweep(members);
  builder.finish();
}

}  // namespace freshet::internal
