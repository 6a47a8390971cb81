// A fit that stops and resumes, against one that never stopped.
#include <fcntl.h>
#include <sys/file.h>

#include <cmath>
#include <csignal>
#include <filesystem>

#include "tests/support.h"

namespace {

using fr::data::Dataset;

struct Ending {
  std::vector<Numbers> variables;
  fr::Logs logs;
  bool operator==(const Ending&) const = default;
};

/// Builds everything anew, as another process would. An epoch has four steps.
Ending fit(const std::string& folder, const fr::Callback& extra = {},
           std::optional<std::int64_t> steps = {}, std::int64_t epochs = 12) {
  fr::Graph g;
  const auto precision =
      fr::mixed_precision(g, fr::f16, {.initial = 1 << 20, .growth_interval = 3});
  const fr::Value x = g.input("x", fr::f32, {-1, 3});
  const fr::Value y = g.input("y", fr::i32, {-1});
  const fr::Value training = g.input("training", fr::boolean, {});
  const fr::Value h =
      fr::nn::dropout(fr::nn::batch_norm(fr::nn::dense(x, 8), training), 0.3, training);
  const fr::Value logits = fr::nn::dense(h, 2);
  const fr::Value loss = fr::mean(fr::nn::softmax_cross_entropy(logits, y));
  const fr::Model model{{x, y},
                        training,
                        loss,
                        fr::Adam({.learning_rate = 0.1}).minimize(loss),
                        {fr::metrics::accuracy(y, logits)}};
  const auto row = [](std::int64_t i) {
    return fr::data::Element{noise({3}, fr::f32, i), static_cast<int>(i % 2)};
  };
  const auto [train, validation] = Dataset::generate(row, 20).split(0.25);
  fr::Session session(g, {.strategy = replicas(2), .deterministic = true});
  Ending ending;
  const fr::Callback note{.on_epoch = [&](fr::Progress& progress) { ending.logs = progress.logs; }};
  fr::Trainer(session, model)
      .fit(train.shuffle(1).batch(4),
           {.epochs = epochs,
            .steps = steps,
            .validation = validation.batch(5),
            .callbacks = {fr::early_stopping({.patience = 3}), note, extra},
            .checkpoints = {{.folder = folder, .every_steps = 3}}});
  for (const fr::Variable& variable : g.variables())
    ending.variables.push_back(numbers(session.get(variable)));
  return ending;
}

TEST(Resuming, EndsWithTheSameBitsWhereverItFailedOrWasSignalled) {
  const TemporaryFolder whole;
  std::int64_t last = 0;
  const Ending expected =
      fit(whole.path(), {.on_end = [&](fr::Progress& progress) { last = progress.step; }});
  ASSERT_GT(last, 12);
  ASSERT_LT(last, 48);  // it stopped early
  const TemporaryFolder crashed;
  const TemporaryFolder signalled;
  for (const std::int64_t step : {std::int64_t{2}, std::int64_t{4}, std::int64_t{7},
                                  std::int64_t{8}, std::int64_t{13}, last - 1}) {
    const auto at_step = [&](const std::function<void()>& action) {
      return fr::Callback{.on_step = [=](fr::Progress& progress) {
        if (progress.step == step) action();
      }};
    };
    EXPECT_TRUE(fails_with([&] { fit(crashed.path(), at_step([] { throw fr::Error("crash"); })); },
                           {"crash"}));
    EXPECT_TRUE(fails_with(
        [&] {
          fit(signalled.path(), at_step([&] { std::raise(step % 2 == 0 ? SIGINT : SIGTERM); }));
        },
        {"interrupted after step " + std::to_string(step) + ","}));
  }
  EXPECT_EQ(fit(crashed.path()), expected);
  EXPECT_EQ(fit(signalled.path()), expected);
  EXPECT_EQ(fit(whole.path(), {.on_step = [](fr::Progress&) { ADD_FAILURE(); }}).variables,
            expected.variables);
  EXPECT_EQ(std::signal(SIGTERM, SIG_DFL), SIG_DFL);
}

TEST(Resuming, AFitThatIsStoppedAndExtendedEndsAsOneThatWasNot) {
  const TemporaryFolder whole;
  std::int64_t last = 0;
  const Ending expected =
      fit(whole.path(), {.on_end = [&](fr::Progress& progress) { last = progress.step; }});
  const TemporaryFolder by_steps;
  const TemporaryFolder by_epochs;
  const TemporaryFolder by_callback;
  for (std::int64_t step = 1; step < last; ++step) {
    fit(by_steps.path(), {}, step);
    fit(by_callback.path(), {.on_step = [](fr::Progress& progress) { progress.stop = true; }});
    if (step % 4 == 0) fit(by_epochs.path(), {}, {}, step / 4);
  }
  for (const TemporaryFolder* folder : {&by_steps, &by_epochs, &by_callback})
    EXPECT_EQ(fit(folder->path()), expected);
}

/// Each step adds 1 to w. The loss, |w - 2| on the validation data, is least after two steps.
class Phases : public testing::Test {
 protected:
  struct Job {
    explicit Job(const std::string& folder) {
      options.checkpoints = {{.folder = folder}};
      options.callbacks = {fr::early_stopping({.patience = 9})};
    }

    fr::Graph g;
    fr::Value x = g.input("x", fr::f32, {-1});
    fr::Variable w = g.variable("w", {}, 0);
    fr::Value loss = fr::mean(fr::abs(w - x));
    fr::Session session{g};
    fr::Trainer trainer{session,
                        {.inputs = {x},
                         .loss = loss,
                         .train = w.assign_add(1),
                         .metrics = {fr::metrics::mean(x, "x")}}};
    fr::FitOptions options{.epochs = 3,
                           .validation = Dataset::from_tensors({floats({2})}).batch(1)};
  };

