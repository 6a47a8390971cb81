// Fails each allocation that a step makes from the C++ heap. This program replaces operator new.
#include <atomic>
#include <cstdlib>

#include "tests/reliability/model.h"

namespace {

/// The allocation that takes this to 0 fails.
std::atomic<std::int64_t> countdown = 0;

}  // namespace

// Out of line, or the compiler objects to freeing what came from new.
[[gnu::noinline]] void* operator new(std::size_t bytes) {
  const bool fails = countdown.load(std::memory_order_relaxed) > 0 &&
                     countdown.fetch_sub(1, std::memory_order_relaxed) == 1;
  void* memory = fails ? nullptr : std::malloc(bytes + (bytes == 0 ? 1 : 0));
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}
[[gnu::noinline]] void* operator new(std::size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  return std::malloc(bytes + (bytes == 0 ? 1 : 0));
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, std::size_t /*bytes*/) noexcept {
  std::free(memory);
}

namespace {

class Heap : public testing::TestWithParam<fr::SessionOptions> {
 protected:
  static fr::Session start(const fr::Graph& graph) {
    fr::SessionOptions options = GetParam();
    options.strategy = replicas(3);
    return fr::Session(graph, options);
  }

  /// Takes one step, at the second try if need be, and gives whether it came to that allocation.
  bool step(fr::Session& session, std::int64_t failing, const std::string& before) {
    const std::vector<fr::Tensor> batch = LoopyModel::batch(1);
    fr::Feeds feeds;
    for (std::size_t i = 0; i < batch.size(); ++i) feeds.push_back({model.inputs[i], batch[i]});
    const fr::Values fetches{model.loss};
    const fr::Ops targets{model.train};
    try {
      countdown = failing;
      session.run(fetches, feeds, targets);
      return countdown.exchange(0) <= 0;
    } catch (const fr::Error& error) {
      ++errors;
      EXPECT_TRUE(fails_with([&] { throw error; }, {"out of memory"}));
      EXPECT_TRUE(model.state(session) == before) << error.what();
    }
    session.run(fetches, feeds, targets);
    return true;
  }

  LoopyModel model;
  int errors = 0;
};
INSTANTIATE_TEST_SUITE_P(With, Heap,
                         testing::Values(fr::SessionOptions{.threads = 1},
                                         fr::SessionOptions{.threads = 4, .task_grain = {}},
                                         fr::SessionOptions{.threads = 1, .trace = fr::Trace(0)}),
                         [](const auto& info) {
                           return (std::array{"OneThread", "Tasks", "Traced"}[info.index]);
                         });

TEST_P(Heap, AStepSucceedsOrFailsWholeWhicheverAllocationFails) {
  fr::Session session = start(model.g);
  fr::Session twin = start(model.g);
  for (fr::Session* each : {&session, &twin}) step(*each, 0, {});
  testing::internal::CaptureStderr();  // a trace warns of what it lost
  std::int64_t failing = 1;
  for (; !HasFailure() && step(session, failing, model.state(twin)); ++failing) {
    step(twin, 0, {});
    EXPECT_TRUE(model.state(session) == model.state(twin)) << "allocation " << failing;
  }
  testing::internal::GetCapturedStderr();
  std::printf("%d allocations, %d errors\n", static_cast<int>(failing), errors);
  EXPECT_GT(errors, 100);
}

TEST_P(Heap, SoDoesAFirstStepWhichPlansAndInitializes) {
  fr::Session twin = start(model.g);
  const std::string before = model.state(twin);
  step(twin, 0, {});
  const std::string after = model.state(twin);
  // Each try plans anew, so by default only a sample is made.
  const auto stride = static_cast<std::int64_t>(setting("FRESHET_HEAP_STRIDE", 1499));
  testing::internal::CaptureStderr();
  bool reached = true;
  for (std::int64_t failing = 1 + GetParam().threads; reached && !HasFailure(); failing += stride) {
    fr::Session session = start(model.g);
    reached = step(session, failing, before);
    EXPECT_TRUE(model.state(session) == after) << "allocation " << failing;
  }
  testing::internal::GetCapturedStderr();
  std::printf("%d errors\n", errors);
  EXPECT_GT(errors, 20);
}

}  // namespace
