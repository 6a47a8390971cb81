// What losses and metrics make of their scores, labels and weights.
#include <cmath>

#include "tests/support.h"

namespace {

class Labels : public testing::Test {
 protected:
  fr::Tensor result_of(const fr::Metric& metric) {
    fr::Session session(g, {.strategy = replicas(2)});
    session.run({}, {}, {metric.update});
    return session.run({metric.result})[0];
  }

  fr::Graph g;
};

TEST_F(Labels, LogitsAreNotTakenForProbabilities) {
  const fr::Value logits = fr::as_batch(g.constant({0.2F, 0.4F, -1.0F, 3.0F}));
  const fr::Value labels = g.constant({1, 1, 0, 1});
  for (const fr::Metric& metric :
       {fr::metrics::accuracy(labels, logits), fr::metrics::f1(labels, logits),
        fr::metrics::precision(labels, fr::expand_dims(logits, 1))})
    EXPECT_TRUE(fails_with([&] { result_of(metric); }, {"not a probability", ".logits = true"}));
  EXPECT_TRUE(near(result_of(fr::metrics::accuracy(labels, logits, {.logits = true})), {1}));
  EXPECT_TRUE(near(result_of(fr::metrics::recall(labels, logits, {.threshold = 0})), {1}));
  // Only 0.4 and 3 are above the logit of 0.58, which is 0.32.
  EXPECT_TRUE(
      near(result_of(fr::metrics::recall(labels, logits, {.threshold = 0.58, .logits = true})),
           {2.0 / 3}));
}

TEST_F(Labels, OutsideTheirRangeOrShapeAreErrors) {
  const fr::Value logits = g.constant({1.0F, 2.0F});
  for (const fr::Value& labels : {g.constant({1.0F, -1.0F}), g.constant({2.0F, 0.0F})}) {
    EXPECT_TRUE(fails_with([&] { evaluate(fr::nn::sigmoid_cross_entropy(logits, labels)); },
                           {"not a probability"}));
    EXPECT_TRUE(fails_with([&] { evaluate(fr::nn::softmax_cross_entropy(logits, labels)); },
                           {"not a probability"}));
  }
  EXPECT_TRUE(
      fails_with([&] { evaluate(fr::nn::sigmoid_cross_entropy(logits, g.constant({1, 2}))); },
                 {"not a probability"}));
  EXPECT_TRUE(fails_with([&] { fr::nn::sigmoid_cross_entropy(logits, -1); }, {"from 0 to 1"}));
  EXPECT_TRUE(fails_with(
      [&] { result_of(fr::metrics::accuracy(g.constant({1, -100}), g.constant({1, 1}))); },
      {"`ignore`"}));
  EXPECT_TRUE(fails_with(
      [&] { fr::metrics::accuracy(fr::zeros(g, {2, 3}, fr::i32), fr::zeros(g, {3, 2, 4})); },
      {"[3, 2], not [2, 3]"}));
  EXPECT_TRUE(fails_with([&] { evaluate(fr::nn::weighted_mean(logits, g.constant({1, -1}))); },
                         {"weight is negative"}));
  EXPECT_TRUE(
      fails_with([&] { fr::nn::weighted_mean(fr::ones(g, {2, 2}), logits); }, {"all the axes"}));
}

TEST_F(Labels, CountByTheirWeightsOrNotAtAll) {
  // The chances of class 1 are 3/4, 3/4, 1/4 and NaN.
  const float odds = std::log(3.0F);
  const fr::Value single = fr::as_batch(g.constant(fr::Tensor({odds, odds, -odds, NAN}, {2, 2})));
  const fr::Value both = fr::stack({fr::zeros_like(single), single}, 2);
  const fr::Value labels = g.constant(fr::Tensor({1, 0, 1, -100}, {2, 2}));
  const fr::Value weights = g.constant(column({1, 4}));
  const double right = -std::log(0.75);
  const double wrong = -std::log(0.25);
  EXPECT_TRUE(near(evaluate(fr::nn::mean_softmax_cross_entropy(both, labels, {.ignore = -100})),
                   {(right + (2 * wrong)) / 3}));
  for (const fr::Value& loss :
       {fr::nn::mean_softmax_cross_entropy(both, labels, {weights, -100}),
        fr::nn::mean_sigmoid_cross_entropy(single, labels, {weights, -100})}) {
    EXPECT_TRUE(near(evaluate(loss), {(right + (5 * wrong)) / 6}));
    EXPECT_TRUE(
        near(evaluate(fr::gradients(loss, {single})[0]), {-0.25 / 6, 0.75 / 6, -0.75 * 4 / 6, 0}));
  }
  EXPECT_TRUE(near(evaluate(fr::nn::weighted_mean(single, fr::zeros_like(single))), {0}));
  EXPECT_TRUE(near(result_of(fr::metrics::accuracy(labels, both, {.ignore = -100})), {1.0 / 3}));
  EXPECT_TRUE(
      near(result_of(fr::metrics::top_k(labels, both, 1, {.weights = weights, .ignore = -100})),
           {1.0 / 6}));
  EXPECT_TRUE(
      near(result_of(fr::metrics::recall(labels, both, {.weights = weights, .ignore = -100})),
           {1.0 / 5}));
  EXPECT_TRUE(
      near(result_of(fr::metrics::precision(labels, both, {.weights = weights, .ignore = -100})),
           {1.0 / 2}));
  EXPECT_TRUE(near(result_of(fr::metrics::mean(single, labels >= 0)), {odds / 3}));
}

TEST_F(Labels, ThatTheScoresCannotMeanAreErrors) {
  const fr::Value one = g.constant(column({0.9, 0.9}));
  const fr::Value two = fr::concat({1 - one, one}, 1);
  const fr::Value classes = g.constant({0, 0});
  EXPECT_TRUE(fails_with([&] { fr::nn::softmax_cross_entropy(one, one); }, {"sigmoid"}));
  EXPECT_TRUE(fails_with([&] { fr::metrics::top_k(classes, one, 1); }, {"[batch, classes]"}));
  EXPECT_TRUE(
      fails_with([&] { fr::metrics::recall(classes, two, {.threshold = 0.2}); }, {"single score"}));
  EXPECT_TRUE(
      fails_with([&] { result_of(fr::metrics::recall(classes, one * 2, {.threshold = 0.5})); },
                 {"not a probability"}));
}

TEST_F(Labels, AMaskedMeanIsTotalledByItsMaskHoweverItIsWritten) {
  const fr::Value l = g.input("losses", fr::f32, {-1, 3});
  const fr::Value m = g.input("mask", fr::f32, {-1, 3});
  int form = 0;
  for (const fr::Value& loss :
       {fr::mean(l * m) / fr::mean(m), fr::mean(l * (m / fr::mean(m))), fr::sum(l * m / fr::sum(m)),
        fr::sum(l * m) * (1 / fr::sum(m)), fr::sum(l * m) / fr::clip(fr::sum(m), 1, 1e9)}) {
    const fr::Metric mean = fr::metrics::mean(loss);
    fr::Session session(g);
    session.run({},
                {{l, floats({1, 1, 1}).reshaped({1, 3})}, {m, floats({1, 0, 0}).reshaped({1, 3})}},
                {mean.update});
    session.run({},
                {{l, floats({3, 3, 3}).reshaped({1, 3})}, {m, floats({1, 1, 1}).reshaped({1, 3})}},
                {mean.update});
    EXPECT_TRUE(near(session.run({mean.result})[0], {2.5})) << form++;
  }
}

}  // namespace
