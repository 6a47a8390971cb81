// Ops that make, reshape, cut and index arrays.
#pragma once

#include <freshet/graph.h>

#include <concepts>
#include <initializer_list>
#include <optional>
#include <utility>
#include <vector>

namespace freshet {

/// A size: a number, or an integer scalar such as `dim(x, 0)`.
struct Size {
  template <class T>
    requires(std::integral<T> || (std::is_enum_v<T> && std::is_convertible_v<T, std::int64_t>))
  Size(T size) : number(static_cast<std::int64_t>(size)) {}
  Size(const Value& size);

  std::int64_t number = 0;
  Value value;
};

/// A shape whose sizes may be computed.
struct Sizes : std::vector<Size> {
  using std::vector<Size>::vector;
  Sizes(const std::vector<std::int64_t>& sizes) : std::vector<Size>(sizes.begin(), sizes.end()) {}
  Sizes(const Shape& shape) : std::vector<Size>(shape.begin(), shape.end()) {}
};

/// The size of `x` along an axis, as a scalar.
Value dim(const Arg& x, int axis, DType dtype = i32);
/// All the sizes of `x`.
Sizes dims(const Arg& x);

Value full(Graph& graph, const Sizes& sizes, const Operand& value, DType dtype = f32);
Value zeros(Graph& graph, const Sizes& sizes, DType dtype = f32, Site site = {});
Value ones(Graph& graph, const Sizes& sizes, DType dtype = f32, Site site = {});
Value zeros_like(const Arg& x);
Value ones_like(const Arg& x);
/// 0, 1, ..., count - 1.
Value range(Graph& graph, const Size& count, DType dtype = i32, Site site = {});
/// Adds a last axis of `depth` that is 1 at each index; all 0 for an index outside it.
Value one_hot(const Arg& indices, const Size& depth, DType dtype = f32);

/// One size may be -1, for whatever is left.
Value reshape(const Arg& x, const Sizes& sizes);
Value expand_dims(const Arg& x, int axis);
Value squeeze(const Arg& x, int axis);
/// Joins the axes from `first` on into one.
Value flatten(const Arg& x, int first = 1);
Value broadcast_to(const Arg& x, const Sizes& sizes);
/// `x` repeated along each axis, that many times.
Value tile(const Arg& x, const Sizes& repeats);
/// Zeros above, or below, a diagonal of the last two axes: 0 is the main one, and 1 the next up.
Value tril(const Arg& x, const Size& diagonal = 0);
Value triu(const Arg& x, const Size& diagonal = 0);
/// Axis i of the result is axis `order[i]` of `x`; by default they are reversed.
Value transpose(const Arg& x, const std::vector<int>& order = {});

Value concat(const Values& parts, int axis, Site site = {});
/// Joins values of one shape along a new axis.
Value stack(const Values& parts, int axis = 0, Site site = {});
/// Equal parts.
Values split(const Arg& x, int count, int axis);
Values split(const Arg& x, const std::vector<std::int64_t>& sizes, int axis);
Values split(const Arg& x, std::initializer_list<std::int64_t> sizes, int axis);

/// A Size, or none. A fraction is rounded toward zero.
struct RangeBound : std::optional<Size> {
  using std::optional<Size>::optional;
  template <std::floating_point T>
  RangeBound(T number) : std::optional<Size>(static_cast<std::int64_t>(number)) {}
};

/// Python's `begin:end:step`: negative positions count from the end, and all are clamped.
/// They may be computed.
struct Range {
  RangeBound begin{};
  RangeBound end{};
  std::int64_t step = 1;
};
/// One range for each leading axis.
Value slice(const Arg& x, const std::vector<Range>& ranges);
Value slice(const Arg& x, int axis, const Range& range);
Value reverse(const Arg& x, int axis);
/// One (before, after) for each axis. They may be computed.
struct Widths : std::vector<std::pair<Size, Size>> {
  using Base = std::vector<std::pair<Size, Size>>;
  using Base::Base;
  template <class T>
  Widths(const std::vector<std::pair<T, T>>& widths) : Base(widths.begin(), widths.end()) {}
};
Value pad(const Arg& x, const Widths& widths, double value = 0);
/// What goes on past the ends of 1 2 3: 2 1 2 and so on; 3 3 3; or 1 2 3.
enum class Border : std::uint8_t { reflect, edge, wrap };
Value pad(const Arg& x, const Widths& widths, Border border);

/// The entries of `x` at `indices` along an axis, which `indices`' shape replaces.
/// Here and below, an index outside [0, size) is an error.
Value gather(const Arg& x, const Operand& indices, int axis = 0);
/// `x` with those entries replaced by `updates`; the last of equal indices wins.
Value scatter(const Arg& x, const Operand& indices, const Operand& updates, int axis = 0);
/// `x` with `updates` added to those entries.
Value scatter_add(const Arg& x, const Operand& indices, const Operand& updates, int axis = 0);
/// For each line along the axis, the elements at that line's own indices. Other sizes must match.
Value take_along_axis(const Arg& x, const Arg& indices, int axis = -1);
/// `indices` as i64, with negative ones counted from the end of an axis of that size.
Value from_end(const Arg& indices, const Size& size);
/// `count` entries from `start` on. Unlike a Range's, their number is known if `count` is.
Value slice_at(const Arg& x, int axis, const Size& start, const Size& count);
/// `x` with `updates` written from `start` on; in place, if nothing else needs `x`.
Value update_at(const Arg& x, int axis, const Size& start, const Arg& updates);

}  // namespace freshet
