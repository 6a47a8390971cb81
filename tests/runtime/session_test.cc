// Sessions: feeds, plans, variables, failures and use from several threads.
#include <thread>

#include "tests/support.h"

namespace {

using namespace std::chrono_literals;

fr::Value endless(fr::Graph& g) {
  return fr::while_loop([](const fr::Value& x) { return x > 0; },
                        [](const fr::Value& x) { return x * 1; }, g.constant(1.0F));
}

TEST(Session, ChecksItsFeeds) {
  fr::Graph g;
  const fr::Value x = g.input("x", fr::f32, {-1, 2});
  const fr::Value n = g.input("n", fr::i32, {});
  const fr::Value y = x * 2;
  fr::Session session(g);
  EXPECT_TRUE(fails_with([&] { session.run({y}); }, {"input \"x\"", "not fed", "f32[?, 2]"}));
  EXPECT_TRUE(fails_with([&] { session.run({y}, {{x, noise({2, 3})}}); },
                         {"takes f32[?, 2], but was fed f32[2, 3]"}));
  EXPECT_TRUE(
      fails_with([&] { session.run({y}, {{x, noise({1, 2}, fr::f64)}}); }, {"was fed f64[1, 2]"}));
  EXPECT_TRUE(fails_with([&] { session.run({y}, {{y, noise({1, 2})}}); }, {"cannot be fed"}));
  EXPECT_TRUE(fails_with([&] { session.run({n}, {{n, 1}, {n, 2}}); }, {"fed twice"}));
  EXPECT_TRUE(fails_with([&] { session.run({n}, {{n, 2.5}}); }, {"takes i32[]"}));
  EXPECT_TRUE(
      fails_with([&] { session.prepare({n}, {n})(); }, {"takes 1 inputs, but was given 0"}));
  EXPECT_TRUE(near(session.run({n}, {{n, 2.0}})[0], {2}));
  EXPECT_TRUE(fails_with([&] { return fr::Session(g, {.threads = -1}); }, {"-1 threads"}));
}

TEST(Session, PlansOnceForEachRequestAndKeepsABoundedNumber) {
  fr::Graph g;
  const fr::Value x = g.input("x", fr::f32, {-1});
  const fr::Value total = fr::sum(x);
  fr::Session session(g);
  const auto run = [&](std::int64_t size) { session.run({total}, {{x, noise({size})}}); };
  for (const int size : {1, 2, 1, 2}) run(size);
  EXPECT_EQ(session.plans_made(), 2);
  for (int size = 3; size <= 3000; ++size) run(size);
  EXPECT_EQ(session.plans_made(), 2);

  fr::Values others;
  for (int i = 0; i < 3000; ++i) {
    session.run({others.emplace_back(g.constant(i))});
    run(1);
  }
  session.run({others[2700]});
  EXPECT_EQ(session.plans_made(), 3002);
  run(2);
  EXPECT_EQ(session.plans_made(), 3003);
}

TEST(Session, FollowsAGraphThatGrows) {
  fr::Graph g;
  const fr::Variable a = g.variable("a", {}, fr::init::constant(1));
  const fr::Variable copy = g.variable("copy", {}, a.read() * 2);
  fr::Session session(g);
  const fr::Step step = session.prepare({a.assign_add(1)});
  EXPECT_TRUE(near(step()[0], {2}));
  const fr::Variable b = g.variable("b", {}, a.read() * 10);
  EXPECT_TRUE(near(session.run({a + b})[0], {22}));
  EXPECT_TRUE(near(step()[0], {3}));
  EXPECT_TRUE(near(session.get(copy), {2}));
}

TEST(Session, AnInitializerThatFailsOrNeverEndsBreaksNothingElse) {
  fr::Graph g;
  const fr::Variable bad = g.variable("bad", {}, fr::gather(fr::ones(g, {2}), 5));
  const fr::Variable good = g.variable("good", {}, fr::init::ones());
  fr::Session session(g);
  const fr::Step step = session.prepare({good + 1});
  EXPECT_TRUE(near(step()[0], {2}));
  EXPECT_TRUE(fails_with([&] { session.run({bad}); }, {"could not be initialized", "index 5"}));
  session.set(bad, 3);
  EXPECT_TRUE(near(session.run({bad})[0], {3}));
  const fr::Variable late = g.variable("late", {}, endless(g));
  EXPECT_TRUE(fails_with([&] { session.run({late}, {}, {}, {.timeout = 50ms}); }, {"deadline"}));
  EXPECT_TRUE(near(step()[0], {2}));
}

TEST(Session, NeverChangesATensorThatItsCallerHolds) {
  fr::Graph g;
  const fr::Variable v = g.variable("v", {2}, floats({1, 2}));
  const fr::Value x = g.input("x", fr::f32, {2});
  const fr::Value bump = v.assign_add(1);
  fr::Session session(g);
  const fr::Tensor fed = floats({5, 6});
  session.run({}, {{x, fed}}, {v.assign(x)});
  const fr::Tensor first = session.run({bump})[0];
  fr::Tensor second = session.run({bump})[0];
  second.mutable_data<float>()[0] = 0;
  EXPECT_TRUE(near(session.run({bump})[0], {8, 9}));
  EXPECT_TRUE(near(first, {6, 7}));
  EXPECT_TRUE(near(fed, {5, 6}));
  EXPECT_TRUE(fails_with([&] { session.set(v, floats({1})); }, {"cannot set", "f32[2]"}));
}

TEST(Session, ResultsAndStepsOutliveTheSessionAndGraph) {
  fr::Step step;
  fr::Tensor result;
  {
    fr::Graph g;
    fr::Session session(g);
    step = session.prepare({fr::ones(g, {2}) + 1});
    result = step()[0];
  }
  EXPECT_TRUE(near(step()[0], {2, 2}));
  step = {};
  EXPECT_TRUE(near(result, {2, 2}));
}

TEST(Session, UpdatesThatReadEachOtherSeeTheOldValues) {
  fr::Graph g;
  const fr::Variable a = g.variable("a", {2}, floats({1, 2}));
  const fr::Variable b = g.variable("b", {2}, floats({10, 20}));
  const fr::Value old_a = a.read();
  const fr::Op both = fr::group({a.assign(old_a + b), b.assign(b - old_a)});
  fr::Session session(g);
  for (int i = 0; i < 3; ++i) session.run({}, {}, {both});
  EXPECT_TRUE(near(session.get(a), {18, 36}));
  EXPECT_TRUE(near(session.get(b), {-22, -44}));
}

class SessionThreads : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(With, SessionThreads, testing::Values(1, 4));

TEST_P(SessionThreads, AFailedStepChangesNothingAndTheNextIsAsIfItNeverWas) {
  fr::Graph g;
  bool broken = false;
  const fr::Value h = repeat(3, g.constant(noise({8, 4})), [](const fr::Value& x) {
    return fr::nn::dropout(fr::nn::batch_norm(fr::nn::dense(x, 4), true), 0.5);
  });
  const fr::Value loss = fr::mean(fr::square(h));
  const fr::Op train = fr::Adam().minimize(loss);
  const fr::Value last = calling(fr::with_dependencies({train}, loss), [&] {
    if (broken) throw std::runtime_error("it broke");
  });
  fr::Session session(g, {.threads = GetParam()});
  fr::Session undisturbed(g, {.threads = GetParam()});
  for (int i = 0; i < 3; ++i) {
    broken = true;
    EXPECT_TRUE(fails_with([&] { session.run({last}); }, {"calling", "it broke"}));
    broken = false;
    EXPECT_EQ(numbers(session.run({last})[0]), numbers(undisturbed.run({last})[0]));
  }
  for (const fr::Variable& v : g.variables())
    EXPECT_EQ(numbers(session.get(v)), numbers(undisturbed.get(v))) << v.name();
}

TEST_P(SessionThreads, AnErrorEndsAnEndlessLoopBesideIt) {
  fr::Graph g;
  const fr::Value failing = calling(g.constant(1.0F), [] {
    std::this_thread::sleep_for(20ms);
    throw std::runtime_error("it broke");
  });
  const fr::Value forever = endless(g);
  EXPECT_TRUE(fails_with([&] { fr::Session(g, {.threads = GetParam()}).run({failing, forever}); },
                         {"it broke"}));
}

TEST_P(SessionThreads, ADeadlineOrCancellationEndsARun) {
  fr::Graph g;
  const fr::Variable v = g.variable("v", {}, fr::init::zeros());
  const fr::Value bump = v.assign_add(1);
  const fr::Value forever = endless(g);
  fr::Session session(g, {.threads = GetParam()});
  session.get(v);  // starting a GPU takes longer than the deadline
  EXPECT_TRUE(fails_with([&] { session.run({bump, forever}, {}, {}, {.timeout = 200ms}); },
                         {"passed its deadline", "session_test.cc"}));
  const fr::Cancellation cancellation;
  const std::jthread canceller([&] {
    std::this_thread::sleep_for(50ms);
    cancellation.cancel();
  });
  EXPECT_TRUE(
      fails_with([&] { session.run({bump, forever}, {}, {}, {.cancellation = cancellation}); },
                 {"was cancelled"}));
  EXPECT_TRUE(near(session.run({bump}, {}, {}, {.timeout = 1h})[0], {1}));
}

TEST_P(SessionThreads, ARunningWriterHoldsUpNeitherReadersNorDeadlines) {
  fr::Graph g;
  const fr::Variable v = g.variable("v", {}, fr::init::zeros());
  const fr::Value read = v.read();
  const fr::Value bump = v.assign_add(1);
  std::atomic<bool> started = false;
  const fr::Value signal = calling(bump, [&] { started = true; });
  const fr::Value forever = endless(g);
  fr::Session session(g, {.threads = GetParam()});
  const fr::Cancellation cancellation;
  const std::jthread writer([&] {
    EXPECT_TRUE(
        fails_with([&] { session.run({signal, forever}, {}, {}, {.cancellation = cancellation}); },
                   {"cancelled"}));
  });
  while (!started) std::this_thread::yield();
  EXPECT_TRUE(near(session.run({read})[0], {0}));
  EXPECT_TRUE(fails_with([&] { session.run({bump}, {}, {}, {.timeout = 100ms}); },
                         {"deadline", "waited for another run"}));
  cancellation.cancel();
}

TEST_P(SessionThreads, RunsFromSeveralThreadsLoseNoUpdateAndSeeNoHalfOne) {
  fr::Graph g;
  const fr::Variable up = g.variable("up", {70'000}, fr::init::zeros());
  const fr::Variable down = g.variable("down", {70'000}, fr::init::zeros());
  const fr::Value imbalance = fr::max(fr::abs(up + down));
  const fr::Op move = fr::group({up.assign_add(1), down.assign_sub(1)});
  fr::Session session(g, {.threads = GetParam()});
  const fr::Step check = session.prepare({imbalance});
  {
    std::vector<std::jthread> threads(4);
    for (std::jthread& thread : threads) {
      thread = std::jthread([&] {
        for (int i = 0; i < 100; ++i) {
          session.run({}, {}, {move});
          EXPECT_TRUE(near(check()[0], {0}));
        }
      });
    }
  }
  EXPECT_TRUE(near(session.get(up), Numbers(70'000, 400)));
}

TEST(CpuSession, KeptWeightsAreOfOneMomentWhileAnotherThreadWrites) {
  fr::Graph g;
  const fr::Value x = g.input("x", fr::f32, {1, 64});
  const fr::Variable a = g.variable("a", {64, 64}, fr::init::zeros());
  const fr::Variable b = g.variable("b", {64, 64}, fr::init::zeros());
  const fr::Value sums =
      fr::stack({fr::max(fr::matmul(x, a)), fr::min(fr::matmul(x, b, {.transpose_b = true}))});
  const fr::Op grow =
      fr::group({a.assign_add(fr::ones(g, {64, 64})), b.assign_add(fr::ones(g, {64, 64}))});
  fr::Session session(g, {.threads = 1});
  const fr::Feeds feeds{{x, fr::Tensor(std::vector(64, 1.F), {1, 64})}};
  constexpr int kWrites = 500;
  const std::jthread writer([&] {
    for (int i = 0; i < kWrites; ++i) session.run({}, {}, {grow});
  });
  for (double last = 0; last < 64 * kWrites;) {
    const Numbers both = numbers(session.run({sums}, feeds)[0]);
    ASSERT_EQ(both[0], both[1]);
    ASSERT_GE(both[0], std::exchange(last, both[0]));
  }
}

}  // namespace
