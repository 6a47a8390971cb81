// Has a product apply the bias, norm, residual and clamp that follow it, and cast its own weights.
//
//   %3 = conv2d(%0, %1)
//   %4 = add(%3, %2)                      =>    %6 = conv2d(%0, %1, %2) with {offset=2, low=0}
//   %5 = relu(%4)
#include <freshet/array.h>
#include <freshet/math.h>

#include <cmath>

#include "ops/defs/records.h"
#include "runtime/passes/cpu/products.h"

namespace freshet::internal {
namespace {

/// A product, and the nodes after it, each of which is the only user of the one before.
struct Chain {
  struct Term {
    Port port;
    bool is_negated;
  };

  Node* start;
  Product product;
  std::vector<Node*> members{};
  std::vector<Term> offsets{};
  std::vector<Term> scales{};
  std::vector<Term> shifts{};
  Port residual{};

  Node& end() const { return members.empty() ? *start : *members.back(); }
  std::int64_t columns() const { return start->types[0].shape[-1]; }
  bool clamps() const { return product.extras.has_epilogue(); }
};

class Epilogues {
 public:
  explicit Epilogues(Editor& editor) : editor_(editor) {
    for (const Frame& frame : editor.graph().frames) {
      for (Node* node : frame.nodes) {
        if (const std::optional<Product> product = Product::of(editor, *node))
          follow({node, *product});
      }
    }
  }

  void build(Node& end) {
    const auto found = chains_.find(&end);
    if (found == chains_.end()) return;
    const Chain& chain = found->second;
    Product p = chain.product;
    p.inputs = chain.start->inputs;
    if (!p.sums_rows()) p.inputs[1] = before_narrowing(editor_, p.inputs[1]);
    if (chain.members.empty() && p.inputs == chain.start->inputs) return;
    editor_.stand_in_for(*chain.start);
    p.dtype = end.types[0].dtype;
    p.extras.offset = add_vector(p, chain.offsets, chain.columns());
    p.extras.scale = add_vector(p, chain.scales, chain.columns());
    p.extras.shift = add_vector(p, chain.shifts, chain.columns());
    if (chain.residual.node != nullptr)
      p.extras.residual = p.add_input(editor_.value(editor_.resolved(chain.residual)));
    Value result = p.build(editor_, *chain.start);
    if (const Shape& shape = end.types[0].shape; result.shape() != shape)
      result = reshape(result, shape);
    editor_.replace({&end}, port_of(result));
    editor_.supersede(end, *port_of(result).node);
  }

 private:
  void follow(Chain chain) {
    constexpr std::size_t kLongest = 16;
    Chain best = chain;
    while (chain.members.size() < kLongest && extend(chain)) {
      const Node& last = chain.end();
      // Widening is left to what reads the result, unless the sums go through memory anyway.
      const bool is_idle = last.primitive == &reshape_record() ||
                           (last.primitive == &cast_record() && last.types[0].dtype == f32 &&
                            !chain.product.sums_rows());
      if (!is_idle) best = chain;
    }
    taken_.insert(best.members.begin(), best.members.end());
    chains_.emplace(&best.end(), best);
  }

  bool extend(Chain& chain) const {
    const Port from{&chain.end()};
    const std::span<Node* const> users = editor_.users(*from.node);
    if (users.size() != 1 || users[0] == nullptr) return false;
    Node& user = *users[0];
    if (!editor_.is_pure(user) || !user.controls.empty() || user.frame != from.node->frame ||
        user.device != from.node->device || taken_.contains(&user))
      return false;
    const Type& type = user.types[0];
    if (type.dtype != f32 && type.dtype != bf16) return false;
    const bool keeps_rows = user.primitive == &reshape_record() && type.shape.rank() > 0 &&
                            type.shape[-1] == chain.columns();
    // A gradient's product must stay as it is, in case it has to be mended.
    const bool computes =
        chain.product.gradient() == GradientIn::neither && type.shape == from.type().shape;
    if (!keeps_rows && user.primitive != &cast_record() &&
        !(computes && add_step(chain, user, from)))
      return false;
    chain.members.push_back(&user);
    return true;
  }

  bool add_step(Chain& so_far, const Node& node, Port from) const {
    using enum Elementwise;
    const std::optional<Elementwise> op = table_op(node.primitive);
    const Port other = node.inputs[0] == from ? node.inputs.back() : node.inputs[0];
    if (op == relu || op == maximum || op == minimum) {
      const std::optional<double> bound = op == relu ? 0 : number_in(*other.node);
      cpu::Extras& extras = so_far.product.extras;
      if (!bound || *bound < extras.low || *bound > extras.high) return false;
      (op == minimum ? extras.high : extras.low) = *bound;
      return true;
    }
    const Shape& shape = other.type().shape;
    const bool is_vector = shape.elements() == 1 ||
                           (shape.elements() == so_far.columns() && shape[-1] == so_far.columns());
    if (so_far.clamps()) return false;
    if (is_vector && (op == add || (op == subtract && node.inputs[0] == from))) {
      (so_far.scales.empty() ? so_far.offsets : so_far.shifts).push_back({other, op == subtract});
      return true;
    }
    if (so_far.residual.node != nullptr) return false;
    if (is_vector && op == multiply && so_far.scales.empty()) {
      so_far.scales.push_back({other, false});
      return true;
    }
    if (op != add || shape != from.type().shape) return false;
    so_far.residual = other;
    return true;
  }

  std::optional<double> number_in(const Node& node) const {
    if (node.role != Role::constant || node.types[0].shape.elements() != 1 ||
        editor_.symbols.is_derived(node.attributes))
      return {};
    const auto number = node.get<Tensor>().item<double>();
    return std::isnan(number) ? std::nullopt : std::optional(number);
  }

  /// The sum of the terms, as an input of f32 with an element for each column; or 0 if there is
  /// none.
  int add_vector(Product& product, const std::vector<Chain::Term>& terms,
                 std::int64_t columns) const {
    Value total;
    for (const auto& [port, is_negated] : terms) {
      Value term = editor_.value(before_narrowing(editor_, editor_.resolved(port)));
      if (term.dtype() != f32) term = cast(term, f32);
      if (is_negated) term = -term;
      total = total.defined() ? total + term : term;
    }
    if (!total.defined()) return 0;
    if (total.shape().elements() != columns) total = broadcast_to(reshape(total, {}), {columns});
    return product.add_input(total);
  }

  Editor& editor_;
  /// By their last nodes.
  std::map<const Node*, Chain> chains_;
  std::set<const Node*> taken_;
};

}  // namespace

void add_epilogues(Editor& editor) {
  Epilogues epilogues(editor);
  editor.rebuild_all(*editor.graph().root(), [&](Node& node) { epilogues.build(node); });
}

}  // namespace freshet::internal
