// Spelled-out composites are recognized, and what only resembles them is left as it is.
#include <cmath>

#include "tests/onnx/onnx_text.h"

namespace {

/// Whether the output is computed by that op, and equals what the nodes give one by one. Asking for
/// an inner value keeps it from being recognized.
void expect_composite(const OnnxFile& file, const std::string& op, bool is_found,
                      const std::string& inner, const std::vector<fr::Tensor>& inputs) {
  Imported whole(file);
  Imported parts(file, {.outputs = {"y", inner}});
  const auto has = [&](Imported& model) {
    const std::string text =
        model.session.prepare({model.model.outputs[0].second}, model.model.inputs.items())
            .plan_text(inputs);
    return text.find("= " + op + "(") != std::string::npos;
  };
  EXPECT_EQ(has(whole), is_found);
  EXPECT_FALSE(has(parts));
  EXPECT_TRUE(near(whole.run(inputs)[0], numbers(parts.run(inputs)[0]), 1e-5));
}

TEST(OnnxPatterns, GeluIsKnownByItsValues) {
  for (const std::string root : {"1.4142135", "1.4"}) {
    const OnnxFile file("(float[N] x) => (float[N] y) <float root = {" + root +
                        R"(}, float one = {1.0}, float half = {0.5}> {
        a = Div(x, root)  e = Erf(a)  gate = Add(one, e)  h = Mul(half, x)  y = Mul(h, gate) })");
    expect_composite(file, "gated", root != "1.4", "gate", {noise({9})});
  }
}

TEST(OnnxPatterns, NormsAlongAnyAxisTakeTheirScaleAndShift) {
  for (const std::string power : {"2.0", "4.0"}) {
    const OnnxFile file("(float[N, 4, 3] x) => (float[N, 4, 3] y) <float two = {" + power + R"(},
          float epsilon = {0.01}, float[4, 1] gamma = {}, float[4, 1] beta = {}> {
        m = ReduceMean<axes = [1]>(x)  d = Sub(x, m)  s = Pow(d, two)  v = ReduceMean<axes = [1]>(s)
        wide = Add(v, epsilon)  r = Sqrt(wide)  unit = Div(d, r)  g = Mul(gamma, unit)  y = Add(g, beta) })",
                        13);
    expect_composite(file, "row_norm", power == "2.0", "r", {noise({2, 4, 3})});
  }
}

TEST(OnnxPatterns, AnRmsNormMayMultiplyByAnInverse) {
  const OnnxFile file(
      R"((float[N, 2, 3] x) => (float[N, 2, 3] y) <float one = {1.0}, float epsilon = {0.01}> {
      s = Mul(x, x)  v = ReduceMean<axes = [-1]>(s)  wide = Add(v, epsilon)  r = Sqrt(wide)
      inverse = Div(one, r)  y = Mul(x, inverse) })",
      13);
  expect_composite(file, "row_norm", true, "r", {noise({2, 2, 3})});
}

TEST(OnnxPatterns, AttentionIsExactForAnyAddedMask) {
  const OnnxFile file(
      R"((float[N, 3, 2, 4] q, float[N, 3, 2, 4] k, float[N, 1, 1, 3] mask) => (float[N, 3, 2, 4] y)
      <float two = {2.0}> {
        qh = Transpose<perm = [0, 2, 1, 3]>(q)  kt = Transpose<perm = [0, 2, 3, 1]>(k)
        vh = Transpose<perm = [0, 2, 1, 3]>(k)
        p = MatMul(qh, kt)  s = Div(p, two)  masked = Add(s, mask)  w = Softmax(masked)
        mixed = MatMul(w, vh)  y = Transpose<perm = [0, 2, 1, 3]>(mixed) })");
  const auto inputs = [](const std::vector<float>& mask) {
    return std::vector{noise({2, 3, 2, 4}), noise({2, 3, 2, 4}, fr::f32, 2),
                       fr::Tensor(mask, {2, 1, 1, 3})};
  };
  const std::vector<float> padding{0, 0, -3e38F, 0, -INFINITY, 0};
  const std::vector<float> bias{0, 0.5, -2, 0, 0, 0};
  const std::vector<float> nothing_seen{0, 0, 0, -3e38F, -3e38F, -3e38F};
  Imported imported(file);
  for (const auto& mask : {padding, bias, nothing_seen}) {
    expect_composite(file, "attention", true, "w", inputs(mask));
    EXPECT_EQ(imported.calls("attention", inputs(mask)), mask == padding ? 1 : 0);
  }
  EXPECT_EQ(imported.calls("transpose", inputs(padding)), 0);
  // Such a penalty hides a key only from small scores.
  std::vector older = inputs({0, 0, -1e4, 0, -1e4, 0});
  EXPECT_EQ(imported.calls("attention", older), 1);
  for (float& query : older[0].mutable_data<float>()) query *= 1e5;
  expect_composite(file, "attention", true, "w", older);
  EXPECT_EQ(imported.calls("attention", older), 0);
}

}  // namespace
