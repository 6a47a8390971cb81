// Imported models against the same ones written in the API: layouts, variables, training, frames.
#include <onnx/onnx_pb.h>

#include <cmath>

#include "runtime/io/onnx/import/call.h"
#include "tests/onnx/onnx_text.h"

namespace {

using Ints = std::vector<std::int64_t>;

constexpr const char* kNetwork = R"(
  (float[N, 3, 6, 6] x) => (float[N, 2] y)
  <float[4, 3, 3, 3] conv = {}, float[4] gamma = {}, float[4] beta = {}, float[4] mean = {},
   float[4] variance = {1.0, 2.0, 3.0, 4.0}, float[4, 2, 1, 1] mix = {}, float[2, 36] fc = {},
   float half = {0.5}, int64[1] zero = {0}, int64[1] rest = {-1}> {
    a = Conv<pads = [1, 1, 1, 1]>(x, conv)
    b = BatchNormalization<momentum = 0.75>(a, gamma, beta, mean, variance)
    c = Relu(b)
    d = Conv<group = 2>(c, mix)
    scaled = Mul(d, half)
    e = Add(scaled, c)
    pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(e)
    shape = Shape(pooled)
    batch = Gather(shape, zero)
    flat = Concat<axis = 0>(batch, rest)
    rows = Reshape(pooled, flat)
    y = Gemm<transB = 1>(rows, fc)
  })";

/// The same, in the API.
fr::Value network(const fr::Value& x, bool training) {
  fr::Graph& g = x.graph();
  const auto filter = [&](const char* name, const fr::Shape& shape, unsigned seed) {
    const fr::Value first = fr::transpose(g.constant(noise(shape, fr::f32, seed)), {2, 3, 1, 0});
    return g.variable(name, first.shape(), first);
  };
  const fr::Value a = fr::conv2d(fr::transpose(x, {0, 2, 3, 1}), filter("conv", {4, 3, 3, 3}, 1));
  const fr::Value mean = training ? fr::mean(a, {0, 1, 2}) : g.constant(noise({4}, fr::f32, 4));
  const fr::Value variance =
      training ? fr::variance(a, {0, 1, 2}) : g.constant({1.F, 2.F, 3.F, 4.F});
  const fr::Value unit = (a - mean) * fr::rsqrt(variance + 1e-5);
  const fr::Value scaled = unit * g.variable("gamma", {4}, noise({4}, fr::f32, 2));
  const fr::Value c = fr::relu(scaled + g.variable("beta", {4}, noise({4}, fr::f32, 3)));
  const fr::Value e = (fr::conv2d(c, filter("mix", {4, 2, 1, 1}, 6), {.groups = 2}) * 0.5) + c;
  return fr::matmul(fr::flatten(fr::transpose(fr::max_pool(e, 2), {0, 3, 1, 2})),
                    g.variable("fc", {2, 36}, noise({2, 36}, fr::f32, 7)), {.transpose_b = true});
}

std::vector<std::string> names_of(const fr::Variables& variables) {
  std::vector<std::string> names;
  for (const fr::Variable& variable : variables) names.push_back(variable.name());
  return names;
}

TEST(OnnxImport, KeepsImagesChannelsLastBetweenTheEdges) {
  Imported imported{OnnxFile(kNetwork)};
  EXPECT_EQ(imported.model.inputs.at("x").shape(), (fr::Shape{-1, 3, 6, 6}));
  EXPECT_EQ(imported.model.outputs.at("y").shape(), (fr::Shape{-1, 2}));
  EXPECT_EQ(names_of(imported.graph.trainable_variables()),
            (std::vector<std::string>{"conv", "gamma", "beta", "mix", "fc"}));
  for (const std::int64_t batch : {1, 3}) {
    fr::Graph g;
    const fr::Tensor x = noise({batch, 3, 6, 6});
    EXPECT_TRUE(near(imported.run({x})[0], numbers(evaluate(network(g.constant(x), false))), 1e-5));
  }
  EXPECT_EQ(imported.calls("transpose", {noise({3, 3, 6, 6})}), 2);
}

