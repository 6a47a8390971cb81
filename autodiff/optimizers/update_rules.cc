// The update rule of each optimizer. Fusion makes each write at most one pass over memory, in
// place.
#include <freshet/math.h>
#include <freshet/optimizers.h>

#include "autodiff/optimizers/update.h"
#include "core/build/scopes.h"
#include "ops/defs/internal.h"

namespace freshet {

using namespace internal;

namespace {

void check_options(std::string_view kind,
                   std::initializer_list<std::pair<const char*, double>> fractions,
                   std::initializer_list<std::pair<const char*, double>> amounts) {
  for (const auto& [name, value] : fractions) {
    require(value >= 0 && value < 1, "{}: {} must be at least 0 and below 1, not {}",
            describe_here(nullptr, kind), name, value);
  }
  for (const auto& [name, value] : amounts) {
    require(value >= 0, "{}: {} must be at least 0, not {}", describe_here(nullptr, kind), name,
            value);
  }
}

void descend(Update& u, const Value& direction) {
  u.set_weights(u.weights() + (direction * u.narrow(-u.rate())));
}

Value average_square(Update& u, const Value& gradient, double decay) {
  const Variable squares = u.slot("squares");
  return u.write(squares, (u.read(squares) * decay) + (gradient * gradient * (1 - decay)));
}

void sgd(Update& u, const SgdOptions& options) {
  const Value gradient = u.gradient();
  if (options.momentum == 0) return descend(u, gradient);
  const Variable slot = u.slot("momentum");
  const Value momentum = u.write(slot, (u.read(slot) * options.momentum) + gradient);
  descend(u, options.nesterov ? gradient + (momentum * options.momentum) : momentum);
}

template <class Options>
Recipe adam(const Options& options, bool decoupled) {
  const std::string_view title = decoupled ? "AdamW" : "Adam";
  check_options(title, {{"beta1", options.beta1}, {"beta2", options.beta2}},
                {{"epsilon", options.epsilon}});
  const auto rule = [options, decoupled](Update& u) {
    const Value gradient = u.gradient(decoupled);
    const Variable count = u.counter("step");
    const Value step = cast(u.write(count, count + 1), f64);
    const Variable slot = u.slot("momentum");
    const Value momentum =
        u.write(slot, (u.read(slot) * options.beta1) + (gradient * (1 - options.beta1)));
    const Value squares = average_square(u, gradient, options.beta2);
    // Both averages start at zero; these factors take that bias out.
    const Value root = sqrt(1 - pow(options.beta2, step));
    const Value rate = u.rate() * root / (1 - pow(options.beta1, step));
    const Value keep = 1 - (u.rate() * (decoupled ? u.weight_decay() : 0));
    u.set_weights((u.weights() * u.narrow(keep)) -
                  (u.narrow(rate) * momentum / (sqrt(squares) + u.narrow(root * options.epsilon))));
  };
  return {title, decoupled ? "adamw" : "adam", options,
          options.lazy ? Skipping::always : Skipping::never, rule};
}

void rms_prop(Update& u, const RmsPropOptions& options) {
  const Value gradient = u.gradient();
  const Value squares = average_square(u, gradient, options.decay);
  const Value scaled = gradient / (sqrt(squares) + options.epsilon);
  if (options.momentum == 0) return descend(u, scaled);
  const Variable slot = u.slot("momentum");
  descend(u, u.write(slot, (u.read(slot) * options.momentum) + scaled));
}

}  // namespace

void Recipe::check(std::string_view title) const {
  check_options(title, {{"average_decay", average_decay}},
                {{"weight_decay", weight_decay}, {"clip_norm", clip_norm}});
  const std::string here = describe_here(nullptr, title);
  require(accumulate > 0, "{}: accumulate must be at least 1, not {}", here, accumulate);
  require(accumulate == 1 || skipping != Skipping::always, "{}: lazy does not go with accumulate",
          here);
  for (const ParameterGroup& group : groups) {
    require(group.selects != nullptr, "{}: a group needs a function that selects its variables",
            here);
    check_options(
        title, {},
        {{"rate_factor", group.rate_factor}, {"weight_decay", group.weight_decay.value_or(0)}});
  }
}

ParameterGroup Recipe::treatment_of(const Variable& variable) const {
  ParameterGroup all{nullptr, 1, weight_decay};
  for (const ParameterGroup& group : groups) {
    if (!group.selects(variable)) continue;
    all.rate_factor *= group.rate_factor;
    if (group.weight_decay) all.weight_decay = group.weight_decay;
  }
  return all;
}

bool is_bias_or_norm(const Variable& variable) { return variable.shape().rank() < 2; }

std::function<bool(const Variable&)> in_scope(std::string pattern) {
  return [pattern = std::move(pattern)](const Variable& variable) {
    return matches_scope(variable.name(), pattern);
  };
}

Sgd::Sgd(const SgdOptions& options, Site /*site*/)
    : Optimizer({"Sgd", "sgd", options,
                 options.momentum == 0 ? Skipping::without_decay : Skipping::never,
                 [options](Update& u) { sgd(u, options); }}) {
  check_options("Sgd", {{"momentum", options.momentum}}, {});
}

Adam::Adam(const AdamOptions& options, Site /*site*/) : Optimizer(adam(options, false)) {}

AdamW::AdamW(const AdamWOptions& options, Site /*site*/) : Optimizer(adam(options, true)) {}

RmsProp::RmsProp(const RmsPropOptions& options, Site /*site*/)
    : Optimizer({"RmsProp", "rms_prop", options, Skipping::never,
                 [options](Update& u) { rms_prop(u, options); }}) {
  check_options("RmsProp", {{"decay", options.decay}, {"momentum", options.momentum}},
                {{"epsilon", options.epsilon}});
}

}  // namespace freshet
