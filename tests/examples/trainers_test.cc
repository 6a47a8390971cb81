// The trainers, run as a user would: their output, their flags and their errors.

#include <filesystem>

#include "examples/support/corpus.h"
#include "examples/support/image_data.h"
#include "tests/programs.h"

namespace {

TEST(Trainers, ListTheirFlagsAndRefuseBadOnes) {
  for (const std::string program : {"train_inception", "train_rnn"}) {
    const Outcome help = run(program + " --help");
    EXPECT_EQ(help.status, 0);
    for (const char* flag : {"--data", "--steps", "--epochs", "--batch-size", "--learning-rate",
                             "--threads", "--seed", "--devices", "--precision"}) {
      EXPECT_TRUE(help.has(flag)) << flag;
    }
    EXPECT_TRUE(refuses(program + " --batch-size 0", {"--batch-size", "above 0"}));
    EXPECT_TRUE(refuses(program + " --learning-rate nan", {"--learning-rate"}));
    EXPECT_TRUE(refuses(program + " --device gpu:200", {"there is no device gpu:200: "}));
    EXPECT_TRUE(refuses(program + " --stepz 3", {"--stepz"}));
  }
}

TEST(TrainInception, LearnsASmallSetAndRepeatsItself) {
  const TemporaryFolder folder;
  write_stripes(folder, "train", 50);
  write_stripes(folder, "t10k", 21);
  const std::string command =
      "train_inception --epochs 20 --batch-size 16 --threads 2 --data " + folder.path();
  const Outcome outcome = run(command);
  EXPECT_EQ(outcome.status, 0) << outcome.output;
  EXPECT_TRUE(outcome.has("step 80/80") && outcome.has("images/s") && outcome.has(" left\n"))
      << outcome.output;
  EXPECT_FALSE(outcome.has("\r"));
  EXPECT_EQ(outcome.from("test accuracy"), "test accuracy: 1.0000\n");
  EXPECT_EQ(run(command).number_after("loss "), outcome.number_after("loss "));
  EXPECT_TRUE(run(command + " --steps 3").has("step 3/3"));
}

TEST(TrainInception, TrainsTheFullSizeNetworksOnResizedImages) {
  const TemporaryFolder folder;
  write_stripes(folder, "train", 4);
  write_stripes(folder, "t10k", 4);
  const std::string command = "train_inception --steps 2 --test-images 3 --data " + folder.path();
  // timm's models have these many with two classes.
  for (const auto& [model, parameters] :
       {std::pair{" --model v3", "21789666 parameters"}, {" --model v4", "41145890 parameters"}}) {
    const Outcome outcome = run(command + model);
    EXPECT_EQ(outcome.status, 0);
    EXPECT_TRUE(outcome.has(parameters) && outcome.has("on 3 images") &&
                outcome.has("test accuracy: "))
        << outcome.output;
  }
  EXPECT_TRUE(refuses(command + " --model v5", {"--model", "v5"}));
  EXPECT_TRUE(refuses(command + " --model v3 --image-size 74", {"at least 75"}));
}

TEST(Trainers, WriteATraceAndPrintItsSummary) {
  const TemporaryFolder folder;
  const std::string path = folder.path() + "/trace.json";
  for (const auto& [command, last] : small_trainings(folder)) {
    std::filesystem::remove(path);
    const Outcome outcome = run(command + " --trace " + path);
    EXPECT_TRUE(outcome.has(last) && outcome.has("peak MiB") && outcome.has("\nfused "))
        << outcome.output;
    EXPECT_GT(std::filesystem::file_size(path), 10'000);
    EXPECT_TRUE(refuses(command + " --trace " + path + "/x", {"cannot write the trace"}));
  }
}

TEST(Trainers, LearnInEither16BitPrecision) {
  const TemporaryFolder folder;
  for (const auto& [command, last] : small_trainings(folder)) {
    const Numbers wide = figures_of(run(command + " --steps 20"), last);
    for (const char* precision : {"f16", "bf16"}) {
      const Numbers narrow = figures_of(
          run(command + " --steps 20 --devices cpu:0,cpu:1 --precision " + precision), last);
      ASSERT_EQ(narrow.size(), 12);
      EXPECT_NEAR(narrow[0], wide[0], 0.01);
      EXPECT_NE(narrow, wide);
      EXPECT_NEAR(narrow[0] - narrow[10], wide[0] - wide[10], 0.3 * (wide[0] - wide[10]))
          << command << precision;
    }
  }
}

TEST(SmallExamples, LearnOnTwoReplicas) {
  EXPECT_LT(run("sine cpu:0 cpu:1").number_after("held-out squared error: "), 0.15);
  EXPECT_GT(run("tabular cpu:0 cpu:1").number_after("validation F1: "), 0.85);
  EXPECT_TRUE(refuses("sine tpu", {"is not a device"}));
}

TEST(Dates, LearnsToRewriteThemAndStopsAtTheEndToken) {
  const Outcome outcome = run("dates cpu:0 cpu:1");
  EXPECT_GT(outcome.number_after("exactly right: "), 0.97);
  EXPECT_LT(outcome.number_after("decoder steps: "),
            14);  // an answer has 11 tokens, and the limit is 20
}

TEST(TrainOnClips, TakesLessMemoryForTheSameLossWhenItRecomputes) {
  const TemporaryFolder folder;
  write_stripes(folder, "train", 32);
  write_stripes(folder, "t10k", 4);
  const std::string command =
      "train_on_clips --model small --frames 20 --batch-size 32 --data " + folder.path();
  const Outcome recomputed = run(command);
  const Outcome kept = run(command + " --keep-activations");
  EXPECT_EQ(recomputed.number_after("loss "), kept.number_after("loss "));
  EXPECT_LT(recomputed.number_after("peak memory: "), kept.number_after("peak memory: ") / 4);
}

TEST(TrainInception, NamesTheFileThatIsMissingOrDamaged) {
  const TemporaryFolder folder;
  const std::string command = "train_inception --data " + folder.path();
  EXPECT_TRUE(refuses(command, {"train-images-idx3-ubyte.gz", "No such file"}));
  write_stripes(folder, "train", 10);
  write_stripes(folder, "t10k", 4);
  folder.write("t10k-labels-idx1-ubyte", idx_file(0x08, {4}, "\1\1\1\7"));
  EXPECT_TRUE(refuses(command, {"t10k-labels-idx1-ubyte", "the label 7"}));
  folder.write("t10k-labels-idx1-ubyte", idx_file(0x08, {3}, "\1\1\1"));
  EXPECT_TRUE(refuses(command, {"t10k-labels-idx1-ubyte", "3 labels", "4 images"}));
  std::filesystem::resize_file(folder.path() + "/train-images-idx3-ubyte.gz", 40);
  EXPECT_TRUE(refuses(command, {"train-images-idx3-ubyte.gz", "cut short"}));
}

TEST(TrainInception, ReachesItsAccuracyOnFashionMnistWithDefaultFlags) {
  if (!std::filesystem::exists(examples::kFashionMnist))
    GTEST_SKIP() << "dataset-fashion-mnist is not installed";
  const Outcome outcome = run("train_inception");
  ASSERT_EQ(outcome.status, 0) << outcome.output;
  EXPECT_TRUE(outcome.has("99402 parameters"));
  EXPECT_GE(outcome.number_after("test accuracy: "), 0.895);
}

TEST(TrainRnn, LearnsARepeatingTextAndWritesItBack) {
  const TemporaryFolder folder;
  const std::string line = "na\xc3\xafve \xe2\x82\xac fox\n";
  std::string text;
  for (int i = 0; i < 100; ++i) text += line;
  folder.write("a.txt", text);
  folder.write("b.txt.gz", gzipped(text));
  const Outcome outcome =
      run("train_rnn --steps 60 --batch-size 4 --sequence-length 20 --data " + folder.path());
  ASSERT_EQ(outcome.status, 0) << outcome.output;
  EXPECT_TRUE(outcome.has("2400 characters of 11 kinds, the last 120 held out")) << outcome.output;
  EXPECT_TRUE(outcome.has(line + line + line)) << outcome.output;
  EXPECT_LT(outcome.number_after("validation bits per character: "), 0.1);
}

TEST(TrainRnn, NamesTheFileThatIsMissingOrDamaged) {
  const TemporaryFolder folder;
  const std::string command = "train_rnn --data " + folder.write("good.txt", "short") + " ";
  EXPECT_TRUE(refuses(command, {"good.txt", "has 6 characters"}));
  EXPECT_TRUE(refuses(command + folder.path() + "/none.txt", {"none.txt", "No such file"}));
  EXPECT_TRUE(refuses(command + folder.write("empty.txt", ""), {"empty.txt", "it is empty"}));
  EXPECT_TRUE(refuses(command + folder.write("latin.txt", "caf\xe9!"),
                      {"latin.txt", "line 1 is not valid UTF-8"}));
}

TEST(TrainRnn, ReachesItsScoreOnFortunesWithDefaultFlags) {
  if (!std::filesystem::exists(examples::default_texts().front()))
    GTEST_SKIP() << "fortunes is not installed";
  const Outcome outcome = run("train_rnn");
  ASSERT_EQ(outcome.status, 0) << outcome.output;
  EXPECT_TRUE(outcome.has("step 600/600"));
  EXPECT_LE(outcome.number_after("validation bits per character: "), 2.55);
}

}  // namespace
