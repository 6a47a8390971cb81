// Building graphs: names, collections, frames, and the errors for misuse.
#include "tests/support.h"

namespace {

TEST(Graph, InfersWhatItCanOfUnknownSizes) {
  fr::Graph g;
  const fr::Value x = g.input("x", fr::f32, {-1, -1, 8, 3});
  const fr::Value y = fr::nn::conv2d(x, 5, 3, {.strides = 2});
  EXPECT_EQ(to_string(y.shape()), "[?, ?, 4, 5]");
  EXPECT_EQ(to_string(fr::mean(y, {1, 2}).shape()), "[?, 5]");
  EXPECT_EQ(to_string((x + fr::zeros(g, {7, 1, 1})).shape()), "[?, 7, 8, 3]");
  EXPECT_EQ(to_string(fr::concat({x, x}, -1).shape()), "[?, ?, 8, 6]");
  const fr::Value images = g.input("images", fr::f32, {-1, 4, 4, 2});
  EXPECT_EQ(to_string(fr::reshape(images, {fr::dim(images, 0), 2, -1}).shape()), "[?, 2, 16]");
  EXPECT_EQ(to_string(fr::reshape(images, {-1, fr::dim(images, 1) * fr::dim(images, 3)}).shape()),
            "[?, 8]");
}

TEST(Graph, ErrorsNameTheOpScopeLineAndShapes) {
  fr::Graph g;
  const fr::Value a = g.input("a", fr::f32, {32, 128});
  const fr::Value b = g.input("b", fr::f32, {256, 10});
  const auto outer = g.scope("encoder");
  const auto inner = g.scope("fc1");
  const std::string line = std::to_string(__LINE__ + 1);
  const auto build = [&] { fr::matmul(a, b); };
  EXPECT_TRUE(fails_with(
      build, {"matmul in \"encoder/fc1\" (graph_test.cc:" + line +
              "): cannot multiply [32, 128] by [256, 10]: the inner sizes 128 and 256 differ"}));
}

TEST(Graph, ScopesNameVariablesAndFilterByWholeNames) {
  fr::Graph g;
  const fr::Value x = g.input("x", fr::f32, {1, 2});
  for (const char* name : {"net", "net2"}) {
    const auto scope = g.scope(name);
    fr::nn::dense(fr::nn::dense(x, 2, {.bias = false}), 2, {.bias = false});
    g.variable("count", {}, fr::init::zeros(), {.dtype = fr::i64});
    g.add_to_collection("losses", x);
  }
  std::vector<std::string> names;
  for (const fr::Variable& variable : g.variables("net")) names.push_back(variable.name());
  EXPECT_EQ(names,
            (std::vector<std::string>{"net/dense/kernel", "net/dense_1/kernel", "net/count"}));
  EXPECT_EQ(g.trainable_variables().size(), 4);
  EXPECT_EQ(g.collection("losses").size(), 2);
  EXPECT_EQ(g.collection("losses", "net2/").size(), 1);
  EXPECT_TRUE(g.collection("none").empty());
}

TEST(Graph, AnUnnamedLayerAvoidsANameThatIsTaken) {
  fr::Graph g;
  const fr::Value x = g.input("x", fr::f32, {1, 2});
  fr::nn::dense(fr::nn::dense(x, 2, {.name = "dense"}), 2);
  EXPECT_EQ(g.variables("dense_1").size(), 2);
}

TEST(Graph, AValueCannotEscapeItsFrame) {
  fr::Graph g;
  fr::Value leaked;
  repeat(3, g.constant(1.0F), [&](const fr::Value& x) { return leaked = x * 2; });
  EXPECT_TRUE(fails_with([&] { return leaked + 1; },
                         {"add", "multiply", "escapes the loop", "as a result"}));
  EXPECT_TRUE(fails_with([&] { evaluate(leaked); }, {"cannot be fetched"}));
  EXPECT_TRUE(fails_with(
      [&] {
        fr::cond(
            g.constant(true), [&] { return leaked = g.constant(1.0F); }, [&] { return leaked; });
      },
      {"escapes the branch"}));
}

TEST(Graph, FramesCheckWhatTheirFunctionsReturn) {
  fr::Graph g;
  const fr::Value one = g.constant(1.0F);
  const fr::Value pair = g.constant(floats({1, 2}));
  const auto keep = [](const fr::Value& x) { return x; };
  EXPECT_TRUE(
      fails_with([&] { fr::while_loop(keep, keep, one); }, {"must be a bool scalar, not f32[]"}));
  EXPECT_TRUE(
      fails_with([&] { repeat(2, one, [](const fr::Value& x) { return fr::cast(x, fr::f64); }); },
                 {"loop variable 1 enters as f32[] but the body returns f64[]"}));
  EXPECT_TRUE(
      fails_with([&] { repeat(2, pair, [](const fr::Value& x) { return fr::concat({x, x}, 0); }); },
                 {"`shapes` option"}));
  EXPECT_TRUE(
      fails_with([&] { repeat(2, one, keep, {.parallel_iterations = 0}); }, {"at least 1"}));
  EXPECT_TRUE(fails_with(
      [&] {
        fr::cond(one > 0, [&] { return fr::identity(one); }, [&] { return fr::identity(pair); });
      },
      {"f32[] if true but f32[2] if false"}));
}

TEST(Graph, SurvivesAnExceptionFromALoopBody) {
  fr::Graph g;
  const fr::Value x = g.constant(column({1, 3}));
  EXPECT_THROW(repeat(2, x,
                      [](const fr::Value& y) -> fr::Value {
                        fr::nn::batch_norm(y, true);
                        throw std::logic_error("a mistake");
                      }),
               std::logic_error);
  EXPECT_TRUE(g.updates().empty());
  EXPECT_TRUE(near(evaluate(x + 1), {2, 4}));
}

TEST(Graph, HandlesThatAreEmptyForeignOrOrphanedAreErrors) {
  fr::Graph g;
  fr::Graph other;
  const fr::Value x = g.constant(1.0F);
  EXPECT_TRUE(fails_with([&] { return x + fr::Value(); }, {"add", "empty"}));
  EXPECT_TRUE(fails_with([&] { return x + other.constant(1.0F); }, {"another graph"}));
  EXPECT_TRUE(fails_with([&] { fr::Session(other).run({x}); }, {"another graph"}));
  const fr::Value orphan = fr::Graph().constant(1.0F);
  EXPECT_TRUE(fails_with([&] { return -orphan; }, {"has been destroyed"}));
  EXPECT_TRUE(fails_with([] { fr::Variable().read(); }, {"empty"}));
}

TEST(Graph, VariablesCheckTheirValues) {
  fr::Graph g;
  const fr::Variable v = g.variable("v", {2}, floats({1, 2}));
  EXPECT_TRUE(
      fails_with([&] { v.assign(1.0); }, {"cannot assign f32[] to \"v\", which is f32[2]"}));
  EXPECT_TRUE(
      fails_with([&] { g.variable("w", {3}, floats({1, 2})); }, {"declared as f32[3]", "f32[2]"}));
  EXPECT_TRUE(
      fails_with([&] { g.variable("w", {-1}, fr::init::zeros()); }, {"must be fully known"}));
  EXPECT_TRUE(fails_with([&] { g.variable("w", {}, g.input("x", fr::f32, {})); },
                         {"depends on input \"x\""}));
  const fr::Value fed = g.input("fed", fr::f32, {-1});
  EXPECT_TRUE(fails_with([&] { evaluate(v.assign(fed), {{fed, floats({1})}}); },
                         {"assign", "[1], where [2] is needed"}));
}

TEST(Graph, DeviceNamesAreChecked) {
  fr::Graph g;
  for (const char* name : {"tpu:0", "cpu:", "cpu:-1", "cpu:1x", "cpu:999"}) {
    EXPECT_TRUE(fails_with([&] { return g.device(name); }, {name, "is not a device"}));
  }
  const auto on_gpu = g.device("gpu:200");
  EXPECT_TRUE(
      fails_with([&] { evaluate(g.constant(1.0F) + 1); }, {"add", "there is no device gpu:200: "}));
}

}  // namespace
