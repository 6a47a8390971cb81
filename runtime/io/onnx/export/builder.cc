// Operations, constants and sizes.
#include "runtime/io/onnx/export/builder.h"

#include <algorithm>

namespace freshet::internal::onnx::exporting {
namespace {

/// Equal constants of up to this many bytes are written once.
constexpr std::size_t kLargestShared = 256;

std::string key_of(const std::string& op, const Names& inputs, const AttributeMap& attributes) {
  std::string key = op;
  for (const Name& input : inputs) key += " " + input;
  const auto text = []<class T>(const T& value) -> std::string {
    if constexpr (kIsData<T>) return Attributes(value).text();
    fail("an operation with such an attribute cannot be shared");
  };
  for (const auto& [name, value] : attributes) key += " " + name + "=" + std::visit(text, value);
  return key;
}

}  // namespace

ScopeGuard Builder::enter(Block& block) {
  blocks_.push_back(&block);
  return ScopeGuard([this] { blocks_.pop_back(); });
}

Name Builder::fresh() { return std::to_string(names_++); }

Names Builder::emit(const std::string& op, Names inputs, std::size_t outputs,
                    AttributeMap attributes) {
  Names names(outputs);
  for (Name& name : names) name = fresh();
  blocks_.back()->body.operations.push_back(
      {op, std::move(inputs), names, std::move(attributes), scope.empty() ? op : scope + "/" + op});
  return names;
}

Name Builder::op(const std::string& op, Names inputs, AttributeMap attributes) {
  const std::string key = key_of(op, inputs, attributes);
  for (const Block* block : blocks_) {
    if (const auto known = block->results.find(key); known != block->results.end())
      return known->second;
  }
  return blocks_.back()->results[key] = emit(op, std::move(inputs), 1, std::move(attributes))[0];
}

Name Builder::refusal(const std::string& why) {
  Name name = emit(std::string(kRefusal), {}, 1)[0];
  blocks_.back()->body.operations.back().name = why;
  return name;
}

Name Builder::constant(const Tensor& tensor, const std::string& variable) {
  Name name = fresh();
  if (!variable.empty()) {
    weights[name] = variable;
  } else if (const auto bytes = tensor.bytes(); bytes.size() <= kLargestShared) {
    std::string key = to_string(Type{tensor.dtype(), tensor.shape()});
    for (const std::byte byte : bytes) key += static_cast<char>(byte);
    if (const auto [known, is_new] = constants_.emplace(key, name); !is_new) return known->second;
  }
  root.body.initializers.emplace_back(name, tensor);
  return name;
}

Name Builder::cast(const Name& x, DType from, DType to) {
  return from == to ? x : op("Cast", {x}, {{"to", std::int64_t{code_of(to)}}});
}

Term Builder::term(Name name, DType dtype, Ints sizes, Layout layout) {
  Term x{std::move(name), dtype, std::move(sizes), std::move(layout)};
  if (x.layout.empty()) x.layout = plain_layout(x.rank());
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (x.sizes[axis] != kUnknown) continue;
    const std::int64_t at = x.position(axis);
    x.sizes[axis] = symbol_for(op("Shape", {x.name}, {{"start", at}, {"end", at + 1}}));
  }
  return x;
}

Name Builder::reshape(const Name& x, const Ints& sizes) {
  Ints open = sizes;
  std::ranges::replace_if(open, is_symbol, kUnknown);
  const bool is_enough =
      std::ranges::count(open, kUnknown) <= 1 && std::ranges::count(open, 0) == 0;
  if (is_enough) return op("Reshape", {x, constant(open)});
  return op("Reshape", {x, vector(sizes)}, {{"allowzero", 1}});
}

Name Builder::full(const Ints& sizes, double value, DType dtype) {
  return op("Expand", {number(value, dtype), vector(sizes)});
}

std::int64_t Builder::symbol_for(const Name& vector) {
  const auto [known, is_new] = symbols_.emplace(vector, last_symbol() - 1);
  if (is_new) sources_.push_back(vector);
  return known->second;
}

Name Builder::vector(const Ints& sizes) {
  if (std::ranges::none_of(sizes, is_symbol)) return constant(sizes);
  Names parts;
  for (const std::int64_t size : sizes)
    parts.push_back(is_symbol(size) ? sources_[kUnknown - 1 - size] : constant(Ints{size}));
  return parts.size() == 1 ? parts[0] : op("Concat", parts, {{"axis", 0}});
}

Name Builder::scalar(std::int64_t size) {
  if (!is_symbol(size)) return constant(size);
  Name name = op("Squeeze", {vector({size}), vector({0})});
  symbols_[name] = size;
  return name;
}

std::int64_t Builder::size_from(const Term& scalar) {
  if (scalar.tensor && scalar.variable.empty() && scalar.tensor->item<std::int64_t>() >= 0)
    return scalar.tensor->item<std::int64_t>();
  if (const auto known = symbols_.find(scalar.name); known != symbols_.end()) return known->second;
  return symbol_for(op("Unsqueeze", {cast(plain(scalar), scalar.dtype, i64), vector({0})}));
}

std::int64_t Builder::size(const std::string& op, std::int64_t a, std::int64_t b) {
  if (b == (op == "Mul" || op == "Div" ? 1 : 0)) return a;
  if (is_symbol(a) || is_symbol(b)) {
    const Name result = this->op(op, {vector({a}), vector({b})});
    return symbol_for(op == "Sub" ? this->op("Max", {result, vector({0})}) : result);
  }
  if (op == "Add") return a + b;
  if (op == "Sub") return std::max<std::int64_t>(a - b, 0);
  return op == "Mul" ? a * b : a / b;
}

std::int64_t Builder::product(const Ints& sizes) {
  std::int64_t total = 1;
  for (const std::int64_t each : sizes) total = size("Mul", each, total);
  return total;
}

}  // namespace freshet::internal::onnx::exporting
