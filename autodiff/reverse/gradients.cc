// The public ways to ask for gradients, and to change them.
#include <freshet/gradients.h>

#include "autodiff/reverse/reverse.h"
#include "core/build/frames.h"
#include "core/tensor/elements.h"
#include "ops/defs/internal.h"

namespace freshet {

using namespace internal;

namespace {

struct CustomGradient {
  std::ptrdiff_t outputs;
  std::function<Values(const Backward&)> rule;
};

Kernel pass_on(const Signature& s) {
  return [count = s.outputs.size()](const KernelContext& c) {
    for (std::size_t i = 0; i < count; ++i) c.output_tensor(i) = c.input_tensor(i);
  };
}

}  // namespace

const Primitive& internal::custom_gradient_record() {
  static const Primitive record{
      .name = "custom_gradient",
      .infer =
          [](const Signature& s) {
            return Types(s.inputs.begin(), s.inputs.begin() + s.get<CustomGradient>().outputs);
          },
      .gradient =
          [](const Backward& b) {
            const auto& custom = b.get<CustomGradient>();
            Values gradients = custom.rule({b.attributes,
                                            {b.inputs.begin() + custom.outputs, b.inputs.end()},
                                            b.outputs,
                                            b.gradients});
            gradients.insert(gradients.begin(), custom.outputs, Value());
            return gradients;
          },
      .split = [](const Splits& s) -> MaybeSharding {
        return OpSharding{s.shardings,
                          {s.shardings.begin(), s.shardings.begin() + std::ssize(s.outputs)}};
      },
      .cpu = pass_on,
      .cuda = pass_on,
      .cost = [](const Signature&) { return 0; },
      .traits = {.makes_outputs = true, .mixes_dtypes = true}};
  return record;
}

Attributes internal::without_rule(std::ptrdiff_t outputs) {
  const auto refuse = [](const Backward&) -> Values {
    fail(
        "its rule is a function, which the graph's file could not hold; build the gradient or the "
        "optimizer's step before saving");
  };
  return CustomGradient{outputs, refuse};
}

Values gradients(const Arg& y, const Sources& sources) {
  return gradients({y}, sources, {Value()});
}

Values gradients(const Values& ys, const Sources& sources, const Values& seeds, Site /*site*/) {
  GraphState& graph = graph_of(first_graph(ys, "gradients"));
  const Check check(graph, "gradients");
  check(seeds.size() == ys.size(), "there are {} seeds for {} values", seeds.size(), ys.size());
  Values fitted = seeds;
  for (std::size_t i = 0; i < ys.size(); ++i) {
    const Type& type = port_in(graph, ys[i]).type();
    check(is_float(type.dtype), "only floats can be differentiated, not {}", type);
    if (!seeds[i].defined()) continue;
    const bool is_wide = seeds[i].dtype() == f32 && is_half(type.dtype);
    check((seeds[i].dtype() == type.dtype || is_wide) && compatible(seeds[i].shape(), type.shape),
          "a seed of {} does not fit a value of {}", port_of(seeds[i]).type(), type);
    fitted[i] = expect_shape(seeds[i], shape_of(ys[i]), "the seed of a gradient");
  }
  Ports xs;
  for (const auto& source : sources) {
    const Port x = std::visit([&](const auto& handle) { return port_in(graph, handle); }, source);
    check(is_float(x.type().dtype), "there is no gradient with respect to {}, which is {}",
          describe(*x.node), x.type());
    // In a backward frame a forward value is a saved item, whose gradient goes on to the value.
    const Port seen = capture(graph, x, "gradients");
    xs.push_back(restored_value(*seen.node).node != nullptr ? restored_value(*seen.node) : seen);
  }
  Values results = differentiate(graph, ys, fitted, xs, false);
  for (std::size_t i = 0; i < xs.size(); ++i) {
    if (!results[i].defined()) results[i] = zeros_like(value_of(graph, xs[i]));
    if (results[i].dtype() != xs[i].type().dtype) results[i] = cast(results[i], xs[i].type().dtype);
  }
  return results;
}

Values custom_gradient(const Values& outputs, const Values& inputs,
                       std::function<Values(const Backward&)> rule, Site site) {
  Check(graph_of(first_graph(outputs, "custom_gradient")), "custom_gradient")(rule != nullptr,
                                                                              "it needs a rule");
  Values operands = outputs;
  operands.insert(operands.end(), inputs.begin(), inputs.end());
  return freshet::apply(custom_gradient_record(), operands,
                        CustomGradient{std::ssize(outputs), std::move(rule)}, site);
}

}  // namespace freshet
