// Memory and threads over many steps and many sessions. FRESHET_STEPS sets how many steps.
#include <malloc.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <random>

#include "tests/reliability/model.h"

/// Null unless a sanitizer has taken the heap over.
// NOLINTNEXTLINE(bugprone-reserved-identifier)
extern "C" [[gnu::weak]] std::size_t __sanitizer_get_current_allocated_bytes();

namespace {

constexpr double kMiB = 1 << 20;

struct Usage {
  double heap;
  double resident;
  std::ptrdiff_t threads;
};

Usage usage(const char* when) {
  const bool sanitized = __sanitizer_get_current_allocated_bytes != nullptr;
  const struct mallinfo2 heap = mallinfo2();
  double pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  const Usage now{static_cast<double>(sanitized ? __sanitizer_get_current_allocated_bytes()
                                                : heap.uordblks + heap.hblkhd) /
                      kMiB,
                  // A sanitizer holds on to what is freed.
                  sanitized ? 0 : pages * static_cast<double>(sysconf(_SC_PAGESIZE)) / kMiB,
                  std::distance(std::filesystem::directory_iterator("/proc/self/task"), {})};
  std::printf("%s: %.2f MiB of heap, %.1f MiB resident, %td threads\n", when, now.heap,
              now.resident, now.threads);
  return now;
}

/// The usage after a quarter of the rounds, and after all.
std::pair<Usage, Usage> soak(std::uint64_t rounds, const std::function<void(unsigned)>& round) {
  unsigned done = 0;
  while (done < rounds / 4) round(done++);
  const Usage early = usage("after a quarter");
  while (done < rounds) round(done++);
  return {early, usage("at the end")};
}

TEST(CpuSoak, StepsOfChangingShapesKeepMemoryAndThreadsFlat) {
  const LoopyModel model;
  fr::Session session(model.g, {.strategy = replicas(3), .threads = 2, .task_grain = {}});
  const fr::Step step = model.prepare(session);
  std::mt19937 random(1);
  const auto [early, late] = soak(setting("FRESHET_STEPS", 2000), [&](unsigned i) {
    // Most shapes come again. The others, up to 12,000 of them, keep pushing plans and bindings
    // out.
    const bool is_rare = i < 200 || random() % 10 == 0;
    const auto rows = static_cast<std::int64_t>(1 + (random() % (is_rare ? 1000 : 8)));
    const auto steps = static_cast<std::int64_t>(1 + (random() % (is_rare ? 12 : 3)));
    ASSERT_TRUE(std::isfinite(step(LoopyModel::batch(i, rows, steps))[0].item<float>()));
  });
  std::printf("%zu plans\n", session.plans_made());
  EXPECT_GT(session.plans_made(), 64);  // more than are kept
  // Which plans are kept at the moment moves it a little.
  EXPECT_LT(late.heap, early.heap * 1.05);
  EXPECT_LE(late.resident, early.resident * 1.15);
  EXPECT_EQ(late.threads, early.threads);
}

TEST(CpuSoak, AThousandSessionsLeaveNothingBehind) {
  const auto [early, late] = soak(1000, [](unsigned i) {
    const LoopyModel model;
    fr::Session session(model.g, {.strategy = i % 4 == 0 ? replicas(3) : fr::Strategy(),
                                  .threads = 1 + static_cast<int>(i % 3),
                                  .task_grain = {}});
    std::vector<fr::Tensor> batch = LoopyModel::batch(i);
    const fr::Step step = model.prepare(session);
    step(batch);
    batch[1].mutable_data<int>()[0] = -1;
    ASSERT_TRUE(fails_with([&] { step(batch); }, {"-1"}));
  });
  EXPECT_LT(late.heap, early.heap + 0.25);
  EXPECT_LT(late.resident, early.resident + 2);
  EXPECT_EQ(late.threads, early.threads);
}

}  // namespace
