// Looking at values while a run is under way.
#pragma once

#include <freshet/tensor.h>
#include <freshet/value.h>

#include <functional>
#include <string_view>

namespace freshet {

/// `x`, once `observer` has been called with it. That happens whenever the result is computed; in
/// a loop or branch, whenever that runs. A run makes its calls one at a time, in program order,
/// with the whole batch. If the observer throws, the run fails.
Value observe(const Arg& x, std::function<void(const Tensor&)> observer);
/// Observes `x` by writing a line to standard error.
Value print(const Arg& x, std::string_view label = {});

}  // namespace freshet
