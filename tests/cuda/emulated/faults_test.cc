// Collectives and GPU allocations that fail, at every node of a training step.
#include "tests/reliability/faults.h"

#include "tests/cuda/emulator/emulator.h"

namespace {

TEST(EmulatedFaults, AGpuMayRunOutOfMemoryAtAnyNode) {
  std::optional<emulator::With> full;
  const Tally tally =
      strike_everywhere({.strike =
                             [&](const fr::Cancellation&) {
                               full.emplace(emulator::Settings{.memory_per_device = 0});
                             },
                         .mend = [&] { full.reset(); },
                         .text = "out of memory on gpu",
                         .is_immediate = false},
                        {.threads = 1}, false);
  EXPECT_GT(tally.errors, 300);
}

#ifdef FRESHET_WITH_NCCL
TEST(EmulatedFaults, ACollectiveMayBeRefusedAfterAnyNode) {
  const Tally tally = strike_everywhere(
      {.strike = [](const fr::Cancellation&) { emulator::fail_call(2, "ncclAllReduce"); },
       .mend = [] { emulator::fail_call(0); },
       .text = "all_reduce",
       .is_immediate = false},
      {.threads = 1}, false);
  EXPECT_GT(tally.errors, 200);
}

TEST(EmulatedFaults, CollectivesMayFailOnTheirStreamsAfterAnyNode) {
  std::optional<emulator::With> broken;
  const emulator::Settings fails{.nccl = emulator::Settings::Nccl::fails};
  const Tally tally =
      strike_everywhere({.strike = [&](const fr::Cancellation&) { broken.emplace(fails); },
                         .mend = [&] { broken.reset(); },
                         .text = "unhandled system error",
                         .is_immediate = false},
                        {.threads = 4, .task_grain = {}}, false);
  EXPECT_GT(tally.errors, 200);
}
#endif

}  // namespace
