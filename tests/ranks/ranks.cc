// What each of two processes does in tests/distribute/processes_test.cc. Some cases fail on
// purpose.
#include <csignal>
#include <iostream>
#include <thread>

#include "tests/support.h"

namespace {

using std::chrono_literals::operator""s;

/// Between two steps, the second process calls `mishap`. Its rows of the second batch are `last`.
void train(const std::function<void()>& mishap, int last, std::chrono::seconds timeout = 1000s) {
  fr::Graph g;
  const fr::Value ids = g.input("ids", fr::i32, {-1});
  const fr::Op update = fr::Sgd().minimize(fr::sum(fr::gather(g.variable("w", {3}, 1), ids)));
  fr::Session session(g, {.strategy = fr::mirrored({}, {.timeout = timeout})});
  session.run({}, {{ids, std::vector{0, 1}}}, {update});
  std::cout << "first step done" << std::endl;
  if (fr::process_rank() == 1) mishap();
  session.run({}, {{ids, std::vector{0, last}}}, {update});
  std::cout << "second step done" << std::endl;
}

TEST(Rank, IsKilled) {
  train([] { std::raise(SIGKILL); }, 1);
}
TEST(Rank, HasABadIndex) {
  train([] {}, 7);
}
TEST(Rank, Hangs) {
  train([] { std::this_thread::sleep_for(1000s); }, 1, 3s);
}

TEST(Rank, AgreesOnEveryDtypeThatIsGathered) {
  ASSERT_EQ(fr::process_count(), 2);
  fr::Graph g;
  const fr::Value x = g.input("x", fr::f32, {2, -1});
  const fr::Tensor fed({-0.0F, 1.0F, 2.0F, 3.0F, 0.0F, 5.0F}, {2, 3});
  fr::Session session(g, {.strategy = fr::mirrored()});
  for (const fr::DType dtype :
       {fr::f32, fr::f64, fr::f16, fr::bf16, fr::i32, fr::i64, fr::u8, fr::boolean})
    EXPECT_TRUE(
        std::ranges::equal(session.run({fr::flatten(fr::cast(x, dtype), 0)}, {{x, fed}})[0].bytes(),
                           fed.to(dtype).bytes()));
}

TEST(Rank, AgreesWithOneDeviceThatBytesWrapAround) {
  fr::Graph g;
  const fr::Value x = g.input("x", fr::u8, {-1, 256});
  const fr::Value total =
      fr::scatter_add(fr::zeros(g, {1, 256}, fr::u8), fr::zeros(g, {2}, fr::i32), x);
  const fr::Tensor fed(std::vector<std::uint8_t>(512, 200), {2, 256});
  EXPECT_TRUE(near(fr::Session(g, {.strategy = fr::mirrored()}).run({total}, {{x, fed}})[0],
                   Numbers(256, 400 - 256)));
}

TEST(Rank, AgreesThatARunFailedAndCommitsNothing) {
  fr::Graph g;
  const fr::Value x = g.input("x", fr::f32, {-1});
  const fr::Variable w = g.variable("w", {}, 0);
  const fr::Value add = w.assign_add(fr::sum(x));
  const bool is_second = fr::process_rank() == 1;
  fr::Session skewed(g, {.strategy = fr::mirrored()});
  EXPECT_TRUE(!is_second || fails_with([&] { skewed.run({add}, {{x, 1}}); }, {"was fed"}));
  EXPECT_TRUE(
      fails_with([&] { skewed.run({add}, {{x, floats({1, 2})}}); }, {"not making the same run"}));
  EXPECT_TRUE(near(skewed.get(w), {0}));
}

TEST(Rank, AgreesOnWhatACheckpointFolderHolds) {
  fr::Graph g;
  const fr::Variable w = g.variable("w", {1 << 22}, fr::init::zeros());
  const fr::Value first = fr::gather(w, 0);
  const fr::Value bump = w.assign_add(1);
  fr::Session session(g, {.strategy = fr::mirrored()});
  const char* folder = std::getenv("FOLDER");  // NOLINT(concurrency-mt-unsafe): nothing sets it
  ASSERT_NE(folder, nullptr);
  const fr::Checkpoints checkpoints(folder);
  for (int step = 1; step <= 3; ++step) {
    session.run({}, {}, {bump});
    checkpoints.save(session, step);
    EXPECT_TRUE(checkpoints.restore(session).has_value());
    EXPECT_TRUE(near(session.run({first})[0], {static_cast<double>(step)}));
  }
  EXPECT_TRUE(fails_with([&] { fr::Checkpoints(checkpoints.paths().at(0)).save(session, 4); },
                         {fr::process_rank() == 0 ? "step-" : "the first process failed"}));
}

TEST(Rank, FailsAfterTheLastCollective) {
  fr::Graph g;
  const fr::Value x = g.input("x", fr::f32, {-1});
  const fr::Variable w = g.variable("w", {}, 0);
  const fr::Value late = fr::assert_that(x < w.assign_add(fr::sum(x)) / 2, "it is too large");
  fr::Session session(g, {.strategy = fr::mirrored()});
  session.get(w);
  const bool failed =
      fails_with([&] { session.run({}, {{x, floats({1, 200})}}, {late}, {.timeout = 2s}); },
                 {fr::process_rank() == 1 ? "too large" : "waited for other processes"});
  if (failed && near(session.get(w), {0}))
    std::cout << "process " << fr::process_rank() << " changed nothing" << std::endl;
}

TEST(Rank, AgreesOnItsSeedAndReplicasOrSaysSo) {
  const fr::Graph g;
  const int rank = fr::process_rank();
  EXPECT_TRUE(fails_with(
      [&] {
        return fr::Session(g, {.strategy = fr::mirrored(), .seed = static_cast<unsigned>(rank)});
      },
      {"the same seed"}));
  EXPECT_TRUE(fails_with([&] { return fr::Session(g, {.strategy = replicas(1 + rank)}); },
                         {"the same number of replicas"}));
}

}  // namespace
