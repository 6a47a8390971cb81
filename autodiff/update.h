// One variable's part of a training step, as an optimizer's rule sees it.
#pragma once

#include <freshet/optimizers.h>

namespace freshet::internal {

class Update {
 public:
  /// `rate` is an f64. The current scope is the one for the variable's slots.
  Update(Variable variable, Value gradient, Value rate, Ops& writes)
      : variable_(std::move(variable)),
        gradient_(std::move(gradient)),
        rate_(std::move(rate)),
        writes_(writes) {}

  const Variable& variable() const { return variable_; }
  const Value& rate() const { return rate_; }
  /// The gradient plus `weight_decay` times the variable.
  Value gradient(double weight_decay) const;
  /// An f64 scalar in the variable's dtype.
  Value narrow(const Value& scalar) const;
  /// State of the variable's type that starts at zero.
  Variable slot(std::string_view name) const;
  /// Assigns as part of the step, and gives the new value.
  Value write(const Variable& target, const Value& value);

 private:
  Variable variable_;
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