TEST(OnnxImport, TrainsAsTheSameModelInTheApiDoesOnAnyNumberOfReplicas) {
  const OnnxFile file(kNetwork);
  const fr::Tensor images = noise({5, 3, 6, 6});
  const auto losses = [&](const fr::Value& y, fr::Feeds feeds, const fr::SessionOptions& options) {
    const fr::Value loss = fr::mean(fr::square(y - 1));
    const fr::Op step = fr::Sgd({.learning_rate = 0.02}).minimize(loss);
    fr::Session session(y.graph(), options);
    Numbers all;
    for (int i = 0; i < 4; ++i) all.push_back(session.run({loss}, feeds, {step})[0].item<double>());
    return all;
  };
  fr::Graph own;
  const Numbers expected = losses(network(own.constant(images), true), {}, {});
  EXPECT_LT(expected.back(), 0.8 * expected.front());
  for (const int count : {1, 3}) {
    fr::Graph g;
    const fr::Value training = g.input("training", fr::boolean, {});
    const fr::Interface model = fr::import_onnx(g, file.path, {.training = training});
    EXPECT_TRUE(
        near(losses(model.outputs.at("y"), {{model.inputs.at("x"), images}, {training, true}},
                    {.strategy = replicas(count)}),
             expected, 1e-4));
  }
}

TEST(OnnxImport, NormsMoveTheirStatisticsUnlessFrozenAndScopesShareThem) {
  const OnnxFile file(R"((float[N, 1] x) => (float[N, 1] y)
      <float[1] gamma = {2.0}, float[1] beta = {0.0}, float[1] mean = {10.0}, float[1] variance = {1.0}> {
        y = BatchNormalization<momentum = 0.75, epsilon = 0.0>(x, gamma, beta, mean, variance) })");
  const fr::OnnxModel model(file.path);
  fr::Graph g;
  g.freeze("cold");
  const fr::Value x = g.constant(column({1, 3}));
  const auto apply = [&](const char* name, bool training) {
    const auto scope = g.scope(name, fr::Reuse::automatic);
    return fr::import_onnx(g, model, {.inputs = {{"x", x}}, .training = training}).outputs.at("y");
  };
  const fr::Values outputs{apply("warm", true), apply("cold", true)};
  const fr::Value shared = apply("warm", false);
  EXPECT_EQ(names_of(g.trainable_variables()),
            (std::vector<std::string>{"warm/gamma", "warm/beta"}));
  fr::Session session(g);
  const auto first = session.run(outputs, {}, g.updates());
  EXPECT_TRUE(near(first[0], {-2, 2}));
  EXPECT_TRUE(near(first[1], {-18, -14}));
  // The mean goes to 8, and the variance a quarter of the way to the unbiased 2.
  EXPECT_TRUE(near(session.run({shared})[0], {-14 / std::sqrt(1.25), -10 / std::sqrt(1.25)}, 1e-5));
}

TEST(OnnxImport, DropoutFollowsTheTrainingArgument) {
  const OnnxFile file(
      "(float[N] x) => (float[N] y) <float rate = {0.25}> { y = Dropout(x, rate) }");
  const fr::Tensor ones(std::vector(4000, 1.F));
  EXPECT_EQ(numbers(Imported(file).run({ones})[0]), numbers(ones));
  const Numbers thinned = numbers(Imported(file, {.training = true}).run({ones})[0]);
  EXPECT_NEAR(static_cast<double>(std::ranges::count(thinned, 0)), 1000, 120);
  EXPECT_NEAR(std::ranges::max(thinned), 4.0 / 3, 1e-6);
}

TEST(OnnxImport, ComputesInMixedPrecisionFromWideVariables) {
  fr::Graph g;
  const auto precision = fr::mixed_precision(g, fr::bf16);
  const fr::Value x = g.constant(noise({2, 3, 6, 6}));
  const fr::Value y = fr::import_onnx(g, OnnxFile(kNetwork).path, {{{"x", x}}}).outputs.at("y");
  EXPECT_EQ(y.dtype(), fr::bf16);
  for (const fr::Variable& variable : g.variables()) EXPECT_EQ(variable.dtype(), fr::f32);
  fr::Graph own;
  EXPECT_TRUE(near(evaluate(y),
                   numbers(evaluate(network(own.constant(noise({2, 3, 6, 6})), false))), 0.05));
}

