// Handles to the parts of a graph. They are cheap to copy and do not keep the graph alive.
#pragma once

#include <freshet/dtype.h>
#include <freshet/error.h>
#include <freshet/shape.h>

#include <memory>
#include <string>
#include <utility>
#include <vector>

namespace freshet {

class Graph;

namespace internal {
struct Node;
struct GraphState;
struct HandleAccess;

struct Handle {
  std::weak_ptr<GraphState> graph;
  Node* node = nullptr;
  int index = 0;
};
}  // namespace internal

/// A tensor that a run can compute.
class Value {
 public:
  Value() = default;

  DType dtype() const;
  const Shape& shape() const;
  int rank() const { return shape().rank(); }
  Graph& graph() const;
  /// The device that it was built under, or "" for the session's default.
  const std::string& device() const;
  /// False for a default-constructed Value.
  bool defined() const { return handle_.node != nullptr; }

 private:
  friend struct internal::HandleAccess;
  internal::Handle handle_;
};
using Values = std::vector<Value>;

/// Something to run or to wait for. A default-constructed Op stands for nothing.
class Op {
 public:
  Op() = default;
  /// The op that computes `value`.
  Op(const Value& value);

 private:
  friend struct internal::HandleAccess;
  internal::Handle handle_;
};
using Ops = std::vector<Op>;

class Operand;

/// State that a session keeps between runs. Accesses take effect in the order they were built.
class Variable {
 public:
  Variable() = default;

  /// Its full name, scopes included.
  const std::string& name() const;
  DType dtype() const;
  const Shape& shape() const;
  bool trainable() const;
  Graph& graph() const;
  const std::string& device() const;

  /// A snapshot, which later writes do not change.
  Value read(Site site = {}) const;
  /// Using a variable as a Value reads it.
  operator Value() const;
  /// Writes the variable and gives the new value.
  Value assign(const Operand& value) const;
  Value assign_add(const Operand& amount) const;
  Value assign_sub(const Operand& amount) const;

  friend bool operator==(const Variable& a, const Variable& b) {
    return a.handle_.node == b.handle_.node;
  }

 private:
  friend struct internal::HandleAccess;
  internal::Handle handle_;
};
using Variables = std::vector<Variable>;

/// A parameter that takes a Value or a Variable, and notes the caller's position.
class Arg : public Value {
 public:
  Arg(const Value& value, Site /*site*/ = {}) : Value(value) {}
  Arg(const Variable& variable, Site site = {}) : Value(variable.read(site)) {}
};

/// A parameter that also takes a number, which adopts the dtype of the other operands.
class Operand {
 public:
  Operand(Value value, Site /*site*/ = {}) : value_(std::move(value)) {}
  Operand(const Variable& variable, Site site = {}) : value_(variable.read(site)) {}
  template <class T>
    requires std::is_arithmetic_v<T>
  Operand(T number, Site /*site*/ = {})
      : real_(static_cast<double>(number)),
        integer_(std::is_integral_v<T> ? static_cast<std::int64_t>(number) : 0),
        kind_(std::is_integral_v<T> ? Kind::integer : Kind::real) {}

  bool is_number() const { return kind_ != Kind::value; }
  /// Whether it is a number that was written as a floating-point one.
  bool is_real_number() const { return kind_ == Kind::real; }
  /// The Value; empty if this is a number.
  const Value& value() const { return value_; }
  /// The Value, or the number as a constant of `dtype`; an error if the number does not fit.
  Value to_value(Graph& graph, DType dtype) const;

 private:
  enum class Kind : std::uint8_t { value, integer, real };

  Value value_;
  double real_ = 0;
  std::int64_t integer_ = 0;
  Kind kind_ = Kind::value;
};

}  // namespace freshet
