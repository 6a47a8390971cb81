// Exceptions, lack of memory and cancellations, at every node of a training step.
#include "tests/reliability/faults.h"

namespace {

class Faults : public testing::TestWithParam<fr::SessionOptions> {
 protected:
  /// A step takes an emulated GPU a hundred times as long.
  static Tally strike(const Mishap& fault) {
    return strike_everywhere(fault, GetParam(), fr::gpu_count() == 0);
  }
};
INSTANTIATE_TEST_SUITE_P(With, Faults,
                         testing::Values(fr::SessionOptions{.threads = 1},
                                         fr::SessionOptions{.threads = 4, .task_grain = {}}),
                         [](const auto& info) { return info.index == 0 ? "OneThread" : "Tasks"; });

TEST_P(Faults, AnExceptionFromAnyKernelNamesItAndChangesNothing) {
  const auto throws = [](const fr::Cancellation&) { throw std::runtime_error("it broke"); };
  EXPECT_GT(strike({.strike = throws, .text = "it broke"}).errors, 300);
}

TEST_P(Faults, LackOfMemoryAtAnyNodeNamesItAndChangesNothing) {
  const auto throws = [](const fr::Cancellation&) { throw std::bad_alloc(); };
  // A GPU's own allocations fail in the emulator's tests.
  EXPECT_GT(strike({.at_allocations = true, .strike = throws, .text = "out of memory"}).errors,
            fr::gpu_count() == 0 ? 300 : 10);
}

TEST_P(Faults, ACancellationAtAnyNodeChangesNothingOrComesTooLate) {
  const Tally tally = strike({.strike = [](const fr::Cancellation& run) { run.cancel(); },
                              .text = "the run was cancelled",
                              .is_immediate = false});
  EXPECT_GT(tally.errors, 300);
  EXPECT_GT(tally.errors, tally.strikes * 3 / 4);
}

TEST(CpuPlanning, LackOfMemoryInAnyRuleIsAnErrorAndLeavesNoWorsePlanBehind) {
  static int calls_left = 0;
  static constexpr auto trip = [] {
    if (--calls_left == 0) throw std::bad_alloc();
  };
  static const fr::Primitive copy{
      .name = "copy",
      .infer =
          [](const fr::Signature& s) {
            trip();
            return s.inputs;
          },
      .split =
          [](const fr::Splits& s) {
            trip();
            return s.along({0}, {0});
          },
      .cpu = [](const fr::Signature& s) -> fr::Kernel {
        trip();
        return [count = s.shape(0).elements()](const fr::KernelContext& c) {
          std::copy_n(c.input<float>(0), count, c.output<float>(0));
        };
      },
      .traits = {.pure = true}};
  fr::Graph g;
  const fr::Value x = g.input("x", fr::f32, {-1});
  const fr::Value y = fr::sum(fr::apply(copy, {x})[0]) + fr::apply(copy, {g.constant(1.0F)})[0];
  const fr::Tensor batch = std::vector{1.0F, 2.0F, 3.0F};

  calls_left = 0;
  fr::Session(g, {.strategy = replicas(2)}).run({y}, {{x, batch}});
  const int calls = -calls_left;
  EXPECT_GT(calls, 6);
  for (int failing = 1; failing <= calls; ++failing) {
    fr::Session session(g, {.strategy = replicas(2)});
    const fr::Step step = session.prepare({y}, {x});
    calls_left = failing;
    EXPECT_TRUE(fails_with([&] { step({batch}); }, {"out of memory"})) << "call " << failing;
    EXPECT_TRUE(near(step({batch})[0], {7}));
    EXPECT_TRUE(step.traffic({batch}).gathers.empty());
  }
}

}  // namespace
