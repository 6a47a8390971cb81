// Importing and exporting weights under PyTorch's names and layouts.
#include "tests/support.h"

namespace {

fr::Tensor counting(const fr::Shape& shape) {
  Numbers values(shape.elements());
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = static_cast<double>(i);
  return fr::Tensor(values, shape).to(fr::f16);
}

TEST(TorchWeights, AreRenamedRelaidAndReported) {
  fr::Graph g;
  g.freeze("body/n*");
  const fr::Value x = fr::ones(g, {2, 1, 2, 2});
  const fr::Value h = fr::nn::conv2d(x, 3, {1, 2}, {.name = "body/conv", .bias = false});
  const fr::Value y =
      fr::nn::dense(fr::nn::batch_norm(h, true, {.name = "body/norm"}), 2, {.name = "head"});
  const fr::Op train = fr::Adam().minimize(fr::sum(fr::square(y)));
  fr::nn::lstm_cell(fr::ones(g, {1, 1}), fr::Values(2, fr::ones(g, {1, 1})), {.name = "lstm"});
  const TemporaryFolder folder;
  const std::string path = folder.path() + "/torch";
  fr::write_safetensors(path, {{{"net.body.conv.weight", counting({3, 2, 1, 2})},
                                {"net.body.norm.weight", counting({3})},
                                {"net.body.norm.running_mean", counting({3})},
                                {"net.body.norm.running_var", counting({3})},
                                {"net.body.norm.num_batches_tracked", 1},
                                {"net.head.weight", counting({2, 3})},
                                {"net.head.bias", counting({5})},
                                {"net.lstm.weight_ih_l0", counting({4, 1})},
                                {"net.lstm.weight_hh_l0", fr::Tensor(fr::f32, {4, 1})},
                                {"net.lstm.bias_ih_l0", counting({4})},
                                {"net.lstm.bias_hh_l0", counting({4})},
                                {"net.extra.weight", 1.0F}}});
  fr::Session session(g);
  const auto held = [&](const char* name) { return session.get(g.variables(name).at(0)); };
  fr::ImportOptions options{.rename = [](const std::string& key) { return "net." + key; }};
  EXPECT_TRUE(
      fails_with([&] { fr::import_weights(session, path); }, {"0 loaded", "net.body.conv.weight"}));
  EXPECT_TRUE(fails_with([&] { fr::import_weights(session, path, options); },
                         {"1 missing", "1 mismatched"}));
  EXPECT_TRUE(near(held("body/norm/gamma"), {1, 1, 1}));
  options.strict = false;
  options.include = {"body", "head"};
  options.exclude = {"head/k*"};
  EXPECT_EQ(fr::import_weights(session, path, options).loaded.size(), 4);
  options.include = options.exclude = {};
  const fr::ImportReport report = fr::import_weights(session, path, options);
  EXPECT_EQ(report.text(),
            "7 loaded; 1 missing: body/norm/beta; 1 mismatched: head/bias is f32[2] and not "
            "f16[5]; 1 unused: net.extra.weight");
  EXPECT_TRUE(near(held("body/conv/kernel"), {0, 4, 8, 2, 6, 10, 1, 5, 9, 3, 7, 11}));
  EXPECT_TRUE(near(held("head/kernel"), {0, 3, 1, 4, 2, 5}));
  EXPECT_TRUE(near(held("lstm/kernel"), {0, 1, 2, 3, 0, 0, 0, 0}));
  EXPECT_TRUE(near(held("lstm/bias"), {0, 2, 4, 6}));
  options.exclude = {"tail"};
  EXPECT_TRUE(
      fails_with([&] { fr::import_weights(session, path, options); }, {"no weights in \"tail\""}));

  fr::export_weights(session, path);
  EXPECT_EQ(numbers(fr::read_safetensors(path).tensors.at("body.conv.weight")),
            numbers(counting({12})));
  session.run({}, {}, {train});
  for (const char* frozen : {"body/norm/gamma", "body/norm/moving_mean"})
    EXPECT_TRUE(near(held(frozen), {0, 1, 2}, 0));
  EXPECT_FALSE(near(held("head/kernel"), {0, 3, 1, 4, 2, 5}));
  EXPECT_TRUE(fails_with([&] { g.freeze("head"); }, {"head/kernel", "before building"}));
}

class StateDict : public testing::Test {
 protected:
  void load(const std::map<std::string, fr::Tensor>& tensors,
            const fr::ImportOptions& options = {}) {
    fr::write_safetensors(path, {tensors});
    fr::import_weights(session, path, options);
  }

