// The Trainer: its limits, logs, callbacks and errors.
#include <cmath>

#include "tests/support.h"

namespace {

using fr::data::Dataset;

/// Each step adds 1 to w, and the loss is the mean of |w - x|.
class Training : public testing::Test {
 protected:
  static Dataset batches_of(const std::vector<float>& rows, std::int64_t size) {
    return Dataset::from_tensors({rows}).batch(size);
  }

  fr::Graph g;
  fr::Value x = g.input("x", fr::f32, {-1});
  fr::Value training = g.input("training", fr::boolean, {});
  fr::Variable w = g.variable("w", {}, 0);
  fr::Value errors = fr::abs(w - x);
  fr::Model model{{x},
                  training,
                  fr::mean(errors),
                  w.assign_add(fr::cast(training, fr::f32)),
                  {fr::metrics::mean(x, "x")},
                  {errors}};
  fr::Session session{g, {.strategy = replicas(2)}};
  fr::Trainer trainer{session, model};
};

TEST_F(Training, LogsWeighEachExampleAlikeAndStartAnewEachEpoch) {
  const std::vector<fr::Logs> history =
      trainer.fit(batches_of({10, 20, 60}, 2), {.epochs = 2, .validation = batches_of({4}, 1)});
  EXPECT_EQ(history, (std::vector<fr::Logs>{
                         {{"loss", 89.0 / 3}, {"x", 30}, {"val_loss", 2}, {"val_x", 4}},
                         {{"loss", 83.0 / 3}, {"x", 30}, {"val_loss", 0}, {"val_x", 4}}}));
  EXPECT_TRUE(near(trainer.predict(batches_of({1, 2, 7}, 2))[0], {3, 2, 3}));
}

TEST_F(Training, EndsAtItsFirstLimitOrWhenACallbackSaysSo) {
  const Dataset three = batches_of({1, 2, 3}, 1);
  std::vector<std::optional<std::int64_t>> totals;
  const fr::Callback note{
      .on_begin = [&](fr::Progress& progress) { totals.push_back(progress.total_steps); }};
  EXPECT_EQ(trainer.fit(three, {.callbacks = {note}}).size(), 1);
  EXPECT_EQ(trainer.fit(three, {.steps = 7, .callbacks = {note}}).size(), 3);
  EXPECT_EQ(trainer.fit(three, {.epochs = 2, .steps = 7, .callbacks = {note}}).size(), 2);
  EXPECT_TRUE(near(session.get(w), {16}));
  trainer.fit(three.repeat(), {.callbacks = {note, {.on_step = [](fr::Progress& progress) {
                                               progress.stop = progress.step == 4;
                                             }}}});
  EXPECT_TRUE(near(session.get(w), {20}));
  EXPECT_EQ(totals, (decltype(totals){3, 7, 6, std::nullopt}));
}

TEST_F(Training, StopsEarlyAndGoesBackToTheBestEpoch) {
  fr::FitOptions options{.epochs = 20,
                         .validation = batches_of({3}, 1),
                         .callbacks = {fr::early_stopping({.patience = 2})}};
  EXPECT_EQ(trainer.fit(batches_of({0}, 1), options).size(), 5);
  EXPECT_TRUE(near(session.get(w), {3}));
  options.callbacks = {
      fr::early_stopping({.maximize = true, .min_delta = 1.5, .restore_best = false})};
  EXPECT_EQ(trainer.fit(batches_of({0}, 1), options).size(), 2);
  EXPECT_TRUE(near(session.get(w), {5}));
}

TEST_F(Training, ACallbackMayEvaluateWithoutDisturbingTheEpoch) {
  const fr::Callback peek{.on_step = [&](fr::Progress&) {
    EXPECT_EQ(trainer.evaluate(batches_of({100}, 1)).at("x"), 100);
  }};
  EXPECT_EQ(trainer.fit(batches_of({1, 2, 6}, 1), {.callbacks = {peek}})[0].at("x"), 3);
}

TEST_F(Training, SkippedStepsAreLogged) {
  const auto precision = fr::mixed_precision(g, fr::f16, {.initial = 1});
  model.loss = fr::mean(fr::square(w - x));
  model.train = fr::Sgd().minimize(model.loss);
  for (const fr::Logs& logs :
       fr::Trainer(session, model).fit(batches_of({1, NAN, NAN}, 1), {.epochs = 2}))
    EXPECT_EQ(logs.at("skipped_steps"), 2);
}

TEST_F(Training, BadModelsDataAndLossesAreErrors) {
  EXPECT_TRUE(fails_with([&] { trainer.fit(batches_of({1, NAN}, 1)); },
                         {"step 2 failed", "the loss is nan", "check_nans"}));
  EXPECT_TRUE(fails_with([&] { trainer.fit(batches_of({}, 1), {.steps = 5}); }, {"no batches"}));
  EXPECT_TRUE(
      fails_with([&] { trainer.evaluate(Dataset::from_tensors({noise({2, 2}), noise({2})})); },
                 {"2 columns", "1 inputs"}));
  EXPECT_TRUE(
      fails_with([&] { trainer.fit(batches_of({1}, 1), {.callbacks = {fr::early_stopping()}}); },
                 {"\"val_loss\"", "the logs have: loss x"}));
  EXPECT_TRUE(fails_with([&] { fr::Trainer(session, {.inputs = {x}}).fit(batches_of({1}, 1)); },
                         {"a loss and a train op"}));
}

}  // namespace
