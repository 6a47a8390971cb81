// Counting instructions with Cachegrind. It reports a process's count as that ends, so a child that
// ends at once gives the count so far.
#include "tests/instructions.h"

#include <sys/wait.h>
#include <unistd.h>

#include <filesystem>
#include <sstream>

#include "tests/programs.h"

namespace {

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
constexpr bool kCanCount = false;
#else
constexpr bool kCanCount = true;
#endif

void note_count() {
  const pid_t child = fork();
  if (child == 0) _exit(0);
  waitpid(child, nullptr, 0);
  std::printf("counted by %d\n", child);
  std::fflush(stdout);
}

}  // namespace

std::vector<double> instructions_of(const std::function<void(const Count&)>& body) {
  if (setting("FRESHET_IS_COUNTED", 0) == 1) {
    body([](const std::function<void()>& work) {
      note_count();
      work();
      note_count();
    });
    return {};
  }
  if (!kCanCount) {
    [] { GTEST_SKIP() << "Valgrind cannot run a sanitized build"; }();
    return {};
  }
  const testing::TestInfo& test = *testing::UnitTest::GetInstance()->current_test_info();
  const TemporaryFolder folder;
  const Outcome outcome = run(std::filesystem::read_symlink("/proc/self/exe").filename().string() +
                                  " --gtest_filter=" + test.test_suite_name() + "." + test.name(),
                              "env FRESHET_IS_COUNTED=1 valgrind -q --tool=cachegrind "
                              "--cache-sim=no --cachegrind-out-file=" +
                                  folder.path() + "/%p");
  std::vector<double> so_far;
  std::istringstream lines(outcome.output);
  for (std::string line; std::getline(lines, line);) {
    if (!line.starts_with("counted by ")) continue;
    const Outcome report{
        0, contents_of(folder.path() + line.substr(line.rfind(' ')).replace(0, 1, "/"))};
    so_far.push_back(report.number_after("\nsummary:"));
  }
  EXPECT_TRUE(outcome.status == 0 && !so_far.empty()) << outcome.output;
  std::vector<double> counts;
  for (std::size_t i = 1; i < so_far.size(); i += 2) counts.push_back(so_far[i] - so_far[i - 1]);
  return counts;
}
