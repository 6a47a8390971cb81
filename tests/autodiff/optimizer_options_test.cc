// Accumulation, groups, averages and sparse updates.
#include "tests/support.h"

namespace {

/// A mean over tokens, one over rows, and a penalty. It gives the weights after two updates.
Numbers after_batches(std::int64_t accumulate, const fr::SessionOptions& options) {
  fr::Graph g;
  const fr::Value x = g.input("x", fr::f32, {-1, 2, 3});
  const fr::Value y = g.input("y", fr::i32, {-1, 2});
  const fr::Variable w = g.variable("w", {3, 4}, noise({3, 4}));
  const fr::Value logits = fr::matmul(x, w);
  const fr::Value loss = fr::nn::mean_softmax_cross_entropy(logits, y, {.ignore = -1}) +
                         (fr::mean(fr::square(logits)) * 0.3) + (fr::sum(w * w) * 0.1);
  const fr::Op train = fr::Sgd({.learning_rate = fr::schedule::cosine(0.5, 3),
                                .momentum = 0.5,
                                .clip_norm = 0.8,
                                .accumulate = accumulate})
                           .minimize(loss);
  fr::Session session(g, options);
  const fr::Tensor xs = noise({6, 2, 3}, fr::f32, 2);
  const fr::Tensor ys({-1, -1, 0, 3, 1, -1, 2, 2, -1, 0, -1, -1}, {6, 2});
  const std::vector<int> cuts = accumulate == 1 ? std::vector{0, 6} : std::vector{0, 1, 4, 6};
  for (std::size_t i = 0; i < 2 * (cuts.size() - 1); ++i) {
    const std::size_t at = i % (cuts.size() - 1);
    session.run({}, {{x, xs.rows(cuts[at], cuts[at + 1])}, {y, ys.rows(cuts[at], cuts[at + 1])}},
                {train});
  }
  EXPECT_TRUE(near(session.get(fr::global_step(g)), {2}));
  return numbers(session.get(w));
}

TEST(Accumulation, EqualsOneLargeBatchWhateverIsMasked) {
  const Numbers whole = after_batches(1, {});
  EXPECT_TRUE(near(after_batches(3, {}), whole));
  EXPECT_TRUE(near(after_batches(3, {.strategy = replicas(2)}), whole));
}

TEST(Accumulation, WeighsGivenGradientsAndSkipsAStepThatOverflows) {
  fr::Graph g;
  const auto precision = fr::mixed_precision(g, fr::f16, {.initial = 4});
  const fr::Value x = g.input("x", fr::f32, {-1, 1});
  const fr::Variable w = g.variable("w", {1, 1}, 0);
  fr::Sgd sgd({.learning_rate = 1, .accumulate = 2});
  const fr::Value loss = fr::mean(fr::matmul(x, w));
  fr::Optimizer::compute_gradients(loss);
  const fr::Op train = sgd.apply_gradients(fr::Optimizer::compute_gradients(loss));
  fr::Session session(g);
  for (const fr::Tensor& batch : {column({1, 3}), column({60000}), column({8})}) {
    EXPECT_TRUE(near(session.get(w), {0}));
    session.run({}, {{x, batch}}, {train});
  }
  EXPECT_TRUE(near(session.get(w), {-4}));
}

TEST(Accumulation, KeepsWhatTheLossStopsWaitsForOrRecomputes) {
  fr::Graph g;
  const fr::Value x = g.input("x", fr::f32, {-1});
  const fr::Variables w{g.variable("a", {}, 0), g.variable("b", {}, 0), g.variable("c", {}, 0)};
  const fr::Value hidden =
      fr::recompute([&](const fr::Value& rows) { return fr::mean(rows * w[2]); }, x);
  int calls = 0;
  const fr::Value loss =
      fr::observe(fr::mean(x * w[0]) + fr::stop_gradient(fr::mean(x * w[1])) + hidden,
                  [&](const fr::Tensor&) { ++calls; });
  const fr::Op train = fr::Sgd({.learning_rate = 1, .accumulate = 2}).minimize(loss);
  fr::Session session(g);
  for (const fr::Tensor& batch : {floats({1, 3}), floats({8})})
    session.run({}, {{x, batch}}, {train});
  EXPECT_TRUE(near(session.run({fr::stack({w[0], w[1], w[2]})})[0], {-4, 0, -4}));
  EXPECT_EQ(calls, 2);
}

TEST(ParameterGroups, HaveTheirOwnRatesAndDecays) {
  fr::Graph g;
  const fr::Variables all{g.variable("body/kernel", {1, 1}, 1), g.variable("body/bias", {1}, 1),
                          g.variable("head", {1, 1}, 1)};
  const fr::Value loss = fr::sum(all[0] + all[1] + all[2]);
  fr::SgdOptions options{
      .learning_rate = 0.1,
      .weight_decay = 2,
      .groups = {{.selects = fr::is_bias_or_norm, .weight_decay = 0}, {fr::in_scope("body"), 0.5}}};
  fr::Session session(g);
  session.run({}, {}, {fr::Sgd(options).minimize(loss)});
  for (const auto& [i, expected] : {std::pair(0, 0.85), {1, 0.95}, {2, 0.7}})
    EXPECT_TRUE(near(session.get(all[i]), {expected}));
  options.groups.push_back({fr::in_scope("bdy")});
  EXPECT_TRUE(fails_with([&] { fr::Sgd(options).minimize(loss); }, {"group 2 selects none"}));
  EXPECT_TRUE(fails_with([] { const fr::Adam adam({.accumulate = 0}); }, {"accumulate"}));
}

TEST(Averages, FollowTheUpdatesAndSwapBothWays) {
  for (const fr::DType dtype : {fr::f32, fr::bf16}) {
    fr::Graph g;
    const fr::Variable w = g.variable("w", {}, 8, {.dtype = dtype});
    fr::Sgd sgd({.learning_rate = 1, .average_decay = 0.5});
    EXPECT_TRUE(fails_with([&] { sgd.swap_averages(); }, {"a step built before"}));
    const fr::Op train = sgd.minimize(w * 2);
    const fr::Op swap = sgd.swap_averages();
    fr::Session session(g);
    for (const auto& [op, expected] : {std::pair(swap, 8.0),
                                       {swap, 8},
                                       {train, 6},
                                       {train, 4},
                                       {swap, 5},
                                       {swap, 4},
                                       {train, 2},
                                       {swap, 3.5}}) {
      session.run({}, {}, {op});
      EXPECT_TRUE(near(session.get(w), {expected}));
    }
  }
}

struct Table {
  static constexpr std::int64_t kRows = 20000;

