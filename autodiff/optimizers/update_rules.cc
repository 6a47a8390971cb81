// The update rule of each optimizer. Fusion makes each write one pass over memory, in place.
#include <freshet/math.h>
#include <freshet/optimizers.h>

#include "autodiff/optimizers/update.h"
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
  return u.write(squares, (squares * decay) + (gradient * gradient * (1 - decay)));
}

void sgd(Update& u, const SgdOptions& options) {
  const Value gradient = u.gradient(options.weight_decay);
  if (options.momentum == 0) return descend(u, gradient);
  const Variable slot = u.slot("momentum");
  const Value momentum = u.write(slot, (slot * options.momentum) + gradient);
  descend(u, options.nesterov ? gradient + (momentum * options.momentum) : momentum);
}

template <class Options>
auto adam_rule(const Options& options, bool decoupled) {
  check_options(decoupled ? "AdamW" : "Adam", {{"beta1", options.beta1}, {"beta2", options.beta2}},
                {{"epsilon", options.epsilon},
                 {"weight_decay", options.weight_decay},
                 {"clip_norm", options.clip_norm}});
  return [options, decoupled](Update& u) {
    const Value gradient = u.gradient(decoupled ? 0 : options.weight_decay);
    const Variable count = u.counter("step");
    const Value step = cast(u.write(count, count + 1), f64);
    const Variable slot = u.slot("momentum");
    const Value momentum = u.write(slot, (slot * options.beta1) + (gradient * (1 - options.beta1)));
    const Value squares = average_square(u, gradient, options.beta2);
    // Both averages start at zero; these factors take that bias out.
    const Value root = sqrt(1 - pow(options.beta2, step));
    const Value rate = u.rate() * root / (1 - pow(options.beta1, step));
    const Value keep = 1 - (u.rate() * (decoupled ? options.weight_decay : 0));
    u.set_weights((u.weights() * u.narrow(keep)) -
                  (u.narrow(rate) * momentum / (sqrt(squares) + u.narrow(root * options.epsilon))));
  };
}

void rms_prop(Update& u, const RmsPropOptions& options) {
  const Value gradient = u.gradient(options.weight_decay);
  const Value squares = average_square(u, gradient, options.decay);
  const Value scaled = gradient / (sqrt(squares) + options.epsilon);
  if (options.momentum == 0) return descend(u, scaled);
  const Variable slot = u.slot("momentum");
  descend(u, u.write(slot, (slot * options.momentum) + scaled));
}

}  // namespace

Sgd::Sgd(const SgdOptions& options, Site /*site*/)
    : Optimizer({"sgd", options.name, options.learning_rate, options.clip_norm,
                 [options](Update& u) { sgd(u, options); }}) {
  check_options("Sgd", {{"momentum", options.momentum}},
                {{"weight_decay", options.weight_decay}, {"clip_norm", options.clip_norm}});
}

Adam::Adam(const AdamOptions& options, Site /*site*/)
    : Optimizer({"adam", options.name, options.learning_rate, options.clip_norm,
                 adam_rule(options, false)}) {}

AdamW::AdamW(const AdamWOptions& options, Site /*site*/)
    : Optimizer({"adamw", options.name, options.learning_rate, options.clip_norm,
                 adam_rule(options, true)}) {}

RmsProp::RmsProp(const RmsPropOptions& options, Site /*site*/)
    : Optimizer({"rms_prop", options.name, options.learning_rate, options.clip_norm,
                 [options](Update& u) { rms_prop(u, options); }}) {
  check_options("RmsProp", {{"decay", options.decay}, {"momentum", options.momentum}},
                {{"epsilon", options.epsilon},
                 {"weight_decay", options.weight_decay},
                 {"clip_norm", options.clip_norm}});
}

}  // namespace freshet
