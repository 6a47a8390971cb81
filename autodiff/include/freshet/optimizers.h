// Optimizers, gradient clipping and learning-rate schedules.
#pragma once

#include <freshet/graph.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace freshet {

/// The i64 variable "global_step", which every step of every optimizer adds 1 to.
Variable global_step(Graph& graph);

/// A number, a scalar Value or Variable, or a schedule: a function of the steps that its
/// optimizer has taken, which it gets as an f64.
class LearningRate {
 public:
  LearningRate(double rate);
  LearningRate(const Value& rate);
  LearningRate(const Variable& rate);
  template <class F>
    requires std::is_invocable_r_v<Value, F, const Value&>
  LearningRate(F schedule) : schedule_(std::move(schedule)), reads_step_(true) {}

  /// The rate, as an f64.
  Value at(const Value& step) const;

 private:
  friend class Optimizer;
  std::function<Value(const Value&)> schedule_;
  bool reads_step_ = false;
};

namespace schedule {

/// Half a cosine from `first` to `last` over `steps`, and then `last`.
LearningRate cosine(double first, std::int64_t steps, double last = 0);
/// `first` times `factor` for every `steps`, smoothly or, as a staircase, at once.
LearningRate exponential(double first, double factor, std::int64_t steps, bool staircase = false);
/// `rates[i]` from step `boundaries[i - 1]` on; there is one more rate than boundaries.
LearningRate piecewise(const std::vector<std::int64_t>& boundaries,
                       const std::vector<double>& rates);
/// Rises in a line over `steps` to where `then` begins, and follows that from there.
LearningRate warmup(std::int64_t steps, const LearningRate& then);

}  // namespace schedule

/// The Euclidean norm of all the elements together.
Value global_norm(const Values& values, Site site = {});
/// `values`, all scaled down alike if their global norm exceeds `limit`.
Values clip_by_global_norm(const Values& values, const Operand& limit);

struct Gradient {
  Value value;
  Variable variable;
};
using Gradients = std::vector<Gradient>;

/// Some variables that an optimizer treats differently. Where groups overlap, their factors
/// multiply and the last weight decay holds.
struct ParameterGroup {
  /// It is an error if it selects none of a step's variables.
  std::function<bool(const Variable&)> selects;
  double rate_factor = 1;
  std::optional<double> weight_decay{};
};
/// Selects those with fewer than two axes.
bool is_bias_or_norm(const Variable& variable);
/// Selects those in a scope, which matches as in `Graph::freeze`.
std::function<bool(const Variable&)> in_scope(std::string pattern);

namespace internal {
struct Recipe;
struct Share;
}  // namespace internal

/// An optimizer keeps its state in variables named "<its name>/<variable>/<slot>", and a schedule's
/// count in "<its name>/step". Unnamed ones get names of their own, and all the steps built with
/// one optimizer share its state.
class Optimizer {
 public:
  /// A training step: `apply_gradients(compute_gradients(loss))`.
  Op minimize(const Arg& loss);
  Op minimize(const Arg& loss, const Variables& variables);

  /// For those of the variables, by default the trainable ones, that the scalar `loss` depends on.
  /// The gradient of a 16-bit variable is f32.
  static Gradients compute_gradients(const Arg& loss);
  static Gradients compute_gradients(const Arg& loss, const Variables& variables);
  /// Clips, updates the variables, counts the global step, and runs the registered updates of the
  /// layers that the gradients come from.
  Op apply_gradients(const Gradients& gradients, Site site = {});

  /// With `average_decay`: exchanges the variables of the steps built so far with their averages.
  /// Run it before evaluating or exporting, and again before training goes on.
  Op swap_averages(Site site = {});

 protected:
  explicit Optimizer(internal::Recipe recipe);

 private:
  Op step(std::vector<internal::Share> shares);

  std::shared_ptr<const internal::Recipe> recipe_;
  std::weak_ptr<internal::GraphState> graph_;
  std::string scope_;
  Variables averaged_;
};

// In all the options, `clip_norm` is a limit on the gradients' global norm, or 0 for none, and
// `weight_decay` adds that multiple of each variable to its gradient, except in AdamW.
//
// With `accumulate` above 1, only the last of that many steps changes the variables and counts.
// The loss must be a mean. Each step weighs as much as what that is over, such as its unmasked
// tokens, so the result is that of one large batch.
//
// With `average_decay` above 0, average ← decay · average + (1 − decay) · variable after each
// update, starting from the first.

struct SgdOptions {
  LearningRate learning_rate = 0.01;
  double momentum = 0;
  bool nesterov = false;
  double weight_decay = 0;
  double clip_norm = 0;
  std::string name{};
  std::vector<ParameterGroup> groups{};
  std::int64_t accumulate = 1;
  double average_decay = 0;
};
/// m ← momentum · m + g; w ← w − rate · m.
struct Sgd : Optimizer {
  explicit Sgd(const SgdOptions& options = {}, Site site = {});
};

struct AdamOptions {
  LearningRate learning_rate = 0.001;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  double weight_decay = 0;
  double clip_norm = 0;
  std::string name{};
  std::vector<ParameterGroup> groups{};
  std::int64_t accumulate = 1;
  double average_decay = 0;
  /// Leaves the rows of a table that a step does not look up, and their slots, as they are.
  bool lazy = false;
};
struct Adam : Optimizer {
  explicit Adam(const AdamOptions& options = {}, Site site = {});
};

struct AdamWOptions {
  LearningRate learning_rate = 0.001;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  /// Each step first multiplies the variables by 1 − rate · weight_decay.
  double weight_decay = 0.01;
  double clip_norm = 0;
  std::string name{};
  std::vector<ParameterGroup> groups{};
  std::int64_t accumulate = 1;
  double average_decay = 0;
  bool lazy = false;
};
struct AdamW : Optimizer {
  explicit AdamW(const AdamWOptions& options = {}, Site site = {});
};

struct RmsPropOptions {
  LearningRate learning_rate = 0.001;
  double decay = 0.9;
  double momentum = 0;
  double epsilon = 1e-8;
  double weight_decay = 0;
  double clip_norm = 0;
  std::string name{};
  std::vector<ParameterGroup> groups{};
  std::int64_t accumulate = 1;
  double average_decay = 0;
};
/// v ← decay · v + (1 − decay) · g²; m ← momentum · m + g / (√v + epsilon); w ← w − rate · m.
struct RmsProp : Optimizer {
  explicit RmsProp(const RmsPropOptions& options = {}, Site site = {});
};

}  // namespace freshet