  /// The second look-up has the rows of the first, one on. `hides` makes the gradient dense.
  Table(fr::Optimizer optimizer, bool hides) {
    const fr::Value rows = hides ? fr::reverse(fr::reverse(table, 0), 0) : table;
    train = optimizer.minimize(fr::sum(fr::sin(fr::gather(rows, ids)) * fr::gather(rows, ids + 1)));
  }
  fr::Tensor after_steps(fr::Session& session, const std::vector<std::vector<int>>& steps) const {
    for (const std::vector<int>& step : steps) session.run({}, {{ids, step}}, {train});
    return session.get(table);
  }

  fr::Graph g;
  fr::Value ids = g.input("ids", fr::i32, {-1});
  fr::Variable table = g.variable("table", {kRows, 4}, noise({kRows, 4}));
  fr::Op train;
};

TEST(SparseUpdates, EqualDenseOnesAndSendOnlyRows) {
  const std::vector<std::vector<int>> steps{{7, 3, 7, 8, 7}, {}, {0, 3, Table::kRows - 2}};
  for (const fr::SgdOptions& options : {fr::SgdOptions{.learning_rate = 0.5, .clip_norm = 0.5},
                                        {.momentum = 0.9},
                                        {.weight_decay = 0.5}}) {
    const Table dense(fr::Sgd(options), true);
    fr::Session plain(dense.g);
    const Numbers expected = numbers(dense.after_steps(plain, steps));
    const Table sparse(fr::Sgd(options), false);
    for (const int count : {1, 3}) {
      fr::Session session(sparse.g, {.strategy = replicas(count)});
      EXPECT_TRUE(near(sparse.after_steps(session, steps), expected));
      if (options.clip_norm == 0) continue;
      EXPECT_LT(session.prepare({}, {sparse.ids}, {sparse.train}).traffic({steps[0]}).bytes, 1000);
      EXPECT_TRUE(
          fails_with([&] { sparse.after_steps(session, {{1, Table::kRows}}); }, {"is outside"}));
      EXPECT_TRUE(near(session.get(sparse.table), expected));
    }
  }
}

TEST(SparseUpdates, CpuStepsHoldNoSecondTable) {
  for (const fr::Optimizer& optimizer :
       {fr::Optimizer(fr::Sgd({.clip_norm = 1})), fr::Optimizer(fr::Adam({.lazy = true}))}) {
    const Table sparse(optimizer, false);
    fr::Session session(sparse.g, {.device = "cpu:0"});
    session.run({}, {{sparse.ids, std::vector{1, 2}}}, {sparse.train});
    session.reset_peak_memory();
    const std::size_t held = session.memory().peak;
    session.run({}, {{sparse.ids, std::vector{3, 2}}}, {sparse.train});
    EXPECT_LT(session.memory().peak, held + Table::kRows);
  }
}

// The expected values are those of PyTorch 2.10's SparseAdam.
TEST(SparseUpdates, LazyAdamLeavesTheOtherRows) {
  fr::Graph g;
  const fr::Value ids = g.input("ids", fr::i32, {-1});
  const fr::Variable table = g.variable("table", {4, 1}, 1);
  const fr::Op train = fr::Adam({.learning_rate = 0.1, .lazy = true})
                           .minimize(fr::sum(fr::square(fr::gather(table, ids))));
  fr::Session session(g);
  for (const std::vector<int>& step : {std::vector{0, 1, 1}, {1, 2}, {0}})
    session.run({}, {{ids, step}}, {train});
  EXPECT_TRUE(near(session.get(table), {0.8145077, 0.8083517, 0.9255863, 1}));
}

}  // namespace