  std::map<std::string, fr::Tensor> exported() {
    fr::export_weights(session, path);
    return fr::read_safetensors(path).tensors;
  }

  fr::Value linear(const fr::Value& x, const char* name, int units = 1) {
    return fr::nn::dense(x, units, {.name = name, .bias = false});
  }

  fr::Graph g;
  /// In PyTorch's layout, its first channel is 1, 2 and its second 3, 4.
  fr::Value image = g.constant(fr::Tensor({1.0F, 3.0F, 2.0F, 4.0F}, {1, 1, 2, 2}));
  fr::Tensor digits{{1.0F, 10.0F, 100.0F, 1000.0F}, {1, 4}};
  fr::Session session{g};
  TemporaryFolder folder;
  std::string path = folder.path() + "/weights";
};

TEST_F(StateDict, AFlattenedImageHasItsChannelsFirst) {
  const fr::Value off = g.constant(false);
  const fr::Value flat = fr::flatten(image);
  const fr::Value norm =
      fr::nn::batch_norm(flat, off, {.name = "norm", .epsilon = 0, .center = false});
  const fr::Values results{
      linear(flat, "plain"),
      linear(fr::relu(fr::nn::dropout(fr::reshape(fr::max_pool(image, 1), {-1, 4}), 0.5, off)),
             "later"),
      linear(norm, "normed"), linear(fr::concat({fr::ones(g, {1, 1}), flat}, 1), "joined"),
      linear(fr::flatten(fr::transpose(image, {0, 3, 1, 2})), "by_hand"),
      // Attention's heads, and embeddings, are no images.
      linear(fr::flatten(
                 fr::matmul(image, g.constant(fr::Tensor({1.0F, 0.0F, 0.0F, 1.0F}, {1, 1, 2, 2})))),
             "heads")};
  fr::Adam().minimize(fr::sum(fr::concat(results, 0)));
  const std::map<std::string, fr::Tensor> tensors{
      {"plain.weight", digits},
      {"later.weight", digits},
      {"normed.weight", digits},
      {"by_hand.weight", digits},
      {"heads.weight", digits},
      {"joined.weight", fr::Tensor({0.5F, 1.0F, 10.0F, 100.0F, 1000.0F}, {1, 5})},
      {"norm.weight", floats({1, 2, 1, 1})},
      {"norm.running_mean", floats({0, 0, 1, 0})},
      {"norm.running_var", floats({1, 1, 1, 1})}};
  load(tensors);
  EXPECT_TRUE(
      near(session.run({fr::concat(results, 0)})[0], {4321, 4321, 4241, 4321.5, 4321, 4231}));
  const auto again = exported();
  for (const auto& [key, tensor] : tensors)
    EXPECT_EQ(numbers(again.at(key)), numbers(tensor)) << key;
  load(tensors, {.channels_first = false});
  EXPECT_TRUE(near(session.run({results[0]})[0], {4231}));
}

TEST_F(StateDict, SoHasALayersResultThatIsViewedAsAnImage) {
  const fr::Value features = fr::nn::dense(fr::ones(g, {1, 1}), 4, {.name = "fc"});
  const fr::Value pixels = fr::conv2d(fr::reshape(fr::relu(features), {1, 1, 2, 2}),
                                      g.constant(fr::Tensor({1.0F, 10.0F}, {1, 1, 2, 1})));
  load({{"fc.weight", column({1, 2, 3, 4})}, {"fc.bias", floats({0, 4, 0, 0})}});
  EXPECT_TRUE(near(session.run({pixels})[0], {31, 46}));
}

TEST_F(StateDict, WhatItLeavesAtRandomOrHasNoPlaceForIsAnError) {
  linear(linear(fr::ones(g, {1, 4}), "body"), "head");
  g.variable("mask", {2}, 1, {.trainable = false});
  EXPECT_TRUE(
      fails_with([&] { load({{"body.weight", digits}}); }, {"1 missing: head/kernel", "exclude"}));
  load({{"body.weight", digits}}, {.exclude = {"head"}});
  EXPECT_TRUE(fails_with(
      [&] { load({{"body.weight", digits}, {"body.bias", floats({1})}}, {.include = {"body"}}); },
      {"nothing for its \"body.bias\""}));
  g.variable("projection", {2}, fr::init::normal(), {.trainable = false});
  EXPECT_TRUE(fails_with([&] { load({{"body.weight", digits}}, {.exclude = {"head"}}); },
                         {"1 missing: projection"}));
}

TEST_F(StateDict, AnExportHasAllOfTheModelAndItsCellsUnderTheirKeys) {
  const fr::Variable centre =
      g.variable("input/centre", {3}, fr::init::normal(), {.trainable = false});
  const fr::Value x = g.constant(noise({1, 3})) - centre;
  const fr::Value state = g.constant(noise({1, 2}));
  const fr::Value y = fr::nn::lstm_cell(x, {state, state}, {.name = "lstm"}).output +
                      fr::nn::gru_cell(x, {state}, {.name = "gru"}).output;
  session.run({}, {},
              {fr::Adam({.learning_rate = fr::schedule::cosine(0.1, 5)}).minimize(fr::sum(y)),
               fr::metrics::mean(y).update});
  std::string shapes;
  for (const auto& [key, tensor] : exported()) shapes += key + to_string(tensor.shape()) + " ";
  EXPECT_EQ(shapes,
            "gru.bias_hh[6] gru.bias_ih[6] gru.weight_hh[6, 2] gru.weight_ih[6, 3] input.centre[3] "
            "lstm.bias_hh[8] lstm.bias_ih[8] lstm.weight_hh[8, 2] lstm.weight_ih[8, 3] ");
  fr::Session other(g, {.seed = 5});
  fr::import_weights(other, path);
  EXPECT_TRUE(near(other.run({y})[0], numbers(session.run({y})[0])));
}

TEST_F(StateDict, AnImageIsFollowedThroughReshapesPoolsAndSplits) {
  const fr::Value same = g.constant(fr::Tensor({1.0F, 0.0F, 0.0F, 1.0F}, {1, 1, 2, 2}));
  const fr::Value h = fr::conv2d(image, same);
  const fr::Value grouped = fr::reshape(fr::relu(fr::reshape(h, {1, 1, 2, 2, 1})), {1, 1, 2, 2});
  const fr::Value turned = fr::nn::dropout(fr::transpose(h, {0, 3, 1, 2}), 0.5, g.constant(false));
  const fr::Value half = fr::split(linear(fr::ones(g, {1, 1}), "wide", 8), 2, -1)[1];
  const fr::Value frames = fr::reshape(fr::concat({h, h * 2}, 0), {1, 8});
  const fr::Values results{
      linear(fr::flatten(grouped), "grouped"), linear(fr::flatten(turned), "turned"),
      linear(fr::flatten(fr::mean(h, {1})), "pooled"), linear(frames, "frames"),
      linear(fr::flatten(fr::conv2d(fr::reshape(half, {1, 1, 2, 2}), same)), "made")};
  load({{"grouped.weight", digits},
        {"turned.weight", digits},
        {"pooled.weight", digits},
        {"frames.weight", fr::Tensor(Numbers{0, 0, 0, 0, 1, 10, 100, 1000}, {1, 8})},
        {"wide.weight", column({0, 0, 0, 0, 1, 2, 3, 4})},
        {"made.weight", digits}});
  EXPECT_TRUE(near(session.run({fr::concat(results, 0)})[0], {4321, 4321, 4321, 8642, 4321}));
}

TEST_F(StateDict, WhatMayOrMayNotBeAnImageTakesTheOption) {
  const fr::Value boxes = fr::reshape(linear(fr::ones(g, {1, 1}), "head", 4), {1, 1, 2, 2});
  linear(fr::flatten(g.input("pixels", fr::f32, {-1, 1, 2, 5})), "first");
  const fr::Tensor ten(fr::f32, {1, 10});
  EXPECT_TRUE(fails_with([&] { load({{"first.weight", ten}}, {.include = {"first"}}); },
                         {"first/kernel", "channels_first"}));
  const std::map<std::string, fr::Tensor> head{{"head.weight", column({1, 2, 3, 4})}};
  EXPECT_TRUE(fails_with([&] { load(head, {.include = {"head"}}); }, {"channels_first"}));
  load(head, {.include = {"head"}, .channels_first = false});
  EXPECT_TRUE(near(session.run({boxes})[0], {1, 2, 3, 4}));
  load(head, {.include = {"head"}, .channels_first = true});
  EXPECT_TRUE(near(session.run({boxes})[0], {1, 3, 2, 4}));
}

}  // namespace