TEST(OnnxImport, AnInnerValueIsOnThePathOfGradients) {
  Imported imported(OnnxFile(R"((float[1, 2, 1, 2] x) => (float y) <float[2, 2, 1, 1] w = {}> {
        a = Conv(x, w)
        b = Mul(a, a)
        y = ReduceSum<keepdims = 0>(b) })"),
                    {.outputs = {"a", "y"}});
  const fr::Value a = imported.model.outputs.at("a");
  imported.model.outputs = {{"twice", a * 2},
                            {"gradient", fr::gradients(imported.model.outputs.at("y"), {a})[0]}};
  const auto results = imported.run({noise({1, 2, 1, 2})});
  EXPECT_TRUE(near(results[1], numbers(results[0])));
}

TEST(OnnxImport, LoopsAndBranchesAreFramesWithGradients) {
  // It multiplies by w, or by w squared where the sum is negative, until the size passes 20.
  Imported imported(OnnxFile(R"((float[N] x, int64 most) => (float[N] y, float[T] sums)
      <float[1] w = {2.0}, bool yes = {1}, float limit = {20.0}, float zero = {0.0}> {
        y, sums = Loop<body = step (int64 i, bool going, float[N] v) => (bool more, float[N] next, float total) {
          total = ReduceSum<keepdims = 0>(v)
          negative = Less(total, zero)
          factor = If<then_branch = a () => (float[1] f) { f = Mul(w, w) },
                      else_branch = b () => (float[1] f) { f = Identity(w) }>(negative)
          next = Mul(v, factor)
          size = Abs(total)
          more = Less(size, limit)
        }>(most, yes, x) })"));
  imported.model.outputs.emplace_back(
      "slope", fr::gradients(imported.model.outputs.at("y"), imported.graph.variables())[0]);
  const auto up = imported.run({floats({1, 2}), std::int64_t{100}});
  EXPECT_TRUE(near(up[0], {16, 32}) && near(up[1], {3, 6, 12, 24}) && near(up[2], {3 * 4 * 8}));
  const auto down = imported.run({floats({-1}), std::int64_t{2}});
  EXPECT_TRUE(near(down[0], {-16}) && near(down[1], {-1, -4}) && near(down[2], {-4 * 8}));
  EXPECT_EQ(imported.run({floats({1}), std::int64_t{0}})[1].size(), 0);
}

TEST(OnnxImport, ALoopVariableMayGrow) {
  Imported imported(
      OnnxFile(R"((int64 count) => (int64[T] all) <int64[1] first = {7}, int64[1] axis = {0}> {
        all = Loop<body = step (int64 i, bool going, int64[1] so_far) => (bool more, int64[T] next) {
          more = Identity(going)
          item = Unsqueeze(i, axis)
          next = Concat<axis = 0>(so_far, item)
        }>(count, , first) })"));
  EXPECT_TRUE(near(imported.run({std::int64_t{3}})[0], {7, 0, 1, 2}));
}

TEST(OnnxImport, ALoopReadsOneSequenceAndAppendsToAnother) {
  Imported imported(
      OnnxFile(R"((float[2, T] x, float[2] h) => (float[2, U] all, float[V] line, float[2] last) {
        steps = SplitToSequence<axis = 1, keepdims = 0>(x)
        count = SequenceLength(steps)
        first = SequenceConstruct(h)
        list, last = Loop<body = step (int64 i, bool going, float[2] so_far, float[2] v) => (bool more, float[2] longer, float[2] next) {
          more = Identity(going)
          item = SequenceAt(steps, i)
          next = Mul(v, item)
          longer = SequenceInsert(so_far, next)
        }>(count, , first, h)
        all = ConcatFromSequence<axis = 1, new_axis = 1>(list)
        line = ConcatFromSequence<axis = 0>(list) })"));
  const fr::Interface model = imported.model;
  imported.model.outputs.emplace_back(
      "slope", fr::gradients(fr::sum(model.outputs.at("all")), {model.inputs.at("h")})[0]);
  const auto results = imported.run({floats({2, 3, 4, 5}).reshaped({2, 2}), floats({1, 10})});
  EXPECT_TRUE(near(results[0], {1, 2, 6, 10, 40, 200}));
  EXPECT_TRUE(near(results[1], {1, 10, 2, 40, 6, 200}));
  EXPECT_TRUE(near(results[2], {6, 200}) && near(results[3], {1 + 2 + 6, 1 + 4 + 20}));
}

TEST(OnnxImport, AScaleOfAThirdPicksEveryThirdPixel) {
  Imported imported(OnnxFile(R"((float[N] x) => (float[M] y) <float[1] scales = {0.33333334}> {
        y = Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">(x, , scales) })"));
  EXPECT_TRUE(near(imported.run({floats({0, 1, 2, 3, 4, 5, 6, 7, 8})})[0], {0, 3, 6}));
}

TEST(OnnxImport, ABackwardSliceFromBeforeTheStartHasTheFirstElement) {
  Imported imported(OnnxFile(
      R"((float[N] x) => (float[M] y) <int64[1] from = {-3}, int64[1] to = {-99}, int64[1] back = {-1}> {
        y = Slice(x, from, to, , back) })"));
  EXPECT_TRUE(near(imported.run({floats({7, 8})})[0], {7}));
  EXPECT_TRUE(near(imported.run({floats({5, 6, 7, 8})})[0], {6, 5}));
}

TEST(OnnxImport, ParametersThatPyTorchStoredOnceForBeingEqualTrainApart) {
  const Imported imported(
      OnnxFile("(float[2] x) => (float[2] y) <float[2] a = {}> { b = Identity(a)  h = Mul(x, a)  y "
               "= Add(h, b) }",
               18, [](onnx::ModelProto& model) { model.set_producer_name("pytorch"); }));
  EXPECT_EQ(names_of(imported.graph.trainable_variables()), (std::vector<std::string>{"a", "b"}));
}

TEST(OnnxImport, TheManualListsTheOps) {
  const std::string page =
      fr::data::to_utf8(fr::data::read_text(FRESHET_SOURCE_DIR "/docs/onnx.md"));
  const std::size_t start = page.find("| family | ops |");
  std::istringstream table(page.substr(start, page.find("\n\n", start) - start));
  std::set<std::string> listed;
  for (std::string word; table >> word;) {
    if (std::isupper(word[0]) != 0) listed.insert(word.substr(0, word.find(',')));
  }
  std::set<std::string> known;
  for (const auto& [op, translator] : fr::internal::onnx::translators()) known.emplace(op);
  EXPECT_EQ(listed, known);
}

TEST(OnnxImport, InlinesFunctionsWithTheirAttributes) {
  Imported imported(OnnxFile(R"((float[2] x) => (float[2] y) {
        once = own.Leak<slope = 0.5>(x)
        y = own.Leak<slope = 0.25>(once) }
      <domain: "own", opset_import: ["": 18]>
      Leak <slope> (x) => (y) { y = LeakyRelu<alpha: float = @slope>(x) })"));
  EXPECT_TRUE(near(imported.run({floats({-8, 3})})[0], {-1, 3}));
}

TEST(OnnxImport, ReshapesOfTransposedValuesKeepOnnxsOrder) {
  const fr::Tensor x = noise({2, 3, 4, 6});
  Ints order{0, 1, 2, 3};
  do {
    const std::string perm = fr::Attributes(order).text();
    for (const Ints& sizes :
         {Ints{0, -1}, {0, 0, -1}, {-1, 2, 1, 3}, {6, 24}, {12, 1, 2, 6}, {2, 2, 6, 6}}) {
      const std::string listed = fr::Attributes(sizes).text();
      const OnnxFile file("(float[N, 3, 4, M] x) => (float y) <int64[" +
                          std::to_string(sizes.size()) + "] to = {" +
                          listed.substr(1, listed.size() - 2) +
                          "}> { t = Transpose<perm = " + perm + ">(x) y = Reshape(t, to) }");
      fr::Graph g;
      const fr::Value known =
          fr::import_onnx(g, file.path, {{{"x", g.constant(x)}}}).outputs.at("y");
      const Numbers expected =
          numbers(evaluate(fr::transpose(g.constant(x), {order.begin(), order.end()})));
      EXPECT_EQ(numbers(evaluate(known)), expected) << perm << listed;
      EXPECT_EQ(numbers(Imported(file).run({x})[0]), expected) << perm << listed;
    }
  } while (std::ranges::next_permutation(order).found);
}

}  // namespace
