// Finds the rows in a gradient's graph. The dense gradient is then not needed, and never computed.
#include "autodiff/optimizers/sparse.h"

#include "ops/defs/array/layout.h"
#include "ops/defs/internal.h"
#include "ops/defs/records.h"

namespace freshet::internal {
namespace {

/// With more look-ups or steps than this, a gradient is taken whole.
constexpr int kMostNodes = 256;

/// Finds rows that add up to a gradient, and their indices.
class Finder {
 public:
  bool find(const Value& gradient) {
    const Node& node = *port_of(gradient).node;
    if (is_zeros(node)) return true;
    if (++visited_ > kMostNodes || node.after != nullptr || !node.controls.empty()) return false;
    const Values in = values_of(graph_of(gradient), node.inputs);
    const std::optional<Elementwise> op = table_op(node.primitive);
    if (node.primitive == &scatter_record()) return through_scatter(node.get<Indexing>(), in);
    if ((node.role == Role::identity && in.size() == 1) || node.primitive == &cast_record())
      return mapped(in[0], [&](const Value& x) { return cast(x, gradient.dtype()); });
    if (op == Elementwise::add)
      return is_like(in[0], gradient) && is_like(in[1], gradient) && find(in[0]) && find(in[1]);
    if (op == Elementwise::multiply && in[0].rank() == 0)
      return mapped(in[1], [&](const Value& x) { return in[0] * x; });
    return (op == Elementwise::multiply || op == Elementwise::divide) && in[1].rank() == 0 &&
           mapped(in[0], [&](const Value& x) { return elementwise(*op, {x, in[1]}); });
  }

  Values indices;
  Values rows;

 private:
  static bool is_like(const Value& a, const Value& b) { return a.shape() == b.shape(); }

  bool through_scatter(const Indexing& at, const Values& in) {
    if (at.axis != 0 || !at.adds || at.batched || !find(in[0])) return false;
    Sizes sizes = dims(in[0]);
    sizes[0] = dim(indices.emplace_back(flatten(cast(in[1], i64), 0)), 0, i64);
    rows.push_back(reshape(in[2], sizes));
    return true;
  }

  bool mapped(const Value& gradient, const std::function<Value(const Value&)>& function) {
    const std::size_t first = rows.size();
    if (!find(gradient)) return false;
    for (Value& part : std::span(rows).subspan(first)) part = function(part);
    return true;
  }

  int visited_ = 0;
};

Value joined(const Values& parts) { return parts.size() == 1 ? parts[0] : concat(parts, 0); }

}  // namespace

/// With no sharding rule, every replica writes all the rows.
const Primitive& write_rows_record() {
  static const Primitive record = [] {
    Primitive own = scatter_record();
    own.name = "write_rows";
    own.split = nullptr;
    own.cost = [](const Signature& s) { return static_cast<double>(s.shape(2).elements()); };
    own.traits.infallible = true;
    return own;
  }();
  return record;
}

Slope Slope::of(const Value& gradient, std::int64_t fewest) {
  Finder found;
  if (gradient.rank() == 0 || gradient.shape()[0] < fewest || !found.find(gradient) ||
      found.rows.empty())
    return {gradient};
  const Value indices = joined(found.indices);
  const Value rows = joined(found.rows);
  const Value order = argsort(indices);
  const Value sorted = gather(indices, order);
  const Value is_new = sorted != slice(pad(sorted, {{1, 0}}, -1), 0, {0, -1});
  const Value places = scatter(zeros_like(order), order, maximum(cumsum(is_new) - 1, 0));
  // The rows add up in the order that they would in the table.
  return {scatter_add(zeros_like(rows), places, rows), indices, places};
}

Value Slope::rows() const { return indices.defined() ? gather(values, places) : values; }

Value write_rows(const Value& table, const Value& indices, const Value& rows) {
  return apply_one(write_rows_record(), {table, indices, rows}, Indexing{0});
}

}  // namespace freshet::internal
