// The trainers on a user's own files: checkpoints, kills, photos, pretrained weights and samples.
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <random>
#include <thread>

#include "tests/programs.h"

namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

/// Starts a program, and gives its status once `signal` has ended it: `delay` after it has saved,
/// or if it need not save, after it began.
int stopped(const std::string& arguments, const std::string& folder, int signal, bool after_saving,
            std::chrono::microseconds delay) {
  const fr::Checkpoints checkpoints(folder);
  const auto newest = [&] {
    const std::vector<std::string> paths = checkpoints.paths();
    return paths.empty() ? "" : paths.back();
  };
  const std::string before = newest();
  const std::string command = "exec '" + fs::read_symlink("/proc/self/exe").parent_path().string() +
                              "'/" + arguments + " >/dev/null";
  const pid_t child = fork();
  if (child == 0) _exit(execl("/bin/sh", "sh", "-c", command.c_str(), nullptr));
  int status = 0;
  while (after_saving && newest() <= before) {
    if (waitpid(child, &status, WNOHANG) != 0) return status;
    std::this_thread::sleep_for(1ms);
  }
  std::this_thread::sleep_for(delay);
  kill(child, signal);
  waitpid(child, &status, 0);
  return status;
}

TEST(Trainers, KilledFiftyTimesEndWithTheSameBits) {
  const TemporaryFolder folder;
  const std::string command = small_trainings(folder)[0].first +
                              " --steps 600 --devices cpu:0,cpu:1 --checkpoint-dir " +
                              folder.path();
  const std::string killed = folder.path() + "/killed";
  ASSERT_EQ(run(command + "/whole").status, 0);
  std::mt19937 random(1);
  for (int i = 0; i < 50; ++i) {
    const bool after_saving = i % 5 != 4;
    const int status =
        stopped(command + "/killed --checkpoint-every 1", killed, SIGKILL, after_saving,
                std::chrono::microseconds(random() % (after_saving ? 25'000 : 80'000)));
    ASSERT_TRUE(WIFSIGNALED(status)) << "kill " << i << ": status " << status;
  }
  EXPECT_EQ(
      WEXITSTATUS(stopped(command + "/killed --checkpoint-every 7", killed, SIGTERM, true, 1ms)),
      128 + SIGTERM);
  const Outcome last = run(command + "/killed");
  EXPECT_GE(last.number_after("resuming after step "), 40);
  EXPECT_TRUE(contents_of(fr::Checkpoints(killed).paths().back()) ==
              contents_of(folder.path() + "/whole/step-000000600.safetensors"));
  EXPECT_EQ(std::distance(fs::directory_iterator(killed), {}), 3);
}

TEST(Trainers, ResumeOnTwoProcessesWhatOneBegan) {
  if (on_ranks(2).empty()) GTEST_SKIP() << "there is no MPI";
  const TemporaryFolder folder;
  for (const auto& [command, last] : small_trainings(folder)) {
    const std::string saved = folder.path() + "/" + command.substr(0, command.find(' '));
    ASSERT_EQ(run(command + " --steps 2 --checkpoint-dir " + saved).status, 0);
    fs::copy(saved, saved + "2");
    const Outcome one = run(command + " --steps 5 --checkpoint-dir " + saved);
    const Outcome two = run(command + " --steps 5 --checkpoint-dir " + saved + "2", on_ranks(2));
    EXPECT_TRUE(two.has("resuming after step 2\n")) << two.output;
    EXPECT_TRUE(near(figures_of(two, last), figures_of(one, last), 2e-3));
    EXPECT_EQ(fr::Checkpoints(saved + "2").read()->metadata.at("fit.step"), "5");
  }
}

