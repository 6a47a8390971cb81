// Runs tests with a GPU as the default device, or reports a skip if there is none.
#include <cstdio>

#include "tests/support.h"

int main(int argc, char** argv) {
  constexpr int kSkipped = 77;
  testing::InitGoogleTest(&argc, argv);
  try {
    const fr::Session session(fr::Graph(), {.device = "gpu:0"});
  } catch (const fr::Error& error) {
    std::printf("%s\n", error.what());
    return fr::gpu_count() == 0 ? kSkipped : 1;
  }
  // These are about the CPU, the source code, or other programs.
  std::string filter = GTEST_FLAG_GET(filter);
  filter += filter.find('-') == std::string::npos ? "-" : ":";
  GTEST_FLAG_SET(
      filter,
      filter + "Cpu*:*/Cpu*:*InstructionSets*:*EveryPrimitive*:LongChain.*:Processes.*:Ranks.*");
  return RUN_ALL_TESTS();
}
