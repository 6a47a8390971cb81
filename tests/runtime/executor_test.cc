// The executor: what runs side by side, on which threads, and in how much memory.
#include <atomic>
#include <filesystem>
#include <thread>

#include "tests/support.h"

namespace {

using namespace std::chrono_literals;

constexpr std::size_t kMiB = 1 << 20;

/// Holds each caller until `wanted` are inside at once, or a time-out shows that they cannot be.
class Meeting {
 public:
  Meeting(int wanted, std::chrono::milliseconds patience) : wanted_(wanted), patience_(patience) {}

  void attend() {
    const int inside = ++inside_;
    int most = most_;
    while (inside > most && !most_.compare_exchange_weak(most, inside)) {
    }
    const auto deadline = std::chrono::steady_clock::now() + patience_;
    while (most_ < wanted_ && std::chrono::steady_clock::now() < deadline)
      std::this_thread::sleep_for(1ms);
    --inside_;
  }
  int most() const { return most_; }

 private:
  int wanted_;
  std::chrono::milliseconds patience_;
  std::atomic<int> inside_ = 0;
  std::atomic<int> most_ = 0;
};

TEST(Executor, IndependentBranchesRunSideBySide) {
  fr::Graph g;
  Meeting meeting(3, 20s);
  const fr::Value x = g.constant(1.0F) + 1;
  const auto slow = [&](const fr::Value& value) {
    return calling(value, [&] { meeting.attend(); });
  };
  const fr::Value total =
      slow(x) +
      fr::cond(x > 0, [&] { return slow(x) + slow(x * 2); }, [&] { return fr::identity(x); });
  EXPECT_TRUE(near(fr::Session(g, {.threads = 4}).run({total})[0], {8}));
  EXPECT_EQ(meeting.most(), 3);
}

TEST(Executor, IterationsOverlapUpToTheirLimit) {
  for (const auto& [limit, wanted, patience] :
       {std::tuple{1, 2, 30ms}, {2, 3, 30ms}, {2, 2, 20'000ms}, {8, 4, 20'000ms}}) {
    fr::Graph g;
    Meeting meeting(wanted, patience);
    const auto add_row = [&](const fr::Value& total, const fr::Value& row) {
      return total + calling(row, [&] { meeting.attend(); });
    };
    const fr::Value sums = fr::scan(add_row, fr::range(g, 6, fr::f32), g.constant(0.0F),
                                    {.parallel_iterations = limit});
    EXPECT_TRUE(near(fr::Session(g, {.threads = 4}).run({sums})[0], {0, 1, 3, 6, 10, 15}));
    EXPECT_EQ(meeting.most() >= wanted, limit >= wanted)
        << limit << " let " << meeting.most() << " in";
  }
}

TEST(Executor, ControlEdgesOrderEffectsIntoAndOutOfFrames) {
  fr::Graph g;
  std::string log;
  const auto note = [&](char letter, std::chrono::milliseconds delay) {
    return calling(g.constant(0.0F), [&log, letter, delay] {
      std::this_thread::sleep_for(delay);
      log += letter;
    });
  };
  const fr::Value first = note('a', 30ms);
  fr::Value inner;
  repeat(2, g.constant(0.0F),
         [&](const fr::Value& x) {
           const auto after = g.control_dependencies({first});
           inner = note('b', 10ms);
           return x;
         },
         {.parallel_iterations = 1});
  const auto after = g.control_dependencies({inner});
  fr::Session(g, {.threads = 4}).run({note('c', 0ms)});
  EXPECT_EQ(log, "abbc");
}

TEST(Executor, OnePlanServesEveryTripCount) {
  fr::Graph g;
  const fr::Value count = g.input("count", fr::i32, {});
  const fr::Value total = repeat(count, g.constant(0.0), [](const fr::Value& x) { return x + 2; });
  fr::Session session(g);
  for (const int n : {0, 1, 200'000})
    EXPECT_TRUE(near(session.run({total}, {{count, n}})[0], {2.0 * n}));
  EXPECT_EQ(session.plans_made(), 1);
}

TEST(Executor, ABadShapeInAnUntakenBranchIsNoError) {
  fr::Graph g;
  const fr::Value x = g.input("x", fr::f32, {-1});
  const fr::Value pairs = g.input("pairs", fr::boolean, {});
  const fr::Value y =
      fr::cond(pairs, [&] { return fr::sum(fr::reshape(x, {-1, 2})); }, [&] { return fr::max(x); });
  EXPECT_TRUE(near(evaluate(y, {{x, floats({1, 2, 3})}, {pairs, false}}), {3}));
  EXPECT_TRUE(fails_with([&] { evaluate(y, {{x, floats({1, 2, 3})}, {pairs, true}}); },
                         {"cannot reshape [3]"}));
}

TEST(Executor, StartsNoThreadsBeyondItsOwn) {
  const auto count_threads = [] {
    return std::distance(std::filesystem::directory_iterator("/proc/self/task"), {});
  };
  if (!std::filesystem::exists("/proc/self/task")) GTEST_SKIP() << "there is no /proc";
  const auto before = count_threads();
  fr::Graph g;
  const fr::Value y = fr::nn::dense(fr::nn::conv2d(g.constant(noise({8, 32, 32, 16})), 64, 3), 256);
  fr::Session(g, {.threads = 1}).run({}, {}, {fr::Sgd().minimize(fr::mean(y))});
  EXPECT_LE(count_threads(), before);
}

TEST(Memory, AChainReusesOneBuffer) {
  fr::Graph g;
  fr::Value x = fr::zeros(g, {kMiB / 4});
  for (int i = 0; i < 20; ++i) x = fr::relu(x + 1);
  const fr::Value top = fr::max(repeat(20, x, [](const fr::Value& y) { return y + 1; }));
  for (const int threads : {1, 4}) {
    fr::Session session(g, {.threads = threads});
    EXPECT_TRUE(near(session.run({top})[0], {40}));
    EXPECT_LT(session.memory().peak, kMiB * 11 / 10);
  }
}

TEST(CpuMemory, VariablesAreUpdatedInPlace) {
  fr::Graph g;
  const fr::Variable w = g.variable("w", {kMiB / 4}, fr::init::ones());
  const fr::Value gradient = g.input("gradient", fr::f32, w.shape());
  const fr::Op train = fr::Adam().apply_gradients({{gradient, w}});
  fr::Session session(g);
  const void* before = session.get(w).bytes().data();
  for (int i = 0; i < 3; ++i) session.run({}, {{gradient, noise(w.shape())}}, {train});
  EXPECT_EQ(session.get(w).bytes().data(), before);
  EXPECT_LT(session.memory().peak, 3 * kMiB + (kMiB / 10));  // w and two slots
}

TEST(CpuMemory, ASteadyStepTakesNothingFromTheSystem) {
  fr::Graph g;
  const fr::Value h = repeat(3, g.constant(noise({4, 8, 8, 8})), [](const fr::Value& x) {
    return fr::relu(fr::nn::batch_norm(fr::nn::conv2d(x, 8, 3), true));
  });
  const fr::Value loss = fr::mean(h);
  const fr::Op train = fr::Sgd({.momentum = 0.9}).minimize(loss);
  fr::Session session(g, {.threads = 1});
  const fr::Step step = session.prepare({loss}, {}, {train});
  for (int i = 0; i < 5; ++i) step();
  const fr::MemoryStats warm = session.memory();
  for (int i = 0; i < 200; ++i) step();
  EXPECT_EQ(session.memory().system_allocations, warm.system_allocations);
  EXPECT_EQ(session.memory().in_use, warm.in_use);
}

TEST(Memory, NoRowKeepsItsArrayPastTheRunAndTheReserveStaysBounded) {
  fr::Graph g;
  const fr::Value x = g.input("x", fr::f32, {-1, 256});
  const auto last_row = [](const fr::Value&, const fr::Value& row) { return row; };
  const auto highest = [](const fr::Value& top, const fr::Value& row) {
    return fr::maximum(top, row);
  };
  const fr::Value zeros = fr::zeros(g, {256});
  const fr::Value total =
      fr::sum(fr::scan(last_row, x * 2, zeros)) + fr::sum(fr::scan(highest, x * 3, zeros));
  fr::Session session(g, {.threads = 1});
  for (std::int64_t rows = 500; rows < 20'000; rows += rows / 8)
    session.run({total}, {{x, fr::Tensor(fr::f32, {rows, 256})}});
  EXPECT_LT(session.memory().in_use, kMiB);
  EXPECT_LT(session.memory().reserved, (5 * session.memory().peak) + (32 * kMiB));
}

TEST(Executor, AnotherSessionDoesNotLimitItsThreads) {
  const int cores = static_cast<int>(std::thread::hardware_concurrency());
  fr::Graph g;
  fr::Session modest(g, {.threads = cores + 1});
  modest.run({g.constant(1)});
  Meeting meeting(cores + 3, 20s);
  const auto attend = [&](const fr::Value& x) { return calling(x, [&] { meeting.attend(); }); };
  fr::Session(g, {.threads = cores + 3})
      .run({fr::map_fn(attend, fr::ones(g, {cores + 3}), {.parallel_iterations = cores + 3})});
  EXPECT_EQ(meeting.most(), cores + 3);
}

TEST(CpuMemory, BuffersThatNoRunWantsAreGivenBack) {
  fr::Graph g;
  const fr::Value size = g.input("size", fr::i64, {});
  const fr::Value total = fr::sum(fr::ones(g, {size}));
  fr::Session session(g);
  session.run({total}, {{size, 1 << 22}});
  EXPECT_GE(session.memory().reserved, 16 * kMiB);
  for (int i = 0; i < 130; ++i) session.run({total}, {{size, 10}});
  EXPECT_LT(session.memory().reserved, kMiB);
  EXPECT_TRUE(fails_with([&] { session.run({total}, {{size, 1LL << 50}}); },
                         {"broadcast", "out of memory"}));
  EXPECT_TRUE(near(session.run({total}, {{size, 3}})[0], {3}));
}

}  // namespace
