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

TEST_F(Training, EarlyStoppingKnowsWhichWayIsBetterOrAsks) {
  // It is right only while w is 2 or 3.
  model.metrics.push_back(fr::metrics::accuracy(fr::cast(x, fr::i32),
                                                fr::cast(fr::abs(w - 2.5 + (0 * x)) < 1, fr::i32)));
  fr::Trainer judged(session, model);
  const auto fit = [&](const fr::EarlyStopping& options) {
    judged.fit(batches_of({1}, 1), {.epochs = 6,
                                    .validation = batches_of({1}, 1),
                                    .callbacks = {fr::early_stopping(options)}});
  };
  EXPECT_TRUE(fails_with([&] { fit({.monitor = "val_x"}); }, {"whether more", "maximize"}));
  EXPECT_TRUE(fails_with([&] { fit({.monitor = "val_acuracy"}); }, {"cannot monitor", "accuracy"}));
  fit({.monitor = "val_accuracy", .patience = 3});
  EXPECT_TRUE(near(session.get(w), {2}));
}

TEST_F(Training, DataWithNoEndIsRefusedAtOnceWhereNothingElseWouldEndIt) {
  const Dataset three = batches_of({1, 2, 3}, 1);
  const Dataset generated = Dataset::generate([](std::int64_t) { return fr::data::Element{1.0F}; });
  for (const Dataset& endless :
       {three.repeat(), three.repeat().skip(1).prefetch(), generated.batch(2)}) {
    EXPECT_TRUE(fails_with([&] { trainer.fit(three, {.validation = endless}); },
                           {"validation data has no end"}));
    EXPECT_TRUE(fails_with([&] { trainer.fit(endless, {.epochs = 2}); }, {"no end", "steps"}));
    EXPECT_TRUE(fails_with([&] { trainer.fit(endless); }, {"no end"}));
    EXPECT_TRUE(fails_with([&] { trainer.evaluate(endless); }, {"no end"}));
    EXPECT_TRUE(fails_with([&] { trainer.predict(endless); }, {"no end"}));
  }
  EXPECT_TRUE(near(session.get(w), {0}));
  EXPECT_EQ(trainer.evaluate(three.repeat().take(6)).at("x"), 2);
}

TEST_F(Training, AGradientThatIsNotFiniteFailsItsStepAndNamesTheVariable) {
  model.loss = fr::mean(fr::sqrt(fr::square(w - x)));
  model.train = fr::Adam().minimize(model.loss);
  EXPECT_TRUE(fails_with([&] { fr::Trainer(session, model).fit(batches_of({1, 0}, 2)); },
                         {"step 1 failed", "the gradient of \"w\"", "not finite"}));
  EXPECT_TRUE(near(session.get(w), {0}));
}

TEST_F(Training, NoCheckpointHasAWeightThatATrainOpOfOnesOwnBroke) {
  model.train = w.assign(w + fr::sqrt(fr::sum(x)));
  for (const std::vector<float>& rows : {std::vector<float>{4, -1}, {4, -1, 4}}) {
    for (const std::int64_t every_steps : {0, 1}) {
      const TemporaryFolder folder;
      session.set(w, 0);
      EXPECT_TRUE(fails_with(
          [&] {
            fr::Trainer(session, model)
                .fit(batches_of(rows, 1),
                     {.checkpoints = {{.folder = folder.path(), .every_steps = every_steps}}});
          },
          {"the variable \"w\" is not finite"}));
      const auto saved = fr::Checkpoints(folder.path()).read();
      EXPECT_TRUE(every_steps == 0 ? !saved : near(saved->tensors.at("w"), {2}));
      EXPECT_TRUE(
          fails_with([&] { fr::export_weights(session, folder.path() + "/a"); }, {"not finite"}));
    }
  }
}

TEST_F(Training, AnOverflowIsSkippedOnlyIfALowerScaleWouldMendIt) {
  const auto precision = fr::mixed_precision(g, fr::f16, {.initial = 4});
  // The gradient is x.
  model.loss = fr::sum(fr::cast(fr::cast(w, fr::f16) * fr::cast(x, fr::f16), fr::f32));
  model.train = fr::Sgd({.learning_rate = 0}).minimize(model.loss);
  fr::Trainer scaled(session, model);
  EXPECT_EQ(scaled.fit(batches_of({1, 40'000, 40'000, 40'000}, 1))[0].at("skipped_steps"), 2);
  session.set(g.variables("loss_scale")[0], 1024);
  EXPECT_TRUE(fails_with([&] { scaled.fit(batches_of({1, 1e6}, 1)); },
                         {"step 2 failed", "the loss is", "bf16"}));
  EXPECT_TRUE(fails_with([&] { scaled.fit(batches_of({40'000, 40'000}, 2)); },
                         {"step 1 failed", "the gradient of \"w\"", "no loss scale"}));
  EXPECT_TRUE(near(session.get(g.variables("loss_scale")[0]), {512}));
}

TEST(Trainer, TheLossIsThatOfOneBatchOfAllTheExamples) {
  fr::Graph g;
  // One sequence has a token whose loss is 1, and the other three whose loss is 3.
  const fr::Value losses = g.input("losses", fr::f32, {-1, -1});
  const fr::Value mask = fr::cast(losses > 0, fr::f32);
  const fr::Value total = fr::sum(losses * mask);
  const fr::Value decay = fr::sum(fr::square(g.variable("w", {2}, 1)));
  const fr::Value by_example = fr::mean(fr::max(losses, 1));
  const Dataset rows =
      Dataset::from_tensors({fr::Tensor({1.0F, 0.0F, 0.0F, 3.0F, 3.0F, 3.0F}, {2, 3})});
  fr::Session session(g, {.strategy = replicas(2)});
  for (const auto& [loss, expected] : std::vector<std::pair<fr::Value, double>>{
           {total / fr::sum(mask), 2.5},
           {total / fr::maximum(fr::sum(mask), 1), 2.5},
           {fr::divide_no_nan(total, fr::cast(fr::sum(losses > 0), fr::f32)), 2.5},
           {fr::nn::weighted_mean(losses, losses > 0), 2.5},
           {(2 * fr::nn::weighted_mean(losses, mask)) + (0.5 * decay) - by_example, 5 + 1 - 2}}) {
    fr::Trainer trainer(
        session,
        {.inputs = {losses}, .loss = loss, .train = loss, .metrics = {fr::metrics::mean(loss)}});
    for (const std::int64_t size : {1, 2}) {
      const fr::Logs logs{{"loss", expected}, {"mean", expected}};
      EXPECT_EQ(trainer.evaluate(rows.batch(size)), logs);
      EXPECT_EQ(trainer.fit(rows.batch(size))[0], logs);
    }
  }
  const Dataset ragged = Dataset::generate(
      [](std::int64_t i) { return fr::data::Element{i == 0 ? floats({1}) : floats({3, 3, 3})}; },
      2);
  EXPECT_EQ(fr::Trainer(session, {.inputs = {losses}, .loss = fr::mean(losses)})
                .evaluate(ragged.batch(1))
                .at("loss"),
            2.5);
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
