// Branches that fed bools decide.
#include <algorithm>
#include <atomic>
#include <thread>

#include "tests/benchmarks/own_models.h"
#include "tests/support.h"

namespace {

/// The ops of a training step, and its peak memory.
std::pair<std::map<std::string, std::int64_t>, std::size_t> work_of(bool feeds_flag,
                                                                    const fr::Strategy& strategy) {
  fr::Graph g;
  const fr::Value x = g.input("x", fr::f32, {-1, 12, 12, 3});
  const fr::Value flag = g.input("training", fr::boolean, {});
  const fr::nn::Training training = feeds_flag ? fr::nn::Training(flag) : true;
  const fr::Value logits = fr::nn::dropout(own::resnet(x, 8, 2, 4, training), 0.5, training);
  const auto cell = [&](const fr::Value& h) { return fr::tanh(fr::nn::batch_norm(h, training)); };
  const fr::Value loss = fr::mean(fr::square(repeat(3, logits, cell)));
  const fr::Op train = fr::Adam().minimize(loss);
  fr::Session session(g, {.strategy = strategy, .device = "cpu", .threads = 1});
  const fr::Trace trace;
  session.run({loss}, {{x, noise({16, 12, 12, 3})}, {flag, true}}, {train}, {.trace = trace});
  std::map<std::string, std::int64_t> calls;
  for (const fr::OpTotal& total : trace.totals()) calls[total.op] = total.calls;
  return {calls, session.memory().peak};
}

TEST(CpuFlags, AFedFlagRunsTheKernelsOfALiteralInItsMemory) {
  EXPECT_EQ(work_of(true, {}), work_of(false, {}));
  EXPECT_EQ(work_of(true, replicas(2)), work_of(false, replicas(2)));
}

TEST(Flags, NestedBranchesInLoopsGiveWhatTheyDoAsBuilt) {
  fr::Graph g;
  const fr::Value x = g.input("x", fr::f64, {-1, 3});
  const fr::Value a = g.input("a", fr::boolean, {});
  const fr::Value b = g.input("b", fr::boolean, {});
  const fr::Variable count = g.variable("count", {}, 0, {.dtype = fr::i32});
  const auto block = [&](const fr::Value& h) {
    const fr::Value inner = fr::cond(
        !a || b, [&] { return repeat(2, h, [](const fr::Value& v) { return fr::sin(v); }); },
        [&] {
          count.assign_add(1);
          return fr::nn::batch_norm(h * h, b, {.name = "norm"});
        });
    return fr::cond(
        fr::sum(inner) > 0,
        [&] { return fr::cond(a, [&] { return inner * h; }, [&] { return fr::exp(inner); }); },
        [&] { return -inner; });
  };
  const auto reuse = g.scope("", fr::Reuse::automatic);
  const fr::Value y = fr::sum(repeat(2, repeat(2, x, block), block, {.recompute = true}));
  const fr::Value first = fr::gradients(y, {x})[0];
  const fr::Value second = fr::gradients(fr::sum(first * first), {x})[0];
  for (const int both : {0, 1, 2, 3}) {
    const fr::Feeds feeds{{x, noise({5, 3}, fr::f64)}, {a, both % 2 == 1}, {b, both > 1}};
    EXPECT_TRUE(holds(
        fr::testing::check_everywhere({{y, first, second}, feeds, {fr::group(g.updates())}}, 1e-8)))
        << both;
  }
}

TEST(Flags, AnUntakenSideStillLeavesWhatItUsesAndKeepsOrder) {
  fr::Graph g;
  const fr::Value flag = g.input("flag", fr::boolean, {});
  const fr::Value x = g.constant(1.0F);
  const fr::Variable count = g.variable("count", {}, 0.0F);
  std::vector<int> order;
  const auto noting = [&](int number) {
    return calling(x, [&order, number] { order.push_back(number); });
  };
  const fr::Value written = count.assign_add(1);
  fr::Value inside;
  fr::Value y;
  {
    const auto after = g.control_dependencies({noting(1)});
    y = fr::cond(flag, [&] { return noting(2); }, [&] { return inside = written * 2; });
  }
  const auto after = g.control_dependencies({inside});
  fr::Session session(g, {.threads = 4, .task_grain = {}});
  session.run({y, noting(3)}, {{flag, true}});
  EXPECT_EQ(order, (std::vector{1, 2, 3}));
  EXPECT_TRUE(near(session.get(count), {1}));
}

TEST(Flags, AFailedAssertionStillGuardsWhatComesAfterIt) {
  fr::Graph g;
  const fr::Value flag = g.input("flag", fr::boolean, {});
  const fr::Value x = g.input("x", fr::f32, {});
  const fr::Variable kept = g.variable("kept", {}, 0.0F);
  std::atomic<int> calls = 0;
  const auto count = [&](const fr::Value& value) { return calling(value, [&] { ++calls; }); };
  const auto check = [&] {
    return fr::assert_that(
        calling(x, [] { std::this_thread::sleep_for(std::chrono::milliseconds(20)); }) > 0,
        "negative");
  };
  const fr::Value inside = fr::cond(
      fr::with_dependencies({check()}, flag) && flag, [&] { return count(x); },
      [&] { return fr::identity(x); });
  const auto writes = [&] {
    kept.assign(fr::with_dependencies({check()}, x));
    return x * 2;
  };
  for (const fr::Value& y :
       {inside, count(fr::cond(flag, writes, [&] { return fr::identity(x); }))}) {
    fr::Session session(g, {.threads = 4, .task_grain = {}});
    EXPECT_TRUE(fails_with([&] { session.run({y}, {{flag, true}, {x, -1.0F}}); }, {"negative"}));
    EXPECT_EQ(calls, 0);
  }
}

TEST(Flags, DecideTheShapeOfAnEmptyStackWithPassesAndWithout) {
  fr::Graph g;
  const fr::Value flag = g.input("flag", fr::boolean, {});
  const fr::Value x = g.input("x", fr::f32, {-1, 3});
  const fr::Value y = fr::map_fn(
      [&](const fr::Value& row) {
        return fr::cond(flag, [&] { return row; }, [&] { return fr::concat({row, row}, 0); });
      },
      x);
  EXPECT_TRUE(holds(fr::testing::check_everywhere({{y}, {{x, noise({0, 3})}, {flag, false}}})));
}

TEST(Flags, ManyFlagsMakeFewPlans) {
  fr::Graph g;
  fr::Values flags;
  fr::Value y = g.constant(0);
  for (int i = 0; i < 7; ++i)
    y = fr::cond(
        flags.emplace_back(g.input("flag", fr::boolean, {})), [&] { return y + (1 << i); },
        [&] { return y; });
  fr::Session session(g);
  const fr::Step step = session.prepare({y}, flags);
  for (int bits = 0; bits < 128; ++bits) {
    std::vector<fr::Tensor> feeds(flags.size());
    for (std::size_t i = 0; i < feeds.size(); ++i) feeds[i] = (bits >> i) % 2 == 1;
    EXPECT_EQ(step(feeds)[0].item<int>(), bits);
  }
  EXPECT_EQ(session.plans_made(), 8);
}

}  // namespace
