// How each of the library's ops is written in ONNX.
#pragma once

#include "core/ir/ir.h"
#include "runtime/io/onnx/export/builder.h"

namespace freshet::internal::onnx::exporting {

constexpr std::int64_t kOpset = 20;

/// One use of an op.
struct Use {
  Builder& b;
  const Node& node;
  Terms inputs;

  const Term& operator[](std::size_t i) const { return inputs.at(i); }
  template <class T>
  const T& get() const {
    return node.get<T>();
  }
  /// The op's only output.
  Terms result(Name name, Ints sizes, Layout layout = {}) const {
    return {b.term(std::move(name), node.types[0].dtype, std::move(sizes), std::move(layout))};
  }
  Terms result(Name name, const Term& like) const {
    return result(std::move(name), like.sizes, like.layout);
  }
};

/// A rule that gives nothing leaves that use to the op's definition, or else its decomposition.
using Rules = std::map<std::string, Terms (*)(const Use&)>;
Rules array_rules();
Rules elementwise_rules();
Rules reduction_rules();
Rules window_rules();

/// A composite that says what the op of that name does in terms of others; or null.
const Primitive* definition_of(const std::string& op);

/// The dtype that runtimes have arithmetic for, and that holds `dtype`.
constexpr DType computable(DType dtype) { return dtype == u8 || dtype == i8 ? i32 : stored(dtype); }

/// The rule of a convolution; a third input is a bias.
Terms convolution(const Use& use);
/// A sum that ends what ONNX has one operation for, as that; or nothing.
Terms recognized(Builder& b, const Node& sum, const std::map<Port, Term>& values);

}  // namespace freshet::internal::onnx::exporting
