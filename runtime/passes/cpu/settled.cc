// Has the session keep packed weights, and small values such as a norm's scale, from run to run.
//
//   %1 = read(%0)
//   %2 = pack(%1, %s)                     =>    %4 = kept
//   %3 = conv2d(%x, %s, %2)                     %3 = conv2d(%x, %s, %4)
#include "runtime/passes/cpu/settled.h"

#include "core/tensor/storage.h"
#include "runtime/passes/cpu/products.h"
#include "runtime/plan/plan.h"

namespace freshet::internal {
namespace {

/// A copy that nothing else uses, so later passes leave it alone. They may fuse the original's
/// inputs with values that are not settled.
Node* private_copy(GraphState& graph, Node& node, std::map<const Node*, Node*>& copies) {
  if (node.role != Role::kernel || node.primitive == &kept_record()) return &node;
  if (const auto known = copies.find(&node); known != copies.end()) return known->second;
  Ports inputs;
  for (const Port input : node.inputs) inputs.push_back({private_copy(graph, *input.node, copies)});
  return copies[&node] = copy_node(graph, node, std::move(inputs));
}

}  // namespace

Settled::Settled(Editor& editor) : editor_(editor) {
  const GraphState& graph = editor.graph();
  if (std::ranges::none_of(graph.nodes,
                           [&](const Node& node) { return Product::of(editor, node).has_value(); }))
    return;
  for (const Frame& frame : graph.frames) {
    for (const Node* write : frame.writes) written_.insert(write->inputs[1].node);
  }
  sizes_.resize(graph.nodes.size());
  visit(*editor.graph().root());
}

void Settled::visit(const Frame& frame) {
  for (const Node* node : frame.nodes) {
    if (is_construct(*node)) {
      for (const Frame* inner : node->get<Construct>().frames) visit(*inner);
    }
    sizes_[node->id] = count(*node);
    if (has(*node) && (node->role == Role::variable || node->role == Role::constant) &&
        node->types[0].dtype != DType::none)
      bytes_ += byte_size(node->types[0].dtype, node->types[0].shape);
  }
}

int Settled::count(const Node& node) const {
  constexpr int kLargest = 64;
  if (!node.controls.empty() || node.types.size() != 1 || node.types[0].list_depth > 0) return 0;
  if (node.role == Role::variable)
    return written_.contains(&node) || editor_.backend_of(node) != Backend::cpu ? 0 : 1;
  if (node.role == Role::read) return size_of(*node.inputs[0].node);
  int size = 1;
  for (const Port input : node.inputs) {
    if (!has(*input.node)) return 0;
    size += size_of(*input.node);
  }
  const bool is_plain =
      node.role == Role::constant ||
      (editor_.is_pure(node) && !node.marks.is_users && !Product::of(editor_, node));
  const auto look = [&](const Binding& b) {
    b(node.types);
    b(node.attributes);
  };
  return is_plain && size <= kLargest && editor_.symbols.used_by(look) == 0 ? size : 0;
}

void keep_settled(Editor& editor) {
  constexpr std::size_t kSmall = 64 << 10;
  GraphState& graph = editor.graph();
  const Settled settled(editor);
  if (settled.bytes() == 0) return;
  std::map<const Node*, Node*> copies;
  editor.rebuild_all(*graph.root(), [&](Node& node) {
    if (node.role != Role::kernel || !settled.has(node) || node.primitive->traits.makes_outputs ||
        node.types[0].dtype == DType::none)
      return;
    const bool packs = node.primitive == &pack_record(true);
    if (!packs && byte_size(node.types[0].dtype, node.types[0].shape) > kSmall) return;
    const ContextGuard outermost(graph, graph.root());
    Node* kept = add_node(graph, Role::kernel, {}, node.types,
                          KeptNode{private_copy(graph, node, copies),
                                   packs ? cpu::unpacker(signature_of(node)) : nullptr});
    kept->primitive = &kept_record();
    editor.replace({&node}, {kept});
  });
}

}  // namespace freshet::internal
