// Inception-v3 in a loop over the frames of a video. Small frames keep these quick.
#include "examples/models/inception.h"
#include "tests/scenarios/scenario.h"

namespace {

constexpr std::int64_t kSide = 107;

fr::Value logits_of_frames(const fr::Value& clip, bool training, const fr::ScanOptions& options) {
  return fr::map_fn(
      [&](const fr::Value& frame) { return examples::inception_v3(frame, 10, training, 0); }, clip,
      options);
}

/// Not counting the frames, which a GPU holds a copy of.
double peak_of(fr::Session& session, const fr::Value& clip, std::int64_t frames,
               const fr::Op& target) {
  session.reset_peak_memory();
  const fr::Tensor fed = noise({frames, 1, kSide, kSide, 3});
  session.run({}, {{clip, fed}}, {target});
  return static_cast<double>(session.memory().peak -
                             (fr::gpu_count() > 0 ? fed.bytes().size() : 0));
}

TEST_P(Scenario, InferenceOverAVideoTakesNoMoreMemoryForMoreFrames) {
  const fr::Value clip = g.input("clip", fr::f32, {-1, 1, kSide, kSide, 3}, {.split_axis = 1});
  const fr::Value logits = logits_of_frames(clip, false, {.parallel_iterations = parallel()});
  fr::Session session = session_for(g);
  session.get(g.variables().front());
  const double few = peak_of(session, clip, 10, logits);
  EXPECT_LT(peak_of(session, clip, 200, logits), 1.1 * few);
}

TEST_P(Scenario, TrainingOverAVideoWithRecomputeKeepsOneFramesActivations) {
  const fr::Value clip = g.input("clip", fr::f32, {-1, 1, kSide, kSide, 3}, {.split_axis = 1});
  const fr::Value logits =
      logits_of_frames(clip, true, {.parallel_iterations = parallel(), .recompute = true});
  const fr::Op train = fr::Sgd().minimize(fr::mean(fr::square(logits)));
  fr::Session session = session_for(g);
  session.get(g.variables().front());
  const double few = peak_of(session, clip, 2, train);
  EXPECT_LT(peak_of(session, clip, 32, train), 1.3 * few);
}

TEST_P(Scenario, RecomputingAVideosFramesGivesTheSameGradientsAndUpdatesOnce) {
  const fr::Tensor frames = noise({3, 1, kSide, kSide, 3});
  std::vector<fr::Tensor> kept;
  for (const bool recompute : {false, true}) {
    g = fr::Graph();
    const fr::Value logits = logits_of_frames(
        g.constant(frames), true, {.parallel_iterations = parallel(), .recompute = recompute});
    const fr::Variables variables = g.variables();
    const fr::Op train = fr::Sgd({.learning_rate = 1}).minimize(fr::mean(fr::square(logits)));
    // The bits are to be the same, and a product after the loop would add up in another order.
    fr::SessionOptions in_order = options();
    in_order.passes.batch_products = false;
    fr::Session session(g, in_order);
    const fr::Value first = fr::conv2d(g.constant(frames.reshaped({3, kSide, kSide, 3})),
                                       g.constant(session.get(variables[0])),
                                       {.strides = 2, .padding = fr::Padding::valid});
    const fr::Value moving_mean =
        fr::matmul(g.constant(floats({0.081F, 0.09F, 0.1F})), fr::mean(first, {1, 2}));
    EXPECT_TRUE(near(session.get(named("Conv2d_1a_3x3/bn/moving_mean")), Numbers(32, 0), 0));
    const fr::Tensor expected = session.run({moving_mean}, {}, {train})[0];
    EXPECT_TRUE(near(session.get(named("Conv2d_1a_3x3/bn/moving_mean")), numbers(expected), 1e-7));
    for (std::size_t i = 0; i < variables.size(); ++i) {
      if (!recompute) kept.push_back(session.get(variables[i]));
      ASSERT_TRUE(near(session.get(variables[i]), numbers(kept[i]), 0)) << variables[i].name();
    }
  }
}

}  // namespace