TEST(TrainInception, LearnsPhotosPredictsAndFineTunes) {
  const TemporaryFolder folder;
  const std::string at = " " + folder.path() + "/";
  const std::string train = "train_inception --image-size 16 --batch-size 12 --steps 60 --data ";
  const std::string two = write_photos(folder, "two", {"red \"hot\"", "vert é"});
  const Outcome first = run(train + two + " --summary --checkpoint-dir" + at + "first --log-dir" +
                            at + "logs --draw" + at + "model.dot --export" + at + "torch");
  EXPECT_TRUE(first.has("36 training images in 2 classes") && first.has("test accuracy: 1.0000") &&
              first.has("\nstem/conv "))
      << first.output;
  EXPECT_NE(contents_of(fs::directory_iterator(folder.path() + "/logs")->path())
                .find("epoch/val_accuracy"),
            std::string::npos);
  EXPECT_TRUE(contents_of(folder.path() + "/model.dot").starts_with("digraph"));
  const std::string predict = "train_inception --predict '" + two + "/vert é/3.jpg' ";
  const Outcome named = run(predict + "--checkpoint-dir" + at + "first");
  EXPECT_LT(named.output.find("  vert é\n"), named.output.find("  red \"hot\"\n")) << named.output;
  EXPECT_GT(named.number_after("3.jpg\n"), 0.9);
  EXPECT_EQ(run(predict + "--image-size 16 --pretrained" + at + "torch --labels " +
                folder.write("names", "red \"hot\"\r\nvert é\r\n"))
                .output,
            named.output);

  const std::string three = write_photos(folder, "three", {"a", "b", "c"});
  const Outcome second = run(train + three + " --pretrained" + at +
                             "torch --freeze stem 'mixed1*' --checkpoint-dir" + at + "second");
  EXPECT_TRUE(second.has("2 mismatched: logits/kernel") && second.has("test accuracy: 1.0000"))
      << second.output;
  const auto before = fr::Checkpoints(folder.path() + "/first").read()->tensors;
  const auto after = fr::Checkpoints(folder.path() + "/second").read()->tensors;
  for (const char* name : {"stem/conv/kernel", "mixed1/a/bn/moving_mean"})
    EXPECT_EQ(numbers(after.at(name)), numbers(before.at(name)));
  EXPECT_NE(numbers(after.at("mixed2/a/bn/moving_mean")),
            numbers(before.at("mixed2/a/bn/moving_mean")));

  EXPECT_TRUE(refuses(train + three + " --checkpoint-dir" + at + "first",
                      {"cannot resume", "another folder"}));
  EXPECT_TRUE(refuses(train + three + " --freeze features", {"no scope \"features\""}));
  EXPECT_TRUE(
      refuses(train + three + " --model resnet18 --pretrained" + at + "torch", {"does not fit"}));
  EXPECT_TRUE(refuses(predict, {"needs weights"}));
}

TEST(TrainRnn, ContinuesAPromptFromItsCheckpoint) {
  const TemporaryFolder folder;
  std::string text;
  for (int i = 0; i < 100; ++i) text += "añb€c𝄞 ";
  const std::string command =
      "train_rnn --sample-length 9 --checkpoint-dir " + folder.path() + "/saved";
  ASSERT_EQ(run(command + " --steps 80 --batch-size 4 --sequence-length 12 --data " +
                folder.write("text", text))
                .status,
            0);
  EXPECT_EQ(run(command + " --sample --prompt 'añb€'").output, "añb€c𝄞 añb€c𝄞\n");
  EXPECT_TRUE(refuses(command + " --sample --prompt z", {"had no \"z\""}));
}

TEST(Tabular, LearnsFromASpreadsheetsFile) {
  const TemporaryFolder folder;
  std::string text = "Pears and plums;;\r\nkind;grams;width\r\n";
  for (int i = 0; i < 200; ++i)
    text += (i % 2 == 0 ? "pear;1" : "plum;") + std::to_string(40 + (i % 23)) + ",5;" +
            std::to_string(i % 7) + "\r\n";
  const Outcome outcome = run("tabular " + folder.write("fruit.csv", text) + " kind");
  EXPECT_TRUE(outcome.has("200 rows, 2 features, 2 classes") && outcome.has("validation F1: 1\n"))
      << outcome.output;
  EXPECT_TRUE(refuses("tabular " + folder.path() + "/fruit.csv",
                      {"line 3, column \"kind\": \"pear\" is not a number"}));
}

}  // namespace
