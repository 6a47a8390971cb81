// A fit that stops and resumes, against one that never stopped.
#include <csignal>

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
           std::optional<std::int64_t> steps = {}) {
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
           {.epochs = 12,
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

TEST(Resuming, GoesOnWithinAnEpochWhenItIsGivenMoreSteps) {
  const TemporaryFolder whole;
  const TemporaryFolder extended;
  fit(extended.path(), {}, 2);
  EXPECT_EQ(fit(extended.path(), {}, 4).logs, fit(whole.path(), {}, 4).logs);
}

}  // namespace
