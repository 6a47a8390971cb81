// Drawings and summaries.
#include <algorithm>

#include "tests/support.h"

namespace {

int count_of(const std::string& part, const std::string& text) {
  int count = 0;
  for (std::size_t at = text.find(part); at != std::string::npos; at = text.find(part, at + 1))
    ++count;
  return count;
}

TEST(RandomDraw, HasClustersDashedControlEdgesAndNamesAsText) {
  fr::Graph g;
  const fr::Value x = g.input("x", fr::f32, {2, 3});
  const auto scope = g.scope("a \"b\" \\N &amp; }\xff");
  const fr::Value looped =
      repeat(2, x, [](const fr::Value& h) { return fr::nn::dense(h, 3, {.name = "inner"}); });
  const fr::Value y = fr::with_dependencies({fr::exp(x)}, looped);
  fr::tanh(x);
  const std::string dot = fr::to_dot(g, {.ops = {y}});
  EXPECT_EQ(count_of("label=\"a \\\"b\\\" \\\\N &amp;amp; }\uFFFD\"", dot), 1) << dot;
  EXPECT_EQ(count_of("label=\"loop\";", dot), 1);
  EXPECT_EQ(count_of("label=\"inner\";", dot), 2);  // its variables lie outside the loop
  EXPECT_EQ(count_of("style=dashed", dot), 2);      // to the group of dependencies, and from it
  EXPECT_EQ(count_of("color=blue", dot), 2);
  EXPECT_EQ(count_of("tanh", dot), 0);
  EXPECT_EQ(count_of("tanh", fr::to_dot(g)), 1);
  EXPECT_EQ(count_of("random", fr::to_dot(g)), 0);
  EXPECT_EQ(count_of(" -> ", fr::to_dot(g, {.scope_depth = 1})), 1);
}

TEST(Summary, ListsEachScopesVariablesAndTheTotals) {
  fr::Graph g;
  fr::nn::batch_norm(fr::nn::dense(g.input("x", fr::f32, {-1, 3}), 4, {.name = "hidden"}), true,
                     {.name = "norm"});
  EXPECT_EQ(fr::summary(g),
            "scope     trainable        other  variables\n"
            "hidden           16            0  kernel [3, 4], bias [4]\n"
            "norm              8            8  gamma [4], beta [4], moving_mean [4], "
            "moving_variance [4]\n"
            "total            24            8  0.00 MiB\n");
}

}  // namespace
