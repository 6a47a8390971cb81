// Nodes, one by one. An op is computed now, written by its rule, inlined or refused.
#include "runtime/io/onnx/export/translator.h"

#include <algorithm>

#include "autodiff/reverse/reverse.h"
#include "core/build/builder.h"
#include "core/build/inference.h"
#include "core/device/cpu/thread_pool.h"
#include "core/ir/liveness.h"
#include "core/tensor/storage.h"
#include "ops/defs/registry.h"
#include "runtime/plan/plan.h"

namespace freshet::internal::onnx::exporting {
namespace {

/// The most elements of a constant that is computed here.
constexpr std::int64_t kLargestFolded = 1024;

bool is_librarys(const Primitive& primitive) {
  const auto& all = library_ops().by_name();
  const auto found = all.find(primitive.name);
  return found != all.end() && found->second == &primitive;
}

/// Whether it only tells autodiff or mirroring something about its first inputs.
bool passes_on(const Node& node) {
  return node.primitive == &custom_gradient_record() ||
         (!node.marks.is_users && node.primitive->name == "as_batch");
}

/// `x` with the numbers that its type has.
Term refined(Term x, const Type& type) {
  for (int axis = 0; axis < type.shape.rank() && type.list_depth == 0; ++axis) {
    if (type.shape[axis] >= 0) x.sizes[axis] = type.shape[axis];
  }
  return x;
}

Tensor evaluate(const Node& node, const Signature& signature, const std::vector<Tensor>& inputs,
                Device& host) {
  std::vector<const Tensor*> given;
  for (const Tensor& input : inputs) given.push_back(&input);
  Tensor result(signature.outputs[0].dtype, signature.outputs[0].shape);
  ThreadPool one_thread(1);
  if (const Kernel kernel = prepare(node, signature, host).kernel)
    kernel(KernelContext({given, {&result, 1}, &host, &one_thread, nullptr, false}));
  return result;
}

Terms by_rule(const Use& use) {
  static const Rules rules = [] {
    Rules all;
    for (const auto family : {array_rules, elementwise_rules, reduction_rules, window_rules})
      all.merge(family());
    return all;
  }();
  const auto rule = rules.find(use.node.primitive->name);
  return rule != rules.end() ? rule->second(use) : Terms();
}

}  // namespace

Translator::Translator(Translation& shared, const GraphState& graph, const Ports& outputs)
    : shared_(shared), b_(shared.builder), graph_(graph), outputs_(outputs) {
  std::vector<Node*> roots;
  for (const Port output : outputs) roots.push_back(output.node);
  needed_ = needed_by(graph, roots, Edges::data);
}

Terms Translator::run() {
  translate(graph_.frames.front());
  Terms terms;
  for (const Port output : outputs_) terms.push_back(refined(values.at(output), output.type()));
  return terms;
}

void Translator::translate(const Frame& frame, std::size_t first, std::size_t last) {
  for (Node* node : std::span(frame.nodes).subspan(first, last - first)) {
    if (!needed_[node->id] || node->role == Role::carried || node->role >= Role::last) continue;
    if ((node->role == Role::input || node->role == Role::variable) && values.contains({node}))
      continue;
    b_.scope = *node->scope;
    if (is_construct(*node)) {
      node->role == Role::loop ? loop(*node) : branch(*node);
      continue;
    }
    for (int i = 0; Term & term : translated(*node)) values[{node, i++}] = std::move(term);
  }
}

Terms Translator::translated(const Node& node) {
  switch (node.role) {
    case Role::kernel:
      return kernel(node);
    case Role::constant:
      return {constant_term(node.get<Tensor>())};
    case Role::input:
      return refused(node,
                     "the outputs need it, so list it in the interface or give it a value in "
                     "the option `fixed`");
    case Role::random_key:
      return refused(node, "its random bits would have to be drawn again");
    case Role::item:
      return {item(node)};
    default:
      return {values.at(node.inputs.at(0))};
  }
}

Terms Translator::kernel(const Node& node) {
  const Primitive& primitive = *node.primitive;
  Use use{b_, node, {}};
  for (const Port input : node.inputs)
    use.inputs.push_back(refined(values.at(input), input.type()));
  if (passes_on(node)) return {use.inputs.begin(), use.inputs.begin() + std::ssize(node.types)};
  Signature signature = signature_of(node);
  const auto is_list = [](const Type& type) { return type.list_depth > 0; };
  if (std::ranges::any_of(signature.inputs, is_list) || is_list(node.types[0])) {
    return is_librarys(primitive) ? by_rule(use) : refused(node, "ONNX has no such op");
  }
  // Fixed inputs and decided branches may have settled more sizes.
  std::ranges::transform(use.inputs, signature.inputs.begin(), &Term::type);
  try {
    signature.outputs = infer(node, signature);
  } catch (const Error& error) {
    return refused(node, error.what());
  }

  Terms terms;
  const Primitive* definition = nullptr;
  if (is_librarys(primitive)) {
    if (const auto tensor = folded(node, use.inputs, signature)) return {constant_term(*tensor)};
    if (primitive.name == "random" &&
        (shared_.repeats || !shared_.spent_keys.insert(use[0].name).second))
      return refused(node, "its random bits would have to be drawn again");
    terms = recognized(b_, node, values);
    if (terms.empty()) terms = by_rule(use);
    definition = definition_of(primitive.name);
  }
  if (terms.empty() && definition == nullptr && !primitive.decompose)
    return refused(node, "ONNX has no such op, and its record has no `decompose`");
  if (terms.empty())
    terms = inlined(definition != nullptr ? *definition : primitive, node, use.inputs, signature);
  for (std::size_t i = 0; i < terms.size(); ++i) terms[i] = refined(terms[i], signature.outputs[i]);
  return terms;
}

std::optional<Tensor> Translator::folded(const Node& node, const Terms& inputs,
                                         const Signature& signature) {
  const Type& type = signature.outputs[0];
  if (signature.outputs.size() > 1 || type.dtype == DType::none || !type.shape.known()) return {};
  if (type.shape.elements() == 0) return Tensor(type.dtype, type.shape);
  if (!node.primitive->traits.pure || node.primitive->decompose ||
      type.shape.elements() > kLargestFolded)
    return {};
  std::vector<Tensor> tensors;
  for (const Term& x : inputs) {
    const Shape shape = x.type().shape;
    if (x.dtype == DType::none && shape.known()) {
      tensors.push_back(bare_shape(shape));
    } else if (x.tensor && x.variable.empty() && std::ranges::is_sorted(x.layout)) {
      tensors.push_back(x.tensor->reshaped(shape).to(x.dtype));
    } else {
      return {};
    }
  }
  try {
    return evaluate(node, signature, tensors, shared_.host);
  } catch (const Error&) {
    return {};  // it may lie in a branch that is never taken
  }
}

Terms Translator::inlined(const Primitive& composite, const Node& node, const Terms& inputs,
                          const Signature& signature) {
  const Decomposition definition = decomposed(node, composite, signature);
  const ScopeGuard nested = enter_decomposition();
  Translator inner(shared_, *definition.graph, definition.outputs);
  for (std::size_t i = 0; i < inputs.size(); ++i) inner.values[{definition.inputs[i]}] = inputs[i];
  Terms terms = inner.run();
  // The definition's frames are about to go, and others may take their addresses.
  for (const Frame& frame : definition.graph->frames) shared_.can_run.erase(&frame);
  return terms;
}

Terms Translator::refused(const Node& node, std::string_view why) {
  Terms terms;
  for (const Type& type : node.types) {
    Ints sizes(type.shape.begin(), type.shape.end());
    sizes.insert(sizes.begin(), type.list_depth, kUnknown);
    terms.push_back(b_.term(b_.refusal(message("{}: {}", describe(node), why)), type.dtype, sizes));
  }
  return terms;
}

Declared declared(const Term& x) {
  Declared made{x.name, stored(x.dtype), std::vector<std::variant<std::int64_t, std::string>>()};
  for (const std::int64_t size : permuted(x.sizes, x.layout)) {
    size >= 0 ? made.sizes->emplace_back(size) : made.sizes->emplace_back("");
  }
  return made;
}

}  // namespace freshet::internal::onnx::exporting
