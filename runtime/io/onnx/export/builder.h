// Adding operations to an ONNX graph, whose values keep their axes in whatever order they came in.
#pragma once

#include <freshet/graph.h>
#include <freshet/primitive.h>

#include "core/tensor/elements.h"
#include "core/tensor/shapes.h"
#include "runtime/io/onnx/model.h"

namespace freshet::internal::onnx::exporting {

/// Until `finish`, a name is only a number.
using Name = std::string;
using Names = std::vector<Name>;
/// For each axis of an array in the file, the axis of Freshet's value that it is.
using Layout = std::vector<int>;

/// A size is a number, `kUnknown`, or a symbol. Equal symbols are equal in every run.
constexpr bool is_symbol(std::int64_t size) { return size < kUnknown; }
/// What the file computes a dtype in. CPUs' runtimes have few kernels for 16 bits.
constexpr DType stored(DType dtype) { return is_half(dtype) ? f32 : dtype; }
Layout plain_layout(int rank);
Ints permuted(const Ints& sizes, const Layout& layout);
Ints without_ones(Ints sizes);
Ints broadcast_sizes(Ints a, Ints b);

/// A Freshet value. A shape has only its sizes, and a list is its items stacked.
struct Term {
  /// Empty for a constant, which is written once its layout is chosen.
  Name name{};
  DType dtype = DType::none;
  /// In Freshet's order.
  Ints sizes{};
  Layout layout{};
  std::optional<Tensor> tensor{};
  /// The variable whose value the tensor is, if any.
  std::string variable{};

  int rank() const { return static_cast<int>(sizes.size()); }
  /// Where an axis lies in the file's array.
  std::int64_t position(int axis) const;
  Type type() const;
  /// Axis i becomes what `order[i]` was. It moves nothing.
  Term transposed(const std::vector<int>& order) const;
  /// The sizes and the layout that are left without an axis.
  Term without(int axis) const;
};
using Terms = std::vector<Term>;

Term constant_term(const Tensor& tensor, std::string variable = {});

/// Values that are ready to be broadcast together, and what that gives.
struct Aligned {
  Names names;
  Ints sizes;
  Layout layout;
};

/// A graph or a subgraph under construction.
struct Block {
  Body body{};
  /// The operations that it has already, by their text.
  std::map<std::string, Name> results{};
};

class Builder {
 public:
  Builder() : blocks_{&root} {}
  Builder(const Builder&) = delete;
  Builder& operator=(const Builder&) = delete;
  Builder(Builder&&) = delete;
  Builder& operator=(Builder&&) = delete;
  ~Builder() = default;

  /// Builds in `block` meanwhile.
  ScopeGuard enter(Block& block);
  Name fresh();
  Names emit(const std::string& op, Names inputs, std::size_t outputs,
             AttributeMap attributes = {});
  /// The same for a pure operation with one output, which is added only once.
  Name op(const std::string& op, Names inputs, AttributeMap attributes = {});
  /// Stands for what cannot be exported. That is an error only if an output needs it.
  Name refusal(const std::string& why);

  Name constant(const Tensor& tensor, const std::string& variable = {});
  Name number(double value, DType dtype) { return constant(Tensor(value).to(stored(dtype))); }
  Name cast(const Name& x, DType from, DType to);

  /// Each `kUnknown` becomes a new symbol. By default the layout is plain.
  Term term(Name name, DType dtype, Ints sizes, Layout layout = {});
  /// `x` in that layout, with as many axes of size 1 before its own as that takes.
  Name in(Term x, const Layout& layout);
  Name plain(const Term& x) { return in(x, plain_layout(x.rank())); }
  Name as_is(const Term& x) { return in(x, x.layout); }
  /// In the layout of the first of the largest rank that is neither plain nor a constant.
  Aligned align(const Terms& terms);
  Name reshape(const Name& x, const Ints& sizes);
  Name full(const Ints& sizes, double value, DType dtype);

  /// Sizes as a vector of i64, one as a scalar, and back.
  Name vector(const Ints& sizes);
  Name scalar(std::int64_t size);
  std::int64_t size_from(const Term& scalar);
  /// "Add", "Sub", "Mul" or "Div" of two sizes. A negative number would be taken for a
  /// symbol, so the difference of two stops at 0.
  std::int64_t size(const std::string& op, std::int64_t a, std::int64_t b);
  std::int64_t product(const Ints& sizes);
  /// Those made from now on are below this.
  std::int64_t last_symbol() const { return kUnknown - std::ssize(sources_); }

  Block root;
  /// What the next operations are named after.
  std::string scope;
  /// The variable that each initializer holds, if any.
  std::map<Name, std::string> weights;

 private:
  std::int64_t symbol_for(const Name& vector);

  std::vector<Block*> blocks_;
  std::int64_t names_ = 0;
  std::map<std::string, Name> constants_;
  /// The constants that have been written, each as it was given, by its address and its layout.
  std::map<std::tuple<const void*, std::string, Ints, Layout>, std::pair<Tensor, Name>> arranged_;
  /// By symbol: a vector with its value. And the symbols of such vectors, and of scalars.
  Names sources_;
  std::map<Name, std::int64_t> symbols_;
};

/// The `op` of a refusal, whose `name` says why.
constexpr std::string_view kRefusal = "?";

}  // namespace freshet::internal::onnx::exporting
