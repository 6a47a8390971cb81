// Calling a user's function with a value. Writes to one counter put the calls in order.
#include <freshet/observe.h>
#include <freshet/random.h>

#include <cstdio>

#include "core/tensor/storage.h"
#include "ops/defs/internal.h"

namespace freshet {

using namespace internal;

namespace {

using Observer = std::function<void(const Tensor&)>;

/// From a value and the number of calls so far to the next number.
const Primitive& observe_record() {
  static const Primitive record{
      .name = "observe",
      .infer = [](const Signature& s) { return Types{s.inputs[1]}; },
      .cpu = [](const Signature& s) -> Kernel {
        return [observer = s.get<Observer>()](const KernelContext& c) {
          // A copy, since the observer may keep it when the run's memory is used again.
          const Tensor own = uninitialized(c.input_tensor(0).dtype(), c.input_tensor(0).shape());
          std::ranges::copy(c.input_tensor(0).bytes(), raw<std::byte>(own));
          observer(own);
          *c.output<std::int64_t>(0) = *c.input<std::int64_t>(1) + 1;
        };
      },
      .traits = {.no_gradient = true, .stateful = true, .mixes_dtypes = true}};
  return record;
}

Variable call_counter(Graph& graph) {
  const auto at_top = graph.scope("/", Reuse::automatic);
  const auto anywhere = graph.device("");
  return graph.variable("observations", {}, init::zeros(), {.dtype = i64, .transient = true});
}

}  // namespace

Value observe(const Arg& x, std::function<void(const Tensor&)> observer) {
  Check(x, "observe")(observer != nullptr, "it needs a function");
  const Variable calls = call_counter(x.graph());
  return with_dependencies(
      {calls.assign(apply_one(observe_record(), {x, calls.read()}, std::move(observer)))}, x);
}

Value print(const Arg& x, std::string_view label) {
  return observe(x, [label = escaped(label)](const Tensor& tensor) {
    std::fputs(message("{}{}{}\n", label, label.empty() ? "" : ": ", tensor).c_str(), stderr);
  });
}

}  // namespace freshet
