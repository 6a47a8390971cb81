// Multiplies a small table instead of the many rows that are looked up in it.
//
// With E a table, i its indices and S(g) the sum of g's rows for each index:
//   E[i]·W = (E·W)[i]      E[i]ᵀ·g = Eᵀ·S(g)      S(g·W) = S(g)·W
// These are an embedding's first layer and its two gradients. The last two need g to be a gradient,
// whose zeros keep a row that is never looked up out of the result.
//
//   %3 = gather(%0, %1) : f32[n0, 8]      =>    %5 = matmul(%0, %2) : f32[96, 32]
//   %4 = matmul(%3, %2) : f32[n0, 32]           %6 = gather(%5, %1) : f32[n0, 32]
#include "core/tensor/elements.h"
#include "ops/defs/array/layout.h"
#include "ops/defs/internal.h"
#include "ops/defs/records.h"
#include "runtime/passes/editor.h"

namespace freshet::internal {
namespace {

class SmallTables {
 public:
  explicit SmallTables(Editor& editor) : editor_(editor) {}

  void visit(Node& node) {
    if (!node.controls.empty()) return;
    if (is_product(node)) through_product(node);
    if (node.primitive == &scatter_record() && !node.get<Indexing>().batched) through_scatter(node);
  }

 private:
  bool is_product(const Node& node) const {
    return editor_.is(node, matmul_record()) && node.types[0].shape.rank() == 2 &&
           is_float(node.types[0].dtype) && !is_half(node.types[0].dtype);
  }

  /// The node that gives these rows, however they have been grouped since; null if it is elsewhere.
  const Node* source_of(Port rows, const Node& user) const {
    const Node* node = rows.node;
    while (editor_.is(*node, reshape_record()) && node->controls.empty() &&
           node->inputs[0].type().shape.rank() > 1 &&
           node->inputs[0].type().shape[-1] == rows.type().shape[-1])
      node = node->inputs[0].node;
    return node->frame == user.frame && node->device == user.device ? node : nullptr;
  }

  /// Whether a gather or scatter along the first axis uses its table's rows twice on average.
  bool repeats_rows(const Node& node) const {
    const Shape& table = node.inputs[0].type().shape;
    return !editor_.failing.contains(&node) && table.rank() == 2 && table.elements() > 0 &&
           editor_.symbols.decide(
               [indices = node.inputs[1].type().shape, rows = table[0]](const Binding& b) {
                 return b(indices).elements() >= 2 * b(rows);
               });
  }

  /// S(rows), for the indices of a gather or scatter.
  Value sums(const Node& indexed, Port rows) {
    const Port indices = indexed.inputs[1];
    const std::int64_t size = indexed.inputs[0].type().shape[0];
    Port whole = rows;
    while (editor_.is(*whole.node, reshape_record()) && whole.node->controls.empty())
      whole = whole.node->inputs[0];
    Value& result = sums_[{indices, size, whole, editor_.graph().context.frame,
                           editor_.graph().context.device}];
    if (result.defined()) return result;
    const std::int64_t width = rows.type().shape[-1];
    Shape shape = indices.type().shape;
    shape.push_back(width);
    return result = apply_one(
               scatter_record(),
               {zeros(editor_.graph().self, {size, width}, rows.type().dtype),
                editor_.value(indices), reshape(editor_.value(rows), shape)},
               editor_.symbols.derive_attributes([own = indexed.attributes](const Binding& b) {
                 return Indexing{0, true, b(own).get<Indexing>().positions};
               }));
  }

  void through_product(Node& product) {
    const Node* lookup = source_of(product.inputs[0], product);
    const auto options = product.get<Matmul>();
    if (lookup == nullptr || !lookup->controls.empty() || lookup->primitive != &gather_record() ||
        lookup->get<Indexing>().axis != 0 || lookup->get<Indexing>().batched ||
        !repeats_rows(*lookup) ||
        (options.transpose_a && (options.transpose_b || options.gradient != GradientIn::second)))
      return;
    editor_.stand_in_for(*lookup);  // whichever of the two meets a bad index first
    const Value table = editor_.value(lookup->inputs[0]);
    const Value result =
        options.transpose_a
            ? multiply(table, sums(*lookup, product.inputs[1]), options)
            : reshape(apply_one(gather_record(),
                                {multiply(table, editor_.value(product.inputs[1]), options),
                                 editor_.value(lookup->inputs[1])},
                                lookup->attributes),
                      product.types[0].shape);
    editor_.replace({&product}, port_of(result));
  }

  void through_scatter(Node& scatter) {
    const auto [axis, adds, positions, batched] = scatter.get<Indexing>();
    if (axis != 0 || !adds || !repeats_rows(scatter)) return;
    const Node* product = source_of(scatter.inputs[2], scatter);
    if (product == nullptr || !is_product(*product) || !product->controls.empty() ||
        product->get<Matmul>().transpose_a || product->get<Matmul>().gradient != GradientIn::first)
      return;
    const Value base = editor_.value(scatter.inputs[0]);
    const Port result =
        port_of(base + multiply(sums(scatter, product->inputs[0]),
                                editor_.value(product->inputs[1]), product->get<Matmul>()));
    editor_.replace({&scatter}, result);
    editor_.supersede(scatter, *result.node);
  }

  Editor& editor_;
  std::map<std::tuple<Port, std::int64_t, Port, const Frame*, const std::string*>, Value> sums_;
};

}  // namespace

void small_tables(Editor& editor) {
  SmallTables tables(editor);
  editor.rebuild_all(*editor.graph().root(), [&](Node& node) { tables.visit(node); });
}

}  // namespace freshet::internal
