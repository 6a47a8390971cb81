// Resuming a fit on data that is batched differently or has changed, and from format 1.
#include <atomic>
#include <csignal>
#include <filesystem>
#include <numeric>
#include <random>

#include "tests/support.h"

namespace {

using fr::data::Dataset;
using fr::data::Element;

Dataset ids_up_to(std::int64_t count) {
  return Dataset::generate([](std::int64_t i) { return Element{i}; }, count);
}

class ChangedData : public testing::Test {
 protected:
  struct Ending {
    Numbers seen;
    Numbers line;
    fr::Logs logs;
  };

  /// Builds everything anew, as another process would. The fixtures are of this model.
  Ending fit(const Dataset& batches, fr::FitOptions options = {}, bool new_data = false) const {
    fr::Graph g;
    const fr::Value ids = g.input("ids", fr::i64, {-1});
    const fr::Value x = fr::expand_dims(fr::cast(ids, fr::f32), 1) / 12;
    const fr::Variable seen = g.variable("seen", {12}, 0, {.dtype = fr::i64});
    const fr::Value loss = fr::mean(
        fr::square(fr::nn::dense(x, 1, {.name = "line", .kernel_initializer = 0.5F}) - (3 * x)));
    const fr::Op step = fr::Adam({.learning_rate = 0.1}).minimize(loss);
    const fr::Op train = fr::group({step, seen.assign(fr::scatter_add(seen, ids, 1))});
    fr::Metrics metrics;
    if (adds_metric) metrics.push_back(fr::metrics::mean(x, "x"));
    metrics.push_back(fr::metrics::mean(ids, "id"));
    fr::Session session(g);
    options.checkpoints = {{.folder = folder.path() + "/" + run, .new_data = new_data}};
    const std::vector<fr::Logs> history =
        fr::Trainer(session, {.inputs = {ids}, .loss = loss, .train = train, .metrics = metrics})
            .fit(batches, options);
    const fr::Variables line = g.variables("line");
    return {numbers(session.get(seen)),
            {session.get(line[0]).item<double>(), session.get(line[1]).item<double>()},
            history.empty() ? fr::Logs() : history.back()};
  }

  void start_from(const std::string& fixture, const std::string& name) {
    run = name;
    std::filesystem::create_directory(folder.path() + "/" + run);
    folder.write(run + "/step-000000009.safetensors",
                 contents_of(FRESHET_SOURCE_DIR "/tests/runtime/fixtures/" + fixture));
  }

