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

}  // namespace
