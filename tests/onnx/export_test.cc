// The structure of exported models, and the errors. same_exports.py checks what they compute.
#include <freshet/onnx.h>

#include <algorithm>
#include <filesystem>

#include "examples/models/inception.h"
#include "runtime/io/onnx/model.h"
#include "tests/support.h"

namespace {

namespace onnx = fr::internal::onnx;
using fr::Value;
using fr::Values;
using Sizes = std::vector<std::variant<std::int64_t, std::string>>;

class OnnxExport : public testing::Test {
 protected:
  onnx::Model exported(const fr::Interface& interface, const fr::Feeds& fixed = {}) {
    fr::export_onnx(session, path, interface, {.fixed = fixed});
    return onnx::read_model(path);
  }
  onnx::Body graph_of(const Value& input, const Value& output, const fr::Feeds& fixed = {}) {
    return exported({{{"x", input}}, {{"y", output}}}, fixed).graph;
  }

  TemporaryFolder folder;
  std::string path = folder.path() + "/model.onnx";
  fr::Graph g;
  fr::Session session{g};
  Value x = g.input("x", fr::f32, {-1, 3});
};

std::ptrdiff_t count(const onnx::Body& body, const std::string& op) {
  return std::ranges::count(body.operations, op, &onnx::Operation::op);
}

const onnx::Body& subgraph(const onnx::Body& body, const std::string& op, const std::string& name) {
  const auto found = std::ranges::find(body.operations, op, &onnx::Operation::op);
  if (found == body.operations.end()) throw fr::Error("there is no " + op);
  return *std::get<std::shared_ptr<const onnx::Body>>(found->attributes.at(name));
}

const fr::Tensor& weight(const onnx::Body& body, const std::string& name) {
  return std::get<fr::Tensor>(body.initializers.at(name));
}

TEST_F(OnnxExport, KeepsAWeightWholeThatIsUsedInPart) {
  const fr::Variable w = g.variable("w", {6, 2}, fr::init::ones());
  EXPECT_EQ(weight(graph_of(x, fr::matmul(x, fr::slice(w, 0, {3, 6}))), "w").shape(), w.shape());
}

TEST_F(OnnxExport, TransposesOnlyTheInputOfAConvolutionalNetwork) {
  const Value images = g.input("images", fr::f32, {-1, 28, 28, 3});
  const Value training = g.input("training", fr::boolean, {});
  const onnx::Body body =
      graph_of(images, examples::inception_small(images, 10, training, 0.2), {{training, false}});
  EXPECT_EQ(count(body, "Transpose"), 1);
  EXPECT_GT(count(body, "Conv"), 10);
  EXPECT_EQ(count(body, "BatchNormalization"), count(body, "Conv"));
  EXPECT_EQ(count(body, "If") + count(body, "RandomUniformLike"), 0);
  EXPECT_EQ(body.inputs.at(0).sizes, (Sizes{"x_0", 28, 28, 3}));
  EXPECT_EQ(body.outputs.at(0).sizes, (Sizes{"x_0", 10}));
  for (const fr::Variable& variable : g.variables())
    EXPECT_EQ(weight(body, variable.name()).size(), variable.shape().elements());
}

TEST_F(OnnxExport, WritesCurrentWeightsAndCancelsTransposes) {
  const Value planes = g.input("planes", fr::f32, {-1, 2, 5, 5});
  const fr::Variable filter = g.variable("filter", {1, 1, 2, 3}, 0.0F);
  const fr::Variable bias = g.variable("bias", {3}, 1.0F);
  const Value y = fr::conv2d(fr::transpose(planes, {0, 2, 3, 1}), filter) + bias;
  session.set(filter, floats({1, 2, 3, 4, 5, 6}).reshaped(filter.shape()));
  const onnx::Body body = graph_of(planes, fr::transpose(y, {0, 3, 1, 2}));
  ASSERT_EQ(body.operations.size(), 1);
  EXPECT_EQ(body.operations[0].inputs, (std::vector<std::string>{"x", "filter", "bias"}));
  EXPECT_EQ(weight(body, "filter").shape(), (fr::Shape{3, 2, 1, 1}));
  EXPECT_TRUE(near(weight(body, "filter"), {1, 4, 2, 5, 3, 6}));
}

TEST_F(OnnxExport, KeepsALoopWithNoTransposeInIt) {
  const Value clips = g.input("clips", fr::f32, {-1, -1, 6, 6, 2});
  const fr::nn::Recurrent all = fr::nn::dynamic_rnn(
      [](const Value& row, const Values& state) { return fr::nn::conv_lstm_cell(row, state, 3); },
      fr::transpose(clips, {0, 1, 3, 4, 2}), Values(2, fr::zeros(g, {fr::dim(clips, 0), 6, 2, 4})));
  const onnx::Body body = graph_of(clips, all.output);
  EXPECT_EQ(count(subgraph(body, "Loop", "body"), "Conv"), 1);
  EXPECT_EQ(count(subgraph(body, "Loop", "body"), "Transpose"), 0);
  EXPECT_EQ(body.outputs.at(0).sizes, (Sizes{"x_0", "x_1", 6, 2, 4}));
}

TEST_F(OnnxExport, InlinesOnlyTheBranchesThatAreDecided) {
  const Value rate = g.input("rate", fr::f32, {});
  const Value other = g.input("other", fr::f32, {-1, 3});
  const Value y = fr::cond(rate > 0.5, [&] { return other + 1; }, [&] { return fr::exp(x); });
  const fr::Interface interface{{{"x", x}, {"rate", rate}}, {{"y", y}}};
  const onnx::Body body = exported(interface, {{rate, 0}}).graph;
  EXPECT_EQ(body.inputs.size(), 1);
  EXPECT_EQ(body.operations.at(0).op, "Exp");
  const onnx::Body open =
      exported({{{"x", x}, {"rate", rate}, {"other", other}}, {{"y", y}}}).graph;
  EXPECT_EQ(count(subgraph(open, "If", "else_branch"), "Exp"), 1);
  EXPECT_EQ(open.inputs.at(2).sizes, (Sizes{"other_0", 3}));
  EXPECT_EQ(open.outputs.at(0).sizes, (Sizes{"y_0", 3}));
  EXPECT_TRUE(fails_with([&] { exported(interface); }, {"input \"other\"", "`fixed`"}));
}

TEST_F(OnnxExport, GivesEveryValueANameOfItsOwn) {
  const Value y = fr::exp(fr::exp(x) * g.variable("0", {3}, 2.0F));
  const onnx::Model model = exported(
      {.inputs = {{"0", x}},
       .outputs = {{"Exp", y}, {"1", y}, {"1", y}, {"0", x}, {"x", x}, {"constant", g.constant(1)}},
       .metadata = {{"classes", "3"}}});
  std::multiset<std::string> names{model.graph.inputs.at(0).name};
  for (const auto& [name, tensor] : model.graph.initializers) names.insert(name);
  for (const onnx::Operation& operation : model.graph.operations)
    names.insert(operation.outputs.begin(), operation.outputs.end());
  for (const std::string& name : names) EXPECT_EQ(names.count(name), 1) << name;
  std::string outputs;
  for (const onnx::Declared& output : model.graph.outputs) {
    EXPECT_TRUE(names.contains(output.name)) << output.name;
    outputs += output.name + " ";
  }
  EXPECT_EQ(outputs, "Exp 1 0 x constant ");
  EXPECT_EQ(model.metadata.at("classes"), "3");
}

TEST_F(OnnxExport, DropsChecksAndInlinesUsersComposites) {
  static const fr::Primitive twice{
      .name = "add", .decompose = [](const fr::Forward& f) { return Values{f.inputs[0] * 2}; }};
  const Value checked =
      fr::with_dependencies({fr::assert_that(x > 0, "negative")}, fr::print(x, "x"));
  const onnx::Body body = graph_of(x, fr::apply(twice, {checked})[0]);
  ASSERT_EQ(body.operations.size(), 1);
  EXPECT_EQ(body.operations[0].op, "Mul");
}

TEST_F(OnnxExport, ListsAllThatItCannotExportAndWritesNothing) {
  const auto own = [&](const char* name, const Value& y) {
    const auto scope = g.scope(name);
    return calling(y, [] {});
  };
  const fr::Variable total = g.variable("total", {}, 0.0F);
  const Value y = repeat(2, own("first", x), [&](const Value& each) {
    total.assign_add(1);
    return own("second", each);
  });
  EXPECT_TRUE(fails_with([&] { graph_of(x, y + total); },
                         {"in \"first\"", "in \"second\"", "`decompose`", "variable \"total\""}));
  EXPECT_FALSE(std::filesystem::exists(path));
}

TEST_F(OnnxExport, IgnoresWritesThatNeverRun) {
  const Value training = g.input("training", fr::boolean, {});
  const Value y = fr::nn::batch_norm(x, training, {.update = fr::nn::NormUpdate::in_place});
  EXPECT_EQ(count(graph_of(x, y, {{training, false}}), "BatchNormalization"), 1);
  EXPECT_TRUE(fails_with([&] { exported({{{"x", x}, {"training", training}}, {{"y", y}}}); },
                         {"moving_mean", "no state"}));
}

TEST_F(OnnxExport, RefusesToDrawTheSameBitsTwice) {
  const Value y = fr::recompute([](const Value& each) { return fr::nn::dropout(each, 0.5); }, x);
  EXPECT_EQ(count(graph_of(x, y), "RandomUniformLike"), 1);
  const Value slope = fr::gradients(fr::sum(y * y), {x})[0];
  EXPECT_TRUE(fails_with([&] { graph_of(x, slope); }, {"random bits"}));
}

TEST_F(OnnxExport, RefusesBadInterfaces) {
  const auto refuses = [&](const fr::Interface& interface, const std::string& why,
                           const fr::Feeds& fixed = {}) {
    return fails_with([&] { exported(interface, fixed); }, {"export_onnx", why});
  };
  Value inner;
  repeat(2, x, [&](const Value& each) { return inner = each + 1; });
  fr::Graph other;
  EXPECT_TRUE(refuses({{{"x", x}}}, "no outputs"));
  EXPECT_TRUE(refuses({{{"x", x + 1}}, {{"y", x}}}, "is not an input"));
  EXPECT_TRUE(refuses({{{"a", x}, {"b", x}}, {{"y", x}}}, "listed twice"));
  EXPECT_TRUE(refuses({{{"x", x}}, {{"x", x + 1}}}, "two different values are called \"x\""));
  EXPECT_TRUE(refuses({{{"x", x}}, {{"", x}}}, "empty name"));
  EXPECT_TRUE(refuses({{{"x", x}}, {{"y", inner}}}, "lies in a loop"));
  EXPECT_TRUE(refuses({{}, {{"y", other.constant(1)}}}, "another graph"));
  EXPECT_TRUE(refuses({{}, {{"y", x}}}, "takes f32[?, 3], but is fixed as bool[]", {{x, true}}));
}

}  // namespace
