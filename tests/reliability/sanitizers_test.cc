// The sanitizers must see a kernel's mistakes through the thread pool and the memory pool.
#include <atomic>
#include <cstdlib>
#include <thread>

#include "tests/support.h"

namespace {

/// Runs `kernel`, whose output is 1,000 floats, and exits.
[[maybe_unused]] void run_kernel(const fr::Kernel& kernel) {
  const fr::Primitive faulty{.name = "faulty",
                             .infer = [](const fr::Signature& s) { return s.inputs; },
                             .cpu = [&](const fr::Signature&) { return kernel; }};
  fr::Graph g;
  fr::Session(g, {.threads = 2}).run(fr::apply(faulty, {fr::zeros(g, {1000})}));
  std::_Exit(0);
}

#ifdef __SANITIZE_ADDRESS__
TEST(CpuSanitizer, ReportsAWritePastATensor) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_DEATH(run_kernel([](const fr::KernelContext& c) { c.output<float>(0)[1000] = 1; }),
               "use-after-poison");
}
#endif

#ifdef __SANITIZE_THREAD__
TEST(CpuSanitizer, ReportsARaceBetweenAKernelsPieces) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto races = [](const fr::KernelContext& c) {
    std::atomic<int> begun = 0;
    c.parallel_for(2, 1, [&](std::int64_t, std::int64_t) {
      begun.fetch_add(1, std::memory_order_relaxed);
      while (begun.load(std::memory_order_relaxed) < 2) std::this_thread::yield();
      c.output<float>(0)[0] = 1;
    });
  };
  EXPECT_DEATH(run_kernel(races), "data race");
}
#endif

}  // namespace