  /// Many rows of `value`, of which the third raises a signal the first time that it is made.
  Dataset signalling(float value) {
    return Dataset::generate(
        [this, value](std::int64_t) {
          if (++made == 3) std::raise(SIGTERM);
          return fr::data::Element{value};
        },
        1000);
  }

  const Dataset two_steps = Dataset::from_tensors({floats({10, 20})}).batch(1);
  TemporaryFolder folder;
  int made = 0;
};

TEST_F(Phases, ServingGetsTheBestEpochAndTrainingGoesOnFromTheLast) {
  Job first(folder.path());
  first.trainer.fit(two_steps, first.options);
  Job later(folder.path());
  fr::Checkpoints(folder.path()).restore(later.session);
  EXPECT_TRUE(near(later.session.get(later.w), {2}));
  later.options.epochs = 4;
  later.options.callbacks.push_back(
      {.on_begin = [](fr::Progress& progress) { EXPECT_EQ(progress.logs.at("val_loss"), 4); }});
  EXPECT_EQ(later.trainer.fit(two_steps, later.options).at(0).at("val_loss"), 6);
  EXPECT_TRUE(near(later.session.get(later.w), {2}));
}

TEST_F(Phases, ASignalEndsAValidationAtOnceAndResumingRepeatsIt) {
  Job first(folder.path());
  first.options.validation = signalling(2).batch(1);
  EXPECT_TRUE(fails_with([&] { first.trainer.fit(two_steps, first.options); },
                         {"interrupted after step 2"}));
  EXPECT_EQ(made, 3);
  Job later(folder.path());
  later.options.validation = first.options.validation;
  EXPECT_EQ(later.trainer.fit(two_steps, later.options).at(0),
            (fr::Logs{{"loss", 14.5}, {"x", 15}, {"val_loss", 0}, {"val_x", 2}}));
}

TEST_F(Phases, ASignalEndsTheFillingOfAShuffleAtOnce) {
  Job first(folder.path());
  const Dataset stream([rows = signalling(1)](std::uint64_t) { return rows.iterate(); });
  EXPECT_THROW(first.trainer.fit(stream.shuffle(1, 500).batch(1).prefetch(), first.options),
               fr::Interrupted);
  EXPECT_EQ(made, 3);
  EXPECT_TRUE(fr::Checkpoints(folder.path()).paths().empty());
}

TEST_F(Phases, ACallbackThatASignalCutShortRunsAgain) {
  std::vector<std::int64_t> heard;
  const auto fit = [&] {
    Job run(folder.path());
    run.options.epochs = 1;
    run.options.callbacks.push_back({.on_step = [&](fr::Progress& progress) {
      run.trainer.evaluate(signalling(7).batch(1));
      heard.push_back(progress.step);
    }});
    return run.trainer.fit(two_steps, run.options);
  };
  EXPECT_THROW(fit(), fr::Interrupted);
  EXPECT_EQ(made, 3);
  EXPECT_EQ(fit().at(0).at("x"), 15);
  EXPECT_EQ(heard, (std::vector<std::int64_t>{1, 2}));
}

TEST_F(Phases, ASecondFitInTheSameFolderIsRefusedWhileTheFirstRuns) {
  Job first(folder.path());
  Job second(folder.path() + "/.");
  first.options.callbacks = {{.on_step = [&](fr::Progress&) {
    EXPECT_TRUE(fails_with([&] { second.trainer.fit(two_steps, second.options); },
                           {"another run is using it"}));
    // Another process would take the same lock.
    const int descriptor = open(folder.path().c_str(), O_RDONLY);
    EXPECT_NE(flock(descriptor, LOCK_EX | LOCK_NB), 0);
    close(descriptor);
  }}};
  first.trainer.fit(two_steps, first.options);
  EXPECT_TRUE(near(second.session.get(second.w), {0}));
  second.trainer.fit(two_steps, second.options);
}

TEST_F(Phases, WhatWouldMakeASaveFailDoesSoBeforeTheFirstStep) {
  const std::vector<std::pair<std::function<void(Job&)>, std::string>> cases{
      {[](Job& run) { run.g.variable("caf\xe9", {}, 0); }, "not valid UTF-8"},
      {[](Job& run) { run.options.checkpoints->metadata["class"] = "caf\xe9"; }, "not valid UTF-8"},
      {[](Job& run) { run.options.checkpoints->metadata["fit.step"] = "1"; }, "reserved"},
      {[](Job& run) { run.options.checkpoints->metadata["freshet.x"] = "1"; }, "reserved"},
      {[](Job& run) { run.options.checkpoints->folder = "/proc/self"; }, "cannot write"},
      {[](Job& run) { run.g.variable("broken", {}, NAN); }, "\"broken\" is not finite"},
      {[](Job& run) {
         run.options.callbacks = {
             {.on_begin = [](fr::Progress& progress) { progress.saved.tensors["w"] = 1; }}};
       },
       "the name of the variable"}};
  for (const auto& [spoil, cause] : cases) {
    Job run(folder.path());
    spoil(run);
    EXPECT_TRUE(fails_with([&] { run.trainer.fit(two_steps, run.options); }, {cause}));
    EXPECT_TRUE(near(run.session.get(run.w), {0}));
    EXPECT_TRUE(std::filesystem::is_empty(folder.path()));
  }
}

TEST(Resuming, GoesOnWithinAnEpochWhenItIsGivenMoreSteps) {
  const TemporaryFolder whole;
  const TemporaryFolder extended;
  fit(extended.path(), {}, 2);
  EXPECT_EQ(fit(extended.path(), {}, 4).logs, fit(whole.path(), {}, 4).logs);
}

}  // namespace
