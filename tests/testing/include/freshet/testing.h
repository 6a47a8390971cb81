// Checks for models and ops, for use with any test framework. Link freshet::testing.
#pragma once

#include <freshet/freshet.h>

#include <iosfwd>

namespace freshet::testing {

/// True if the check passed. If not, it says what differs, and the first node at which that shows.
struct [[nodiscard]] Result {
  explicit operator bool() const { return failure.empty(); }

  std::string failure{};
};
std::ostream& operator<<(std::ostream& stream, const Result& result);

/// One run. Every check starts from the variables' initial values and the same random bits.
struct Case {
  Values fetches;
  Feeds feeds{};
  /// If there are any, the variables are compared afterwards too; for those that an optimizer
  /// trains, their gradients are.
  Ops targets{};
};

/// Floats may differ by `tolerance` times the largest expected magnitude, or times `scale` if that
/// is more. NaN matches NaN, and other dtypes must be equal.
Result check_close(const Tensor& actual, const Tensor& expected, double tolerance,
                   double scale = 0);

struct GradientOptions {
  /// What to differentiate by. If both are empty: the fed floats and the trainable variables.
  Values inputs{};
  Variables variables{};
  /// Relative to the largest derivative. By default 1e-6 if all is f64, and else 2e-2.
  std::optional<double> tolerance{};
  /// A larger source is checked at this many of its elements, and along all of them at once.
  std::int64_t most_elements = 64;
  SessionOptions session{};
};

/// Compares the gradients of the fetches, under random weights, with finite differences. It adds
/// nodes to their graph. Sources must be f32 or f64.
Result check_gradients(const Case& run, const GradientOptions& options = {});

/// By default the tolerance follows each value's dtype: 1e-10 for f64, 1e-4 for f32, 1e-2 for f16
/// and 5e-2 for bf16. A gradient is then also allowed that share of a tenth of the largest one.
using Tolerance = std::optional<double>;

/// Whether a session with the options `actual` gives what one with `expected` does.
Result check_same(const Case& run, const SessionOptions& actual, const SessionOptions& expected,
                  Tolerance tolerance = {});

/// Compares one CPU thread with no passes against: the passes; composites' decompositions; four
/// threads; two and three replicas; and a GPU and all GPUs, if there are any.
Result check_everywhere(const Case& run, Tolerance tolerance = {});

/// Calls `build` on a graph in f32 and on one under `mixed_precision`, and compares their
/// root-mean-square errors. By default, gradients are allowed four times the tolerance.
Result check_precision(const std::function<Case(Graph&)>& build, DType dtype,
                       Tolerance tolerance = {}, const SessionOptions& options = {});

}  // namespace freshet::testing