  TemporaryFolder folder;
  std::string run = "run";
  bool adds_metric = false;
};

TEST_F(ChangedData, AnotherBatchSizeStillShowsEachExampleOnce) {
  const auto same = [](Element element) { return element; };
  const Dataset stream([](std::uint64_t) { return ids_up_to(12).iterate(); });
  const std::vector<std::function<Dataset(std::int64_t)>> recipes{
      [](std::int64_t size) { return ids_up_to(12).batch(size); },
      [&](std::int64_t size) {
        return ids_up_to(12).shuffle(1).map(same).batch(size).map(same).prefetch();
      },
      [](std::int64_t size) { return ids_up_to(20).take(12).shuffle(3, 4).padded_batch(size); },
      [&](std::int64_t size) { return stream.shuffle(1, 5).batch(size); }};
  for (std::size_t i = 0; i < recipes.size(); ++i) {
    for (const std::int64_t size : {1, 4, 5, 20}) {
      run = std::to_string((100 * i) + size);
      fit(recipes[i](2), {.steps = 3});
      const Ending ending = fit(recipes[i](size));
      EXPECT_EQ(ending.seen, Numbers(12, 1)) << run;
      EXPECT_EQ(ending.logs.at("id"), 5.5) << run;
    }
  }
}

TEST_F(ChangedData, SoItDoesInALaterRoundOfARepeat) {
  fit(ids_up_to(12).shuffle(1).batch(5).repeat(3), {.steps = 4});
  std::optional<std::int64_t> total;
  const fr::Callback note{
      .on_begin = [&](fr::Progress& progress) { total = progress.total_steps; }};
  EXPECT_EQ(fit(ids_up_to(12).shuffle(1).batch(4).repeat(3), {.callbacks = {note}}).seen,
            Numbers(12, 3));
  EXPECT_EQ(total, 4 + 2 + 3);
}

TEST_F(ChangedData, AnyOtherChangeWithinAnEpochIsAnErrorWithAWayOut) {
  std::vector<std::int64_t> rows(12);
  std::iota(rows.begin(), rows.end(), 0);
  const Dataset tensor = Dataset::from_tensors({rows});
  std::swap(rows[0], rows[11]);
  const auto backwards = [](const Element& element) {
    return Element{11 - element[0].item<std::int64_t>()};
  };
  const Dataset all = ids_up_to(12);
  int number = 0;
  for (const auto& [before, after] : std::vector<std::pair<Dataset, Dataset>>{
           {all.shuffle(1).batch(2), all.shuffle(2).batch(2)},
           {all.batch(2), all.shuffle(1).batch(2)},
           {all.shuffle(1, 3).batch(2), all.shuffle(1, 4).batch(2)},
           {all.shuffle(1).batch(2), ids_up_to(11).shuffle(1).batch(2)},
           {all.batch(2), all.skip(1).batch(2)},
           {all.batch(2), all.map(backwards).batch(2)},
           {all.batch(2).shuffle(1), all.batch(3).shuffle(1)},
           {tensor.batch(2), Dataset::from_tensors({rows}).batch(2)}}) {
    run = std::to_string(number++);
    fit(before, {.steps = 3});
    EXPECT_TRUE(fails_with([&, &data = after] { fit(data); },
                           {"the data or its order has changed", "new_data"}))
        << run;
  }
  const Ending again = fit(all.batch(2), {}, true);
  EXPECT_EQ(again.seen, (Numbers{2, 2, 2, 2, 2, 2, 1, 1, 1, 1, 1, 1}));
  // Between epochs, nothing can be missed.
  EXPECT_EQ(fit(ids_up_to(6).shuffle(9).batch(4), {.epochs = 2}).seen,
            (Numbers{3, 3, 3, 3, 3, 3, 1, 1, 1, 1, 1, 1}));
}

TEST_F(ChangedData, ADatasetWithRandomNumbersOfItsOwnStillResumes) {
  std::mt19937 random(1);
  const Dataset noisy = ids_up_to(12).map(
      [&](const Element&) { return Element{static_cast<std::int64_t>(random() % 12)}; });
  fit(noisy.batch(2), {.steps = 3});
  const Numbers seen = fit(noisy.batch(2)).seen;
  EXPECT_EQ(std::accumulate(seen.begin(), seen.end(), 0.0), 12);
}

TEST_F(ChangedData, ResumingLoadsOnlyWhatItUses) {
  std::atomic<int> loads = 0;
  const auto load = [&](std::int64_t i) {
    ++loads;
    return Element{i % 12};
  };
  const Dataset many = Dataset::generate(load, 20'000);
  const Dataset endless = Dataset::generate(load);
  for (const Dataset& batches :
       {many.batch(2), many.shuffle(1).split(0.1).first.shuffle(2).padded_batch(2),
        many.take(100).shuffle(1).batch(2).repeat(),
        many.shard(3, 1).repeat().shuffle(1, 50).batch(2),
        endless.skip(5).shuffle(1, 100).batch(2)}) {
    run += "x";
    fit(batches, {.steps = 3000});
    loads = 0;
    fit(batches, {.steps = 3001});
    EXPECT_EQ(loads, 2 + 1) << run;  // the batch, and the example before it to compare
  }
}

TEST_F(ChangedData, WhatWasLearnedBeforeTheDataFailedIsSaved) {
  bool is_broken = true;
  const Dataset batches = ids_up_to(12)
                              .map([&](Element element) {
                                if (is_broken && element[0].item<int>() == 7)
                                  throw std::runtime_error("unreadable");
                                return element;
                              })
                              .batch(2);
  EXPECT_TRUE(fails_with([&] { fit(batches); }, {"unreadable"}));
  EXPECT_EQ(fr::Checkpoints(folder.path() + "/run").read()->metadata.at("fit.step"), "3");
  is_broken = false;
  EXPECT_EQ(fit(batches).seen, Numbers(12, 1));
}

TEST_F(ChangedData, AMetricCanBeAddedBeforeTheOthers) {
  fit(ids_up_to(12).batch(2), {.steps = 3});
  adds_metric = true;
  const fr::Logs logs = fit(ids_up_to(12).batch(2)).logs;
  EXPECT_EQ(logs.at("id"), 5.5);
  EXPECT_NEAR(logs.at("x"), 8.5 / 12, 1e-6);
}

using CpuFixtures = ChangedData;

/// Both are from step 9 of 12. The figures are those of an unbroken fit by the first release.
TEST_F(CpuFixtures, AFitInFormat1GoesOnAsItWouldHave) {
  for (const std::string fixture :
       {"version1_fit.safetensors", "version1_fit_with_position.safetensors"}) {
    start_from(fixture, fixture + " as it was");
    const Ending ending = fit(ids_up_to(12).shuffle(1).batch(2), {.epochs = 2});
    EXPECT_EQ(ending.seen, Numbers(12, 2));
    EXPECT_TRUE(near(ending.line, {1.41527557, 0.889199734}));
    EXPECT_NEAR(ending.logs.at("loss"), 0.378353715, 1e-6);
    EXPECT_EQ(ending.logs.at("id"), 5.5);

    start_from(fixture, fixture + " changed");
    adds_metric = true;
    EXPECT_EQ(fit(ids_up_to(12).shuffle(1).batch(4), {.epochs = 2}).seen, Numbers(12, 2));
    adds_metric = false;
  }
}

TEST_F(ChangedData, AStreamStartsOnlyOnceAndMustStartAsItDid) {
  std::optional<fr::data::Iterator> file;
  const Dataset pipe([&](std::uint64_t) { return *file; });
  const auto open = [&](const Dataset& rows) {
    file = [next = std::make_shared<fr::data::Iterator>(rows.iterate())] { return (*next)(); };
  };
  open(ids_up_to(12));
  fit(pipe.batch(2), {.steps = 2});
  open(ids_up_to(12).shuffle(5));
  EXPECT_TRUE(fails_with([&] { fit(pipe.batch(2)); }, {"the data or its order has changed"}));
  open(ids_up_to(12));
  EXPECT_EQ(fit(pipe.batch(2)).seen, Numbers(12, 1));
}

TEST_F(ChangedData, ThatNoEpochIsLeftForIsAnError) {
  const Dataset endless = ids_up_to(12).repeat().batch(2);
  fit(endless.take(3));
  EXPECT_TRUE(fails_with([&] { fit(endless.take(6)); }, {"all its epochs", "steps"}));
}

TEST_F(ChangedData, PartsOfARepeatAreNoValidation) {
  const Dataset all = ids_up_to(12).repeat(2).shuffle(1);
  EXPECT_TRUE(fails_with([&] { fit(all.skip(3).batch(2), {.validation = all.take(3).batch(2)}); },
                         {"split it before repeat"}));
}

TEST_F(ChangedData, WhatTheEndChangesIsSavedAndStaysUntilAnotherStep) {
  const fr::Callback finish{.on_end = [](fr::Progress& progress) {
    progress.saved.metadata["threshold"] = "0.7";
    progress.session.set(progress.model.loss.graph().variables("line")[1], floats({42}));
  }};
  const Dataset batches = ids_up_to(12).batch(2);
  fit(batches, {.steps = 3, .callbacks = {finish}});
  EXPECT_EQ(fit(batches, {.epochs = 0}).line[1], 42);
  const fr::TensorFile saved = *fr::Checkpoints(folder.path() + "/run").read();
  EXPECT_EQ(saved.metadata.at("threshold"), "0.7");
  EXPECT_TRUE(near(saved.tensors.at("line/bias"), {42}));
  const fr::Callback look{.on_begin = [](fr::Progress& progress) {
    EXPECT_FALSE(progress.saved.metadata.contains("threshold"));
  }};
  const Numbers extended = fit(batches, {.callbacks = {look}}).line;
  run = "whole";
  EXPECT_EQ(extended, fit(batches).line);
}

TEST_F(ChangedData, AResumedRunReplacesWhatItSavedElsewhereButNoOtherRunDoes) {
  const std::string best = folder.path() + "/best";
  std::int64_t crash = 6;
  const fr::Callback save{.on_step = [&](fr::Progress& progress) {
    if (progress.step == crash) throw std::runtime_error("crash");
    fr::Checkpoints(best, 1).save(progress.session, progress.step);
  }};
  const Dataset batches = ids_up_to(12).batch(2);
  fit(batches, {.steps = 2, .callbacks = {save}});
  EXPECT_THROW(fit(batches, {.callbacks = {save}}), std::runtime_error);
  crash = 0;
  EXPECT_EQ(fit(batches, {.callbacks = {save}}).seen, Numbers(12, 1));
  run = "twin";
  fit(batches, {.steps = 2});
  EXPECT_TRUE(fails_with([&] { fit(batches, {.callbacks = {save}}); }, {"from another run"}));

  fr::Graph g;
  g.variable("seen", {12}, 0, {.dtype = fr::i64});
  const auto branch = [&] {
    fr::Session session(g);
    fr::Checkpoints(best).restore(session);
    fr::Checkpoints(folder.path() + "/tuned").save(session, 2);
  };
  branch();
  EXPECT_TRUE(fails_with(branch, {"from another run"}));
}

TEST_F(ChangedData, AStopOutlastsASignal) {
  const fr::Callback stop{.on_step = [](fr::Progress& progress) {
    if (progress.step != 2) return;
    progress.stop = true;
    std::raise(SIGINT);
  }};
  EXPECT_THROW(fit(ids_up_to(12).batch(2), {.callbacks = {stop}}), fr::Interrupted);
  EXPECT_EQ(fit(ids_up_to(12).batch(2)).seen, (Numbers{1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0}));
}

}  // namespace
