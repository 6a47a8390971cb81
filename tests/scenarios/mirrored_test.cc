// Batch norm, metrics and mixed precision under the mirrored strategy, on 1 to 5 replicas.
// Batch-norm values were computed with PyTorch in f64, and the others by hand.
#include <algorithm>
#include <cmath>
#include <numbers>

#include "examples/models/inception.h"
#include "tests/scenarios/scenario.h"

namespace {

using fr::data::Dataset;
using fr::data::Element;

class Mirrored : public testing::TestWithParam<int> {
 protected:
  fr::Session session_for(std::uint64_t seed = 0) const {
    return fr::Session(g, {.strategy = replicas(GetParam()), .seed = seed});
  }
  fr::Variable named(const std::string& name) const { return g.variables(name).at(0); }
  void expect_identical_replicas(fr::Session& session) const {
    for (const fr::Variable& variable : g.variables()) {
      for (int replica = 1; replica < session.replicas() && !variable.name().starts_with("metric");
           ++replica)
        EXPECT_EQ(numbers(session.get(variable, replica)), numbers(session.get(variable, 0)))
            << variable.name();
    }
  }

  fr::Graph g;
  fr::Value x = g.input("x", fr::f32, {-1, 1});
};
INSTANTIATE_TEST_SUITE_P(On, Mirrored, testing::Range(1, 6));

TEST_P(Mirrored, ASineRegressionWithANormTrains) {
  const fr::Value y = g.input("y", fr::f32, {-1, 1});
  const fr::Value training = g.input("training", fr::boolean, {});
  const fr::Value h = fr::nn::batch_norm(fr::tanh(fr::nn::dense(x, 20)), training);
  const fr::Value loss = fr::mean(fr::square(fr::nn::dense(fr::tanh(fr::nn::dense(h, 20)), 1) - y));
  const fr::Op train = fr::Sgd({.learning_rate = 0.1}).minimize(loss);
  const auto with_sine = [](Element row) {
    const float angle = (row[0].item<float>() + 1) * std::numbers::pi_v<float>;
    return Element{floats({angle}), floats({std::sin(angle)})};
  };
  Numbers errors;
  for (unsigned seed = 1; seed <= 5; ++seed) {
    const auto [seen, held_out] =
        Dataset::from_tensors({noise({1250}, fr::f32, seed)}).map(with_sine).split(0.2);
    fr::Session session = session_for(seed);
    fr::Trainer trainer(session, {{x, y}, training, loss, train});
    trainer.fit(seen.repeat().batch(10), {.steps = 1000});
    EXPECT_TRUE(near(session.get(fr::global_step(g)), {1000}, 0));
    expect_identical_replicas(session);
    errors.push_back(trainer.evaluate(held_out.batch(100)).at("loss"));
  }
  std::ranges::sort(errors);
  EXPECT_LT(errors[2], 0.15);
}

TEST_P(Mirrored, AHandWrittenMovingAverageWorksUnchanged) {
  const fr::Variable average = g.variable("average", {1}, 0, {.trainable = false});
  const fr::Value mean = fr::mean(x, 0);
  const auto beside = g.colocate_with(average);
  const fr::Value update = average.assign_sub((average - mean) * 0.1);
  fr::Session session = session_for();
  for (int i = 0; i < 2; ++i) session.run({}, {{x, column({1, 2, 3, 10})}}, {update});
  EXPECT_TRUE(near(session.get(average), {0.76}));
  expect_identical_replicas(session);
}

TEST_P(Mirrored, ANormSeesTheWholeBatchThroughUnevenAndEmptyShards) {
  const fr::Value y = fr::nn::batch_norm(x, true, {.name = "norm"});
  fr::Session session = session_for();
  const std::vector<fr::Tensor> out = session.run({y, fr::gradients(fr::gather(y, 0), {x})[0]},
                                                  {{x, column({1, 2, 3, 10})}}, g.updates());
  EXPECT_TRUE(near(out[0], {-0.848494, -0.565663, -0.282831, 1.696988}, kStated));
  EXPECT_TRUE(near(out[1], {0.161218, -0.104645, -0.087676, 0.031103}, kStated));
  EXPECT_TRUE(near(session.get(named("norm/moving_mean")), {0.4}));
  EXPECT_TRUE(near(session.get(named("norm/moving_variance")), {2.566667}, kStated));
  EXPECT_EQ(g.updates().size(), 1);
}

TEST_P(Mirrored, APerReplicaNormUsesItsOwnRowsAndItsStatisticsStillAgree) {
  x = g.input("of a known size", fr::f32, {7, 1}, {.split_axis = 0});
  const fr::Tensor rows = column({1, 2, 3, 10, 4, 9, 5});
  const fr::Tensor weights = noise({7, 1});
  const auto run = [](const fr::Value& in, const fr::Value& out, const fr::Value& seeds) {
    return fr::Values{out, fr::gradients({out}, {in}, {seeds})[0]};
  };
  const fr::Value y = fr::nn::batch_norm(x, true, {.name = "norm", .per_replica = true});
  fr::Session session = session_for();
  const std::vector<fr::Tensor> out =
      session.run(run(x, y, g.constant(weights)), {{x, rows}}, g.updates());
  const int total = GetParam() * fr::process_count();
  for (int replica = 0, first = 0; first < 7; ++replica) {
    const int last = first + (7 / total) + (replica < 7 % total ? 1 : 0);
    fr::Graph alone;
    const fr::Value own = alone.constant(rows.rows(first, last));
    const fr::Values plain =
        run(own, fr::nn::batch_norm(own, true), alone.constant(weights.rows(first, last)));
    for (int k = 0; k < 2; ++k)
      EXPECT_TRUE(near(out[k].rows(first, last), numbers(evaluate(plain[k])), 1e-5));
    first = last;
  }
  EXPECT_TRUE(near(session.get(named("norm/moving_mean")), {3.4 / 7}));
  expect_identical_replicas(session);
}

TEST_P(Mirrored, AShortLastBatchKeepsItsMean) {
  const fr::Variable w = g.variable("w", {}, 1);
  const fr::Value loss = fr::mean(w * x);
  EXPECT_TRUE(near(session_for().run({fr::stack({loss, fr::gradients(loss, {w})[0]})},
                                     {{x, column({1, 2, 3, 10})}})[0],
                   {4, 4}));
}

TEST_P(Mirrored, GradientsAccumulateAndApplyInABranch) {
  const fr::Variable w = g.variable("w", {}, 10);
  const fr::Variable total = g.variable("total", {}, 0, {.holding = fr::Holding::sync_on_read});
  const fr::Variable count = g.variable("count", {}, 0, {.dtype = fr::i32});
  const fr::Value added = total.assign_add(fr::gradients(fr::mean(w * x), {w})[0]);
  const fr::Op step = fr::cond(
      count.assign_add(1) % 2 == 0,
      [&] {
        return fr::group(
            {fr::Sgd({.learning_rate = 0.5}).apply_gradients({{added / 2, w}}), total.assign(0)});
      },
      [&] { return fr::Op(added); });
  fr::Session session = session_for();
  session.run({}, {{x, column({1, 5})}}, {step});
  EXPECT_TRUE(near(session.get(w), {10}));
  session.run({}, {{x, column({3, 7})}}, {step});
  EXPECT_TRUE(near(session.get(w), {8}));
  EXPECT_TRUE(near(session.get(total), {0}));
}

TEST(MirroredOnOneThread, EightReplicasAddUp) {
  fr::Graph g;
  const fr::Variable total = g.variable("total", {}, 0);
  fr::Session session(g, {.strategy = replicas(8), .threads = 1});
  session.run({}, {}, {total.assign(fr::sum(fr::as_batch(fr::range(g, 8, fr::f32) + 1)))});
  for (int replica = 0; replica < 8; ++replica)
    EXPECT_TRUE(near(session.get(total, replica), {36}, 0));
}

fr::Metric own_f1(const fr::Value& labels, const fr::Value& scores) {
  fr::Graph& g = labels.graph();
  const auto scope = g.scope("metric_of_my_own");
  const auto counter = [&](const char* name) {
    return g.variable(name, {}, 0, {.holding = fr::Holding::sync_on_read});
  };
  const fr::Variables counts{counter("right"), counter("predicted"), counter("actual")};
  const fr::Value predicted = fr::cast(scores > 0.5, fr::f32);
  const fr::Op update =
      fr::group({counts[0].assign_add(fr::sum(predicted * labels)),
                 counts[1].assign_add(fr::sum(predicted)), counts[2].assign_add(fr::sum(labels))});
  const fr::Value precision = fr::divide_no_nan(counts[0], counts[1]);
  const fr::Value recall = fr::divide_no_nan(counts[0], counts[2]);
  return {"own", update, fr::divide_no_nan(2 * precision * recall, precision + recall),
          fr::group({counts[0].assign(0), counts[1].assign(0), counts[2].assign(0)})};
}

TEST_P(Mirrored, F1UnderF16EqualsThatCountedOnTheHost) {
  const auto precision = fr::mixed_precision(g, fr::f16);
  const fr::Value table = g.input("table", fr::f32, {-1, 8});
  const fr::Value logit = fr::nn::dense(fr::relu(fr::nn::dense(table, 64)), 1);
  const fr::Value score = fr::sigmoid(logit);
  ASSERT_EQ(score.dtype(), fr::f16);
  const fr::Value loss = fr::mean(fr::nn::sigmoid_cross_entropy(logit, x));
  const fr::Op train = fr::Adam({.learning_rate = 0.01}).minimize(loss);
  const auto labelled = [](Element row) {
    return Element{row[0], floats({numbers(row[0])[0] + numbers(row[0])[5] > 0.2 ? 1.0F : 0.0F})};
  };
  const Dataset rows = Dataset::from_tensors({noise({100, 8})}).map(labelled);
  const auto [seen, held_out] = rows.split(0.1);
  fr::Session session = session_for();
  fr::Trainer trainer(session, {.inputs = {table, x},
                                .loss = loss,
                                .train = train,
                                .metrics = {fr::metrics::f1(x, score), own_f1(x, score)},
                                .outputs = {score, x}});
  const std::int64_t size = std::int64_t{32} * GetParam();
  const std::vector<fr::Logs> history =
      trainer.fit(seen.batch(size), {.epochs = 5, .validation = held_out.batch(size)});
  ASSERT_EQ(history.size(), 5);
  EXPECT_LT(history[4].at("loss"), history[0].at("loss"));
  const auto counted = [&](const Dataset& part) {
    const std::vector<fr::Tensor> out = trainer.predict(part.batch(size));
    const Numbers scores = numbers(out[0]);
    const Numbers labels = numbers(out[1]);
    double right = 0;
    double all = 0;
    for (std::size_t i = 0; i < labels.size(); ++i) {
      right += scores[i] > 0.5 ? labels[i] : 0;
      all += labels[i] + (scores[i] > 0.5 ? 1 : 0);
    }
    return right > 0 ? 2 * right / all : 0;
  };
  EXPECT_DOUBLE_EQ(history[4].at("val_f1"), counted(held_out));
  const fr::Logs logs = trainer.evaluate(rows.batch(size));
  EXPECT_GT(logs.at("f1"), 0.5);
  EXPECT_DOUBLE_EQ(logs.at("f1"), counted(rows));
  EXPECT_NEAR(logs.at("own"), counted(rows), 1e-6);
  expect_identical_replicas(session);
}

TEST_P(Mirrored, ASyncOnReadVariableCanBeReadAnywhere) {
  const fr::Variable total = g.variable("total", {}, 100, {.holding = fr::Holding::sync_on_read});
  const fr::Value in_step = total.assign_add(fr::sum(x));
  const fr::Value in_loop = repeat(2, g.constant(0.0F), [&](const fr::Value& seen) {
    total.assign_add(fr::sum(x));
    return seen + fr::sqrt(total + 24);
  });
  fr::Session session = session_for();
  EXPECT_TRUE(near(session.run({in_step}, {{x, column({1, 2, 3, 10})}})[0], {116}));
  EXPECT_TRUE(near(session.get(total), {116}));
  session.set(total, 4);
  EXPECT_TRUE(near(session.run({in_loop}, {{x, column({3, 4, 1})}})[0], {6 + std::sqrt(44.0)}));
  EXPECT_TRUE(near(session.get(total), {20}));
}

TEST_P(Mirrored, OneScoreColumnIsThresholdedAboveAHalf) {
  const fr::Metric f1 = fr::metrics::f1(g.constant({1, 0, 0, 1, 0}), x);
  EXPECT_TRUE(near(
      session_for().run({f1.result}, {{x, column({0.9F, 0.2F, 0.5F, 0.4F, 0.1F})}}, {f1.update})[0],
      {2.0 / 3}));
}

TEST_P(Mirrored, AnOverflowSkipsTheStepAndHalvesTheScale) {
  const auto precision = fr::mixed_precision(g, fr::f16, {.growth_interval = 2});
  const fr::Variable w = g.variable("w", {}, 1);
  const fr::Op train =
      fr::Sgd({.learning_rate = 0.25, .momentum = 0.5}).minimize(fr::cast(w, fr::f16) * 2);
  fr::Session session = session_for();
  const fr::Value state =
      fr::stack({w, named("loss_scale"), fr::cast(fr::global_step(g), fr::f32)});
  for (const Numbers& expected :
       {Numbers{1, 16384, 0}, {0.5, 16384, 1}, {-0.25, 32768, 2}, {-0.25, 16384, 2}}) {
    EXPECT_TRUE(near(session.run({state}, {}, {train})[0], expected, 0));
    expect_identical_replicas(session);
  }
}

TEST_P(Mirrored, EndlessSkippingIsReported) {
  const auto precision = fr::mixed_precision(g, fr::f16);
  const fr::Op train = fr::Sgd().minimize(fr::mean(fr::nn::dense(x, 1)));
  fr::Session session = session_for();
  const fr::Feeds bad{{x, column({1, 2, NAN})}};
  for (int i = 0; i < 30; ++i) session.run({}, bad, {train});
  EXPECT_TRUE(fails_with([&] { session.run({}, bad, {train}); },
                         {"not been finite for 31 steps", "mirrored_test.cc"}));
}

TEST_P(Mirrored, ASkippedStepDoesNotPoisonTheStatistics) {
  const auto precision = fr::mixed_precision(g, fr::f16, {.initial = 8});
  const fr::Value half = fr::cast(x, fr::f16);
  const fr::Value y =
      fr::nn::batch_norm(half, true, {.name = "plain"}) +
      fr::nn::batch_norm(half, true, {.name = "in_place", .update = fr::nn::NormUpdate::in_place}) +
      fr::map_fn(
          [](const fr::Value& rows) { return fr::nn::batch_norm(rows, true, {.name = "looped"}); },
          fr::expand_dims(half, 0));
  const fr::Op train = fr::Sgd().minimize(fr::mean(fr::square(y)));
  const fr::Value means = fr::concat(
      {named("plain/moving_mean"), named("in_place/moving_mean"), named("looped/moving_mean")}, 0);
  fr::Session session = session_for();
  EXPECT_TRUE(near(session.run({means}, {{x, column({1, 70000})}}, {train})[0], {0, 0, 0}, 0));
  EXPECT_TRUE(near(session.run({means}, {{x, column({1, 3})}}, {train})[0], {0.2, 0.2, 0.2}));
}

TEST_P(Mirrored, StateStaysWideUnderF16) {
  const auto precision = fr::mixed_precision(g, fr::f16);
  const fr::Variable e = g.variable("e", {}, 1);
  const fr::Value done = repeat(1000, g.constant(0), [&](const fr::Value& unused) {
    e.assign_add(0.0001 * (fr::cast(g.constant(2), fr::f16) - e));
    return unused;
  });
  fr::Session session = session_for();
  session.run({done});
  EXPECT_TRUE(near(session.get(e), {1.09517}, 1e-5));
}

// With random weights, 149 norms in training magnify f32's rounding to about 1e-3 even on one
// device. So the CPU compares all in f64, and a GPU, whose f64 would not use cuDNN, compares what
// follows.
TEST(MirroredInceptionV4, ANewHeadTrainsEvaluatesAndPredictsAsOnOneDevice) {
  const fr::DType dtype = fr::gpu_count() > 0 ? fr::f32 : fr::f64;
  fr::Graph g;
  const fr::Value images = g.input("images", dtype, {-1, 75, 75, 3});
  const fr::Value labels = g.input("labels", fr::i32, {-1});
  const fr::Value training = g.input("training", fr::boolean, {});
  const fr::Value logits = examples::inception_v4(images, 3, training, 0.2);
  const fr::Value loss = fr::mean(fr::nn::softmax_cross_entropy(logits, labels));
  const fr::Op train = fr::Sgd().minimize(loss, g.trainable_variables("last_linear"));
  const fr::Model model{{images, labels},
                        training,
                        loss,
                        train,
                        {fr::metrics::accuracy(labels, logits)},
                        {fr::argmax(logits), fr::softmax(logits), logits}};
  const fr::Tensor pixels = noise({5, 75, 75, 3}, dtype);
  const Dataset rows = Dataset::from_tensors({pixels, std::vector{0, 1, 2, 0, 1}});
  std::vector<std::vector<fr::Tensor>> results;
  for (const int count : {1, 2}) {
    fr::Session session(g, {.strategy = replicas(count)});
    fr::Trainer trainer(session, model);
    const fr::Logs logs = trainer.fit(rows.batch(5), {.validation = rows.take(2).batch(2)})[0];
    results.push_back(trainer.predict(Dataset::from_tensors({pixels.rows(0, 3)}).batch(3)));
    results.back().emplace_back(Numbers{logs.at("val_loss"), logs.at("val_accuracy")});
    if (dtype == fr::f64) results.back().emplace_back(logs.at("loss"));
    const fr::Step step = session.prepare({loss}, {images, labels, training}, {train});
    EXPECT_TRUE(step.traffic({pixels, std::vector<int>(5), true}).gathers.empty());
  }
  for (std::size_t i = 0; i < results[0].size(); ++i)
    EXPECT_TRUE(near(results[1][i], numbers(results[0][i]), dtype == fr::f64 ? 1e-8 : 1e-3)) << i;
}

}  // namespace
