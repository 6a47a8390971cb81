// One variable's part of a training step, as an optimizer's rule sees it.
#pragma once

#include <freshet/optimizers.h>

#include <optional>

namespace freshet::internal {

class Update {
 public:
  /// `rate` is an f64. The current scope is the one for the variable's slots.
  Update(Variable variable, Value gradient, Value rate, Ops& writes);

  /// The variable's value. A 16-bit one has an f32 copy, which keeps steps too small for it.
  const Value& weights() const { return weights_; }
  void set_weights(const Value& value);
  const Value& rate() const { return rate_; }
  /// The gradient plus `weight_decay` times the weights.
  Value gradient(double weight_decay) const;
  /// An f64 scalar in the weights' dtype.
  Value narrow(const Value& scalar) const;
  /// State that starts at zero: of the weights' type, or an i64.
  Variable slot(std::string_view name) const;
  Variable counter(std::string_view name) const;
  /// Assigns as part of the step, and gives the new value.
  Value write(const Variable& target, const Value& value);

 private:
  Variable declare(std::string_view name, const Shape& shape, DType dtype) const;

  Variable variable_;
  std::optional<Variable> master_;
  Value weights_;
  Value gradient_;
  Value rate_;
  Ops& writes_;
};

/// What tells one optimizer from another.
struct Recipe {
  std::string kind;
  std::string name;
  LearningRate learning_rate;
  double clip_norm;
  std::function<void(Update&)> update;
};

}  // namespace freshet::internal
