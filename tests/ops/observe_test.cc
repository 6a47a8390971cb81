// Printing tensors, and observing values within a run.
#include <sstream>

#include "tests/support.h"

namespace {

TEST(Printing, ShowsATensorsTypeAndItsEdges) {
  std::ostringstream stream;
  stream << fr::Tensor({1.5F, -2.0F, 1e-7F, 4.0F}, {2, 2}) << " " << fr::Tensor(true) << " "
         << fr::Tensor();
  EXPECT_EQ(stream.str(), "f32[2, 2] [[1.5, -2], [1e-07, 4]] bool[] true f32[0] []");
  fr::Graph g;
  EXPECT_EQ(to_string(evaluate(fr::range(g, 2000))), "i32[2000] [0, 1, 2, ..., 1997, 1998, 1999]");
  testing::internal::CaptureStderr();
  evaluate(fr::print(g.constant(3), "a\x1b{}"));
  EXPECT_EQ(testing::internal::GetCapturedStderr(), "a\\x1b{}: i32[] 3\n");
}

TEST(Observing, CallsInOrderOnceAnIterationAndPassesGradients) {
  for (const int count : {1, 2}) {
    fr::Graph g;
    const fr::Value x = g.input("x", fr::f32, {-1});
    Numbers seen;
    const auto note = [&](const fr::Tensor& tensor) { seen.push_back(numbers(tensor).at(1)); };
    const fr::Value y = repeat(3, x,
                               [&](const fr::Value& h) {
                                 fr::observe(-h, note);
                                 return fr::observe(h * 2, note);
                               },
                               {.recompute = true});
    fr::Session session(g, {.strategy = replicas(count), .threads = 4, .task_grain = {}});
    EXPECT_TRUE(near(session.run({y, fr::gradients(fr::sum(y), {x})[0]}, {{x, floats({5, 1})}})[1],
                     {8, 8}));
    EXPECT_EQ(seen, (Numbers{-1, 2, -2, 4, -4, 8}));
    const fr::Value failing =
        fr::observe(g.constant(1), [](const fr::Tensor&) { throw fr::Error("enough"); });
    EXPECT_TRUE(fails_with([&] { session.run({failing}); }, {"observe", "enough"}));
  }
}

}  // namespace
