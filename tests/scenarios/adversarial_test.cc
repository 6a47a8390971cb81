// A generative adversarial network: two optimizers, shared layers, and noise that follows the feed.
#include <cmath>

#include "tests/support.h"

namespace {

namespace nn = fr::nn;

fr::Value generator(const fr::Value& count, bool training) {
  const auto scope = count.graph().scope("generator", fr::Reuse::automatic);
  fr::Value h = nn::dense(fr::random_normal(count.graph(), {count, 8}), 64, {.name = "project"});
  h = fr::relu(nn::batch_norm(fr::reshape(h, {-1, 2, 2, 16}), training, {.name = "norm1"}));
  h = nn::conv2d_transpose(h, 16, 4, {.name = "up1", .strides = 2});
  h = fr::relu(nn::batch_norm(h, training, {.name = "norm2"}));
  return fr::tanh(nn::conv2d_transpose(h, 1, 4, {.name = "up2", .strides = 2}));
}

fr::Value discriminator(const fr::Value& images) {
  const auto scope = images.graph().scope("discriminator", fr::Reuse::automatic);
  fr::Value h = fr::leaky_relu(nn::conv2d(images, 8, 4, {.name = "down1", .strides = 2}), 0.2);
  h = nn::conv2d(h, 16, 4, {.name = "down2", .strides = 2});
  h = fr::leaky_relu(nn::batch_norm(h, true, {.name = "norm"}), 0.2);
  return nn::dense(fr::flatten(h), 1, {.name = "score"});
}

/// 8x8 images of a bright spot in each corner in turn.
fr::Tensor spots(int count) {
  std::vector<float> pixels;
  for (int corner = 0; corner < count; ++corner) {
    for (int i = 0; i < 64; ++i) {
      const int row = (i / 8) - (corner / 2 % 2 * 4);
      const int column = (i % 8) - (corner % 2 * 4);
      const double distance = std::hypot(row - 1.5, column - 1.5);
      pixels.push_back(static_cast<float>((2 * std::exp(-distance * distance / 3)) - 1));
    }
  }
  return {pixels, {count, 8, 8, 1}};
}

class Adversarial : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(Replicas, Adversarial, testing::Values(1, 2));

TEST_P(Adversarial, LearnsEveryKindOfImageAndResumesBothOptimizers) {
  constexpr int kSteps = 600;
  fr::Graph g;
  const fr::Value real = g.input("real", fr::f32, {-1, 8, 8, 1});
  const fr::Value on_real = discriminator(real);
  const fr::Value on_fake = discriminator(generator(fr::dim(real, 0), true));
  const auto step_of = [&](const char* name, const fr::Value& losses) {
    return fr::Adam({.learning_rate = fr::schedule::cosine(0.005, kSteps, 0.0005), .beta1 = 0.5})
        .minimize(fr::mean(losses), g.trainable_variables(name));
  };
  const fr::Ops steps{step_of("discriminator", nn::sigmoid_cross_entropy(on_real, 1) +
                                                   nn::sigmoid_cross_entropy(on_fake, 0)),
                      step_of("generator", nn::sigmoid_cross_entropy(on_fake, 1))};
  const auto train = [&](fr::Session& session, int count, const fr::Tensor& batch) {
    for (int i = 0; i < 2 * count; ++i) session.run({}, {{real, batch}}, {steps[i % 2]});
  };
  const fr::Value samples = generator(g.constant(400), false);
  const fr::Value errors =
      fr::sqrt(fr::mean(fr::square(fr::expand_dims(samples, 1) - g.constant(spots(4))), {2, 3, 4}));
  const fr::Value error = fr::mean(fr::min(errors, 1));
  const fr::Value rarest = fr::min(fr::mean(fr::one_hot(fr::argmax(-errors), 4), 0));

  const fr::SessionOptions options{
      .strategy = replicas(GetParam()), .threads = 1, .deterministic = true};
  fr::Session session(g, options);
  EXPECT_GT(session.run({error})[0].item<float>(), 0.7);
  train(session, kSteps, spots(32));
  const std::vector<fr::Tensor> judged = session.run({error, rarest});
  // The mean of the four images is 0.46 from each.
  EXPECT_LT(judged[0].item<float>(), 0.25);
  EXPECT_GT(judged[1].item<float>(), 0.05);

  const TemporaryFolder folder;
  const fr::Checkpoints saved(folder.path());
  saved.save(session, kSteps);
  fr::Session resumed(g, options);
  ASSERT_TRUE(saved.restore(resumed));
  train(session, 3, spots(7));
  train(resumed, 3, spots(7));
  EXPECT_EQ(numbers(resumed.run({samples})[0]), numbers(session.run({samples})[0]));
}

}  // namespace
