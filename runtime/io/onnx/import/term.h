// A value of the model, whose axes may be stored in another order than ONNX's. A transpose only
// changes that order, and elements move when an op needs another. So images stay NHWC from one
// convolution to the next, and heads stay where their projection put them.
#pragma once

#include "ops/defs/internal.h"

namespace freshet::internal::onnx {

struct Call;
struct Sequence;

/// For each stored axis, which of ONNX's it is.
using Layout = std::vector<int>;
Layout plain_layout(int rank);
/// `layout` with that axis of ONNX's moved to the end.
Layout with_last(Layout layout, int axis);
inline Layout channels_last(int rank) { return with_last(plain_layout(rank), 1); }

/// An initializer. It enters the graph when it is first used, in the layout of that use.
struct Weight {
  std::string name;
  Tensor tensor;
  bool is_variable = false;
  bool trainable = true;
  Variable variable{};
  Value constant{};
  Layout layout{};
};

struct Term {
  Term() = default;
  Term(const Value& value) : Term(value, plain_layout(value.rank())) {}
  Term(Value value, Layout order) : stored(std::move(value)), layout(std::move(order)) {}
  explicit Term(const Sequence& items);

  DType dtype() const { return stored.dtype(); }
  int rank() const { return stored.rank(); }
  /// These two are in ONNX's order.
  Shape shape() const;
  Sizes dims() const;
  /// An axis of ONNX's, counted from the front; and where it is stored.
  int axis(std::int64_t given) const;
  int place(std::int64_t given) const;
  /// For a layout of more axes, it is aligned as for broadcasting.
  Value in(const Layout& wanted) const;
  Value plain() const { return in(plain_layout(rank())); }
  /// Another value in this layout; and one that lacks those stored axes.
  Term with(const Value& value) const { return {value, layout}; }
  Term without(const Value& value, const std::vector<int>& places) const;
  /// Axis i of the result is axis `order[i]` of this.
  Term transposed(const std::vector<int>& order) const;
  /// One size may be -1.
  Term reshaped(Sizes sizes) const;

  Value stored;
  Layout layout;
  /// In place of those: an initializer, or a sequence.
  Weight* weight = nullptr;
  std::shared_ptr<const Sequence> sequence;
  /// What computed it, and whether variables went into that.
  const Call* origin = nullptr;
  bool is_learned = false;
};

struct Sequence {
  /// Its first items, along one axis, if only a run knows how many they are.
  Value stacked{};
  std::vector<Term> items{};
  /// In a loop's body: which variable of the loop holds the items before those.
  const void* loop_variable = nullptr;

  bool is_listed() const { return !stacked.defined() && loop_variable == nullptr; }
  /// All the items, stacked.
  Value whole() const;
};

/// What a node gives.
struct Terms : std::vector<Term> {
  using std::vector<Term>::vector;
  Terms(const Term& only) : vector{only} {}
  Terms(const Value& only) : vector{only} {}
};

/// The layout in which to combine terms that broadcast.
Layout common_layout(const Terms& terms);

}  // namespace freshet::internal::onnx
