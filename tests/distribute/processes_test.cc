// The trainers on several replicas, and several processes under mpirun, on loopback.
#include "tests/programs.h"

namespace {

TEST(Processes, BothTrainersFollowTheSameLossesOnAnyReplicasAndRanks) {
  const TemporaryFolder folder;
  for (const auto& [start, last] : small_trainings(folder)) {
    const std::string command = start + " --steps 20 --devices cpu:0";
    const Numbers expected = figures_of(run(command), last);
    EXPECT_EQ(expected.size(), 12);
    std::vector outcomes{run(command + ",cpu:1"), run(command + ",cpu:1,cpu:2")};
    if (!on_ranks(2).empty()) outcomes.push_back(run(command + " --threads 1", on_ranks(2)));
    for (const Outcome& outcome : outcomes) {
      ASSERT_TRUE(outcome.status == 0 && outcome.has("and 0 gathers")) << outcome.output;
      EXPECT_TRUE(near(figures_of(outcome, last), expected, 1e-3)) << outcome.output;
    }
  }
}

class Ranks : public testing::Test {
 protected:
  void SetUp() override {
    if (on_ranks(2).empty()) GTEST_SKIP() << "this build has no MPI";
  }
  static Outcome run_case(const std::string& name) {
    const TemporaryFolder folder;
    return run("rank_tests --gtest_color=no --gtest_filter=Rank." + name,
               "env FOLDER=" + folder.path() + " " + on_ranks(2));
  }
  static bool ended_with_an_error(const Outcome& outcome) {
    return outcome.status != 0 && outcome.status != 124;
  }  // timeout's
};

TEST_F(Ranks, PassTheScenariosWithTwoReplicasEach) {
  const Outcome outcome = run(
      "scenarios_tests --gtest_brief=1 --gtest_filter='*2Replicas:On/Mirrored.*/1-*Video*:*Sine*'",
      on_ranks(2));
  EXPECT_EQ(outcome.status, 0) << outcome.output;
}

TEST_F(Ranks, GatherWhatIsFetchedAndMustAgreeOnTheirSessions) {
  const Outcome outcome = run_case("Agrees*");
  EXPECT_TRUE(outcome.status == 0 && outcome.has("PASSED  ] 5 tests")) << outcome.output;
}

TEST_F(Ranks, OneThatDiesOrFailsEndsTheJob) {
  for (const char* name : {"IsKilled", "HasABadIndex"}) {
    const Outcome outcome = run_case(name);
    EXPECT_TRUE(ended_with_an_error(outcome) && outcome.has("first step done") &&
                !outcome.has("second step done"))
        << outcome.output;
  }
}

TEST_F(Ranks, NoneCommitsARunThatFailsOnAnother) {
  const Outcome outcome = run_case("FailsAfter*");
  EXPECT_TRUE(outcome.has("process 0 changed nothing") && outcome.has("process 1 changed nothing"))
      << outcome.output;
}

TEST_F(Ranks, OneThatHangsEndsTheJobAtTheDeadline) {
  const Outcome outcome = run_case("Hangs");
  EXPECT_TRUE(ended_with_an_error(outcome) && outcome.has("has waited 3 seconds for the others"))
      << outcome.output;
}

}  // namespace
