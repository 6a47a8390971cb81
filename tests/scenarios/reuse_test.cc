// Reusing batch norm, and the scopes that share variables.
#include "tests/scenarios/scenario.h"

namespace {

fr::Value shared_norm(const fr::Value& x, const fr::nn::Training& training,
                      fr::nn::BatchNormOptions options = {}) {
  const auto sharing = x.graph().scope("", fr::Reuse::automatic);
  options.name = "norm";
  return fr::nn::batch_norm(x, training, options);
}

fr::nn::Recurrent predict_frame(const fr::Value& frame, const fr::Values& state) {
  const fr::Value code =
      fr::relu(fr::nn::batch_norm(fr::nn::conv2d(frame, 4, 3, {.name = "encoder", .strides = 2}),
                                  true, {.name = "encoder_norm"}));
  const fr::nn::Recurrent memory = fr::nn::conv_lstm_cell(code, state, 3, {.name = "cell"});
  const fr::Value image =
      fr::nn::conv2d_transpose(memory.output, 1, 3, {.name = "decoder", .strides = 2});
  return {fr::nn::batch_norm(image, true, {.name = "decoder_norm"}), memory.state};
}

fr::Value predict_unrolled(const fr::Value& clip, fr::Values state) {
  fr::Values outputs;
  for (int t = 0; t < clip.shape()[0]; ++t) {
    const auto scope = clip.graph().scope("", t > 0);
    const fr::nn::Recurrent step = predict_frame(fr::gather(clip, t), state);
    outputs.push_back(step.output);
    state = step.state;
  }
  return fr::stack(outputs);
}

TEST_P(Scenario, AnEncoderAndDecoderAreSharedAcrossAConvolutionalLstmsSteps) {
  for (const std::int64_t steps : {1, 3, 10}) {
    std::vector<fr::Tensor> unrolled;
    for (const bool in_loop : {false, true}) {
      g = fr::Graph();
      const fr::Value clip = batch(noise({steps, 2, 6, 6, 1}), 1);
      const fr::Values state(2, fr::zeros(g, {2, 3, 3, 5}));
      const fr::Value frames =
          in_loop ? fr::nn::dynamic_rnn(predict_frame, clip, state,
                                        {.time_major = true, .parallel_iterations = parallel()})
                        .output
                  : predict_unrolled(clip, state);
      const fr::Variables variables = g.variables();
      ASSERT_EQ(variables.size(), 14);
      ASSERT_EQ(g.updates().size(), 2);
      const fr::Op train =
          fr::Sgd({.learning_rate = 0.1}).minimize(fr::mean(fr::square(frames - clip)));
      fr::Session session = session_for(g);
      session.run({}, {}, {train});
      for (std::size_t i = 0; i < variables.size(); ++i) {
        if (!in_loop) unrolled.push_back(session.get(variables[i]));
        EXPECT_TRUE(near(session.get(variables[i]), numbers(unrolled[i]), 1e-5))
            << variables[i].name();
      }
      EXPECT_NE(numbers(statistics(session, "decoder_norm")), (Numbers{0, 1}));
    }
  }
}

TEST_P(Scenario, ALayerUsedTwiceUpdatesInOrderOrOnceFromPooledMoments) {
  for (const auto& [update, once, twice] :
       {std::tuple{fr::nn::NormUpdate::each_call, Numbers{0.88, 1.79}, Numbers{1.5928, 2.4299}},
        {fr::nn::NormUpdate::pooled, {0.45, 2.066667}, {0.855, 3.026667}}}) {
    for (const bool in_loop : {false, true}) {
      g = fr::Graph();
      const fr::Value batches = batch(fr::Tensor({1.0F, 3.0F, 5.0F, 9.0F}, {2, 2, 1}), 1);
      const auto norm = [options = fr::nn::BatchNormOptions{.update = update}](const fr::Value& x) {
        return shared_norm(x, true, options);
      };
      if (in_loop) fr::map_fn(norm, batches, {.parallel_iterations = parallel()});
      for (int i = 0; i < 2 && !in_loop; ++i) norm(fr::gather(batches, i));
      ASSERT_EQ(g.updates().size(), 1);
      fr::Session session = session_for(g);
      session.run({}, {}, g.updates());
      EXPECT_TRUE(near(statistics(session, "norm"), once, kStated));
      session.run({}, {}, g.updates());
      EXPECT_TRUE(near(statistics(session, "norm"), twice, kStated));
      EXPECT_EQ(session.plans_made(), 1);
    }
  }
}

TEST_P(Scenario, StreamsShareGammaAndBetaAndKeepTheirOwnStatistics) {
  fr::nn::batch_norm(batch(column({1, 3})), true, {.name = "norm", .statistics = "real"});
  const auto reusing = g.scope("", fr::Reuse::yes);
  fr::nn::batch_norm(batch(column({5, 9})), true, {.name = "norm", .statistics = "fake"});
  EXPECT_EQ(g.trainable_variables().size(), 2);
  EXPECT_EQ(g.updates().size(), 1);
  fr::Session session = session_for(g);
  session.run({}, {}, g.updates());
  EXPECT_TRUE(near(statistics(session, "norm/real"), {0.2, 1.1}));
  EXPECT_TRUE(near(statistics(session, "norm/fake"), {0.7, 1.7}));
}

TEST_P(Scenario, TrainingIsABoolAFedValueOrTheUsersOwnBranch) {
  for (const std::string_view form : {"bool", "value", "cond"}) {
    g = fr::Graph();
    const fr::Value x = batch(column({1, 3}));
    const fr::Value training = g.input("training", fr::boolean, {});
    const auto norm = [&](bool fixed) {
      if (form == "cond")
        return fr::cond(
            training, [&] { return shared_norm(x, true); }, [&] { return shared_norm(x, false); });
      return form == "bool" ? shared_norm(x, fixed) : shared_norm(x, training);
    };
    const fr::Value y = norm(true);
    const fr::Op train = fr::Sgd({.learning_rate = 0}).minimize(fr::mean(y));
    const fr::Value inferred = form == "bool" ? norm(false) : y;
    fr::Session session = session_for(g);
    session.run({}, {{training, true}}, {train});
    EXPECT_TRUE(
        near(session.run({inferred}, {{training, false}})[0], {0.762424, 2.668483}, kStated))
        << form;
    if (form != "bool") session.run({}, {{training, false}}, {train});
    EXPECT_TRUE(near(statistics(session, "norm"), {0.2, 1.1})) << form;
  }
}

TEST_P(Scenario, ValidationDataLeavesTheStatisticsAlone) {
  const fr::Value training = g.input("training", fr::boolean, {});
  const fr::Value x = g.input("x", fr::f32, {-1, 1});
  const fr::Value held_out = g.input("held_out", fr::f32, {-1, 1});
  const auto loss_of = [&](const fr::Value& input) {
    return fr::mean(
        fr::square(loop(1, input, [&](const fr::Value& h) { return shared_norm(h, training); })));
  };
  const fr::Value loss = loss_of(x);
  const fr::Value validation = loss_of(held_out);
  const fr::Op train = fr::Sgd().minimize(loss);
  fr::Session session = session_for(g);
  session.run({loss}, {{x, column({50, 90})}, {training, true}});
  EXPECT_TRUE(near(statistics(session, "norm"), {0, 1}, 0));
  session.run({validation}, {{x, column({1, 3})}, {held_out, column({50, 90})}, {training, true}},
              {train});
  EXPECT_TRUE(near(statistics(session, "norm"), {0.2, 1.1}));
}

TEST_P(Scenario, EachOptimizerUpdatesOnlyTheNormsThatItsLossUses) {
  fr::Ops steps;
  for (const char* name : {"actor", "critic"}) {
    const auto scope = g.scope(name);
    const fr::Value loss = fr::mean(shared_norm(batch(column({1, 3})), true));
    steps.push_back(fr::Adam().minimize(loss, g.trainable_variables(name)));
  }
  EXPECT_EQ(g.updates().size(), 2);
  EXPECT_EQ(g.updates("critic").size(), 1);
  fr::Session session = session_for(g);
  session.run({}, {}, {steps[1]});
  EXPECT_TRUE(near(statistics(session, "actor/norm"), {0, 1}, 0));
  session.run({}, {}, {steps[0]});
  session.run({}, {}, g.updates("critic"));
  EXPECT_TRUE(near(statistics(session, "actor/norm"), {0.2, 1.1}));
  EXPECT_TRUE(near(statistics(session, "critic/norm"), {0.38, 1.19}));
}

TEST_P(Scenario, ALayerCanUpdateInPlaceOnEveryCall) {
  const fr::Value y =
      shared_norm(batch(column({1, 3})), true, {.update = fr::nn::NormUpdate::in_place});
  const fr::Op train = fr::Sgd().minimize(fr::mean(y));
  EXPECT_TRUE(g.updates().empty());
  fr::Session session = session_for(g);
  session.run({y});
  EXPECT_TRUE(near(statistics(session, "norm"), {0.2, 1.1}));
  session.run({}, {}, {train});
  EXPECT_TRUE(near(statistics(session, "norm"), {0.38, 1.19}));
}

TEST_P(Scenario, AFrozenNormUsesItsStoredStatisticsAndUpdatesNothing) {
  const fr::Value x = batch(column({1, 3}));
  shared_norm(x, true);
  const fr::Variable w = g.variable("w", {}, fr::init::ones());
  const fr::Value y = shared_norm(x * w, true, {.frozen = true});
  const fr::Op train = fr::Sgd({.learning_rate = 1}).minimize(fr::mean(y));
  fr::Session session = session_for(g);
  session.run({}, {}, g.updates());
  EXPECT_TRUE(near(session.run({y}, {}, {train})[0], {0.762424, 2.668483}, kStated));
  EXPECT_TRUE(near(statistics(session, "norm"), {0.2, 1.1}));
  EXPECT_TRUE(near(session.get(named("norm/gamma")), {1}, 0));
  EXPECT_TRUE(near(session.get(named("norm/beta")), {0}, 0));
  EXPECT_TRUE(near(session.get(w), {1 - 1.906059}, kStated));  // the gradient is 2 / sqrt(1.101)
}

TEST_P(Scenario, ScopesCreateReuseOrDoEitherAndSayWhatIsWrong) {
  const fr::Value x = g.constant(noise({2, 3}));
  const auto layer = [&](fr::Reuse reuse, const std::string& name, int units) {
    const auto scope = g.scope("net", reuse);
    const auto inner = g.scope("inner");
    return fr::nn::dense(x, units, {.name = name, .bias = false});
  };
  layer(fr::Reuse::no, "hidden", 4);
  layer(fr::Reuse::yes, "hidden", 4);
  layer(fr::Reuse::automatic, "hidden", 4);
  const fr::Value y = layer(fr::Reuse::automatic, "output", 1);
  EXPECT_EQ(g.variables().size(), 2);
  EXPECT_TRUE(fails_with([&] { layer(fr::Reuse::no, "hidden", 4); },
                         {"\"net/inner/hidden/kernel\" already exists", "Reuse::yes"}));
  EXPECT_TRUE(fails_with([&] { layer(fr::Reuse::yes, "hiden", 4); },
                         {"no \"net/inner/hiden/kernel\" to reuse",
                          "nearest names are \"net/inner/hidden/kernel\" f32[3, 4]"}));
  EXPECT_TRUE(
      fails_with([&] { layer(fr::Reuse::yes, "hidden", 1); },
                 {"as f32[3, 1]: it is f32[3, 4]", "\"net/inner/output/kernel\" f32[3, 1]"}));
  EXPECT_TRUE(fails_with([&] { layer(fr::Reuse::yes, "", 4); },
                         {"dense in \"net/inner\"", "name the layer", "net/inner/hidden/kernel"}));

  const auto reusing = g.scope("net", fr::Reuse::yes);
  const fr::Op train = fr::Adam().minimize(fr::mean(y));
  fr::Session session = session_for(g);
  session.run({}, {}, {train});
  EXPECT_TRUE(near(session.get(named("adam/net/inner/output/kernel/momentum")),
                   numbers(evaluate(fr::mean(x, 0) * 0.1))));
}

TEST_P(Scenario, TowersShareVariablesAndRunTheirNormsOnTheirOwnDevices) {
  const fr::Value training = g.input("training", fr::boolean, {});
  fr::Values losses;
  for (const int tower : {0, 1}) {
    const auto placed = g.device(device(tower));
    const fr::Value x = g.constant(tower == 0 ? column({1, 3}) : column({5, 9}));
    losses.push_back(fr::mean(
        fr::square(loop(1, x, [&](const fr::Value& h) { return shared_norm(h, training); }))));
  }
  EXPECT_EQ(g.variables().size(), 4);
  EXPECT_EQ(losses[1].device(), device(1));
  const fr::Op train = fr::Sgd().minimize(losses[0] + losses[1]);
  {
    fr::Session session = session_for(g);
    session.run({}, {{training, true}}, {train});
    EXPECT_TRUE(near(statistics(session, "norm"), {0.88, 1.79}));
  }
  if (is_mirrored()) return;  // which puts every node on every replica
  // Each device has its own memory, so one that allocates nothing has run nothing.
  const auto on_tower = g.device(device(1));
  const fr::Values slopes = fr::gradients(losses[1], g.trainable_variables());
  const fr::Value again =
      shared_norm(batch(column({5, 9})), training, {.update = fr::nn::NormUpdate::in_place});
  fr::Session session = session_for(g, device(2));
  session.get(named("norm/gamma"));
  session.reset_peak_memory();
  const std::size_t variables = session.memory(device(0)).in_use;
  session.run({slopes[0], slopes[1], again}, {{training, true}});
  const std::size_t new_statistics = fr::gpu_count() > 0 ? 8 : 0;  // a GPU is sent a copy
  EXPECT_EQ(session.memory(device(0)).peak, variables + new_statistics);
  EXPECT_GT(session.memory(device(1)).peak, 0);
  EXPECT_EQ(session.memory(device(2)).peak, 0);
}

TEST_P(Scenario, AMovingAverageCanBeColocatedWithItsVariable) {
  const auto placed = g.device(device(1));
  const fr::Variable w = g.variable("w", {}, fr::init::constant(3));
  const auto elsewhere = g.device(device(2));
  const auto beside = g.colocate_with(w);
  const fr::Variable average = g.variable("average", {}, fr::init::ones(), {.trainable = false});
  const fr::Value update = average.assign_sub((average - w) * 0.25);
  EXPECT_EQ(average.device(), device(1));
  fr::Session session = session_for(g);
  EXPECT_TRUE(near(session.run({update})[0], {1.5}));
  if (is_mirrored()) return;
  EXPECT_GT(session.memory(device(1)).peak, 0);
  EXPECT_EQ(session.memory(device(0)).peak + session.memory(device(2)).peak, 0);
}

}  // namespace
