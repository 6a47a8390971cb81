// Reverse-mode differentiation.
#pragma once

#include <freshet/primitive.h>

#include <initializer_list>
#include <variant>
#include <vector>

namespace freshet {

/// What to differentiate with respect to: Values, Variables, or both.
struct Sources : std::vector<std::variant<Value, Variable>> {
  Sources(std::initializer_list<value_type> sources) : vector(sources) {}
  Sources(const Values& values) : vector(values.begin(), values.end()) {}
  Sources(const Variables& variables) : vector(variables.begin(), variables.end()) {}
};

/// The gradient of `sum(y)` with respect to each source; zeros for one that `y` does not depend on.
///
/// A variable's gradient is the sum over its reads; none passes from a write to a later read.
/// Inside a loop's body, the loop's variables and rows count as independent of earlier values.
Values gradients(const Arg& y, const Sources& sources);
/// The gradients of the sum of `sum(ys[i] * seeds[i])`, with the seeds held constant.
Values gradients(const Values& ys, const Sources& sources, const Values& seeds, Site site = {});

/// `outputs`, whose gradients go to `inputs` by `rule` instead of through how they were computed.
Values custom_gradient(const Values& outputs, const Values& inputs,
                       std::function<Values(const Backward&)> rule, Site site = {});

}  // namespace freshet
