// A model's variables under PyTorch's names and layouts.
#include "runtime/io/torch/torch_layout.h"

#include <algorithm>
#include <numeric>

#include "core/tensor/storage.h"
#include "runtime/data/readers/stored.h"

namespace freshet::internal {
namespace {

std::string torch_leaf(const std::string& leaf) {
  static const std::map<std::string, std::string> known{{"kernel", "weight"},
                                                        {"table", "weight"},
                                                        {"gamma", "weight"},
                                                        {"beta", "bias"},
                                                        {"moving_mean", "running_mean"},
                                                        {"moving_variance", "running_var"}};
  return known.contains(leaf) ? known.at(leaf) : leaf;
}

std::vector<std::string> cell_keys(const GraphState& graph, const std::string& name,
                                   const Weight& weight) {
  if (weight.leaf != "kernel" && weight.leaf != "bias") return {};
  const auto lies_in = [&](std::string_view inner, CellKind kind) {
    const std::string end = message("/{}{}", inner, weight.leaf);
    const auto cell = name.ends_with(end)
                          ? graph.cells.find(name.substr(0, name.size() - end.size()))
                          : graph.cells.end();
    return cell != graph.cells.end() && cell->second == kind;
  };
  const auto key = [&](std::string_view inner, const char* suffix) {
    return weight.module.substr(0, weight.module.size() - inner.size()) + torch_leaf(weight.leaf) +
           suffix;
  };
  if (lies_in("", CellKind::lstm)) return {key("", "_ih"), key("", "_hh")};
  if (lies_in("input/", CellKind::gru)) return {key("input/", "_ih")};
  if (lies_in("hidden/", CellKind::gru)) return {key("hidden/", "_hh")};
  return {};
}

/// PyTorch has a kernel's output channels first, and then its input channels.
Tensor relaid(const Weight& weight, const Tensor& tensor, bool to_torch) {
  const int rank = tensor.shape().rank();
  if (weight.leaf != "kernel" || rank < 2 || rank > 5) return tensor;
  std::vector<int> order(rank - 2);
  std::iota(order.begin(), order.end(), to_torch ? 0 : 2);
  order.insert(to_torch ? order.begin() : order.end(),
               {to_torch ? rank - 1 : 1, to_torch ? rank - 2 : 0});
  return permuted(tensor, order);
}

Tensor reordered(const Tensor& tensor, int axis, const FeatureOrder& order, bool to_torch) {
  if (order.empty() || tensor.size() == 0) return tensor;
  const Shape& shape = tensor.shape();
  const std::size_t bytes =
      byte_size(tensor.dtype(), shape.axes(shape.index(axis) + 1, shape.rank()));
  Tensor result = uninitialized(tensor.dtype(), shape);
  for (std::size_t i = 0; i < tensor.bytes().size() / bytes; ++i) {
    const std::size_t other = i - (i % order.size()) + order[i % order.size()];
    std::copy_n(raw<std::byte>(tensor) + ((to_torch ? i : other) * bytes), bytes,
                raw<std::byte>(result) + ((to_torch ? other : i) * bytes));
  }
  return result;
}

Tensor reordered(const Tensor& tensor, const FeatureOrders& orders, bool to_torch) {
  return reordered(reordered(tensor, 0, orders.rows, to_torch), -1, orders.columns, to_torch);
}

/// An LSTM has one kernel for its input and its state together, and one bias for PyTorch's two.
Tensor joined(const Tensor& input, const Tensor& hidden, int rank) {
  const Shape& a = input.shape();
  const Shape& b = hidden.shape();
  if (a.rank() != rank || b.rank() != rank || a[-1] != b[-1] || (rank == 2 && 4 * b[0] != b[1]))
    return {input.dtype(), {0}};  // which will not fit
  std::vector<double> values = input.to_vector<double>();
  const std::vector<double> more = hidden.to_vector<double>();
  if (rank == 1) std::ranges::transform(values, more, values.begin(), std::plus());
  if (rank == 2) values.insert(values.end(), more.begin(), more.end());
  return {values, rank == 1 ? a : a.with(0, a[0] + b[0])};
}

}  // namespace

void Weight::require_clear_order() const {
  require(
      orders.is_clear,
      "the features of \"{}\" may be the pixels of an image, and the graph does not show whether "
      "PyTorch has its channels first there; set the option channels_first to say so",
      info().name);
}

std::map<std::string, Tensor> Weight::to_torch(const Tensor& value) const {
  const Tensor all = reordered(value, orders, true);
  if (cell_keys.size() < 2) {
    std::map<std::string, Tensor> tensors{
        {cell_keys.empty() ? module + torch_leaf(leaf) : cell_keys[0], relaid(*this, all, true)}};
    if (leaf == "moving_mean") tensors[module + "num_batches_tracked"] = std::int64_t{0};
    return tensors;
  }
  if (leaf == "bias")
    return {{cell_keys[0], all}, {cell_keys[1], Tensor(all.dtype(), all.shape())}};
  const std::int64_t inputs = all.shape()[0] - (all.shape()[1] / 4);
  return {{cell_keys[0], relaid(*this, all.rows(0, inputs), true)},
          {cell_keys[1], relaid(*this, all.rows(inputs, all.shape()[0]), true)}};
}

std::optional<Tensor> Weight::from_torch(
    const std::function<std::optional<Tensor>(const std::string&)>& find) const {
  std::vector<Tensor> parts;
  for (const std::string& key : cell_keys) {
    // As a cell names it, or the first layer of a whole network.
    std::optional<Tensor> part = find(key);
    if (!part) part = find(key + "_l0");
    if (part) parts.push_back(relaid(*this, *part, false));
  }
  std::optional<Tensor> value;
  if (!parts.empty() && parts.size() == cell_keys.size()) {
    value = parts.size() == 1 ? parts[0] : joined(parts[0], parts[1], type().shape.rank());
  } else if (const std::optional<Tensor> whole = find(module + torch_leaf(leaf))) {
    value = relaid(*this, *whole, false);
  }
  return value && value->shape() == type().shape ? reordered(*value, orders, false) : value;
}

std::vector<Weight> weights_of(SessionState& session, std::optional<bool> channels_first) {
  GraphState& graph = session.graph();
  const std::scoped_lock lock(graph.mutex);
  std::map<const Node*, FeatureOrders> orders;
  if (channels_first.value_or(true)) orders = feature_orders(graph);
  std::vector<Weight> weights;
  for (Node* variable : lasting_variables(session)) {
    const auto& info = variable->get<VariableInfo>();
    if (info.owner != Owner::model) continue;
    const std::size_t leaf = info.name.rfind('/') + 1;
    Weight& weight = weights.emplace_back(
        Weight{variable, info.name.substr(0, leaf), info.name.substr(leaf), {}, orders[variable]});
    weight.orders.is_clear = weight.orders.is_clear || channels_first.has_value();
    std::ranges::replace(weight.module, '/', '.');
    weight.cell_keys = cell_keys(graph, info.name, weight);
  }
  return weights;
}

}  // namespace freshet::internal
