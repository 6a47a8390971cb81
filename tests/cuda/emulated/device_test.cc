// What only the emulator can show: what waits, what overlaps, and what a failure leaves behind.
#include <cuda_runtime_api.h>

#include <thread>

#include "tests/cuda/emulator/emulator.h"
#include "tests/support.h"

namespace {

using namespace std::chrono_literals;

/// Fails any test of this program that broke a contract or leaked.
class Contracts : public testing::EmptyTestEventListener {
  void OnTestEnd(const testing::TestInfo& /*test*/) override {
    const std::vector<std::string> violations = emulator::take_violations();
    if (!violations.empty())
      ADD_FAILURE() << violations.size() << " violations, first " << violations[0];
    EXPECT_EQ(emulator::bytes_allocated(), 0);
  }
};
[[maybe_unused]] const bool kListening =
    (testing::UnitTest::GetInstance()->listeners().Append(new Contracts), true);

std::int64_t count_during(const std::string& what, const std::function<void()>& action) {
  const std::int64_t before = emulator::count_of(what);
  action();
  return emulator::count_of(what) - before;
}

/// Two branches with norms, a loop, and a lookup that can fault.
struct Model {
  Model() {
    const fr::Value h = fr::nn::embedding(ids, 5, 8);
    const auto branch = [&](int window) {
      return fr::relu(fr::nn::batch_norm(fr::nn::conv2d(h, 4, window), true));
    };
    const fr::Value joined = fr::mean(fr::concat({branch(1), branch(2)}, -1), {1, 2});
    loss = fr::mean(fr::square(
        repeat(2, joined, [](const fr::Value& x) { return fr::tanh(fr::nn::dense(x, 8)); })));
    train = fr::Adam({.clip_norm = 1}).minimize(loss);
  }
  fr::Step step(fr::Session& session) const { return session.prepare({loss}, {ids}, {train}); }

  fr::Graph g;
  fr::Value ids = g.input("ids", fr::i32, {2, 2, 2});
  fr::Tensor batch{{0, 1, 2, 3, 4, 0, 1, 1}, {2, 2, 2}};
  fr::Value loss;
  fr::Op train;
};

TEST(Emulated, SaysWhyThereIsNoGpuAndUsesTheCpu) {
  for (const auto& [settings, why] :
       {std::pair{emulator::Settings{.driver = 0}, "no NVIDIA driver is installed"},
        {{.driver = 11'080}, "driver is for CUDA 11.8"},
        {{.devices = 0}, "no CUDA-capable device"}}) {
    const emulator::With with(settings);
    fr::Graph g;
    EXPECT_EQ(fr::gpu_count(), 0);
    EXPECT_TRUE(near(evaluate(fr::ones(g, {2}) + 1), {2, 2}));
    EXPECT_TRUE(fails_with([&] { return fr::Session(g, {.device = "gpu:0"}); },
                           {"there is no device gpu:0", why}));
  }
}

TEST(Emulated, ASteadyStepCopiesOnlyItsBatchAndLossAndNeverBlocks) {
  const Model model;
  fr::Session session(model.g);
  const fr::Step step = model.step(session);
  step({model.batch});
  const auto once = [&] { step({model.batch}); };
  EXPECT_EQ(count_during("upload", once), 1);
  EXPECT_LE(count_during("download", once),
            3);  // the loss, and the notes of the lookup and its gradient
  for (const char* call :
       {"cudaStreamSynchronize", "cudaDeviceSynchronize", "cudaHostAlloc", "cudnnCreate",
        "cublasCreate", "cudnnGetConvolutionForwardAlgorithm_v7"}) {
    EXPECT_EQ(count_during(call, once), 0) << call;
  }
}

TEST(Emulated, LoopsThatHostValuesSteerNeverWaitForTheGpu) {
  for (const int threads : {1, 4}) {
    fr::Graph g;
    const fr::Value lengths = g.input("lengths", fr::i32, {-1});
    const fr::Variable w = g.variable("w", {3}, fr::init::constant(2));
    const auto [count, y] = fr::while_loop(
        [&](const fr::Value& i, const fr::Value&) { return fr::any(i < lengths); },
        [&](const fr::Value& i, const fr::Value& x) {
          return std::tuple{i + 1,
                            fr::cond(i % 2 == 0, [&] { return x * w; }, [&] { return x + 1; })};
        },
        std::tuple{g.constant(0), fr::ones(g, {3})});
    const fr::Value slope = fr::gradients(y, {w})[0];
    std::optional<emulator::With> stalled;
    const fr::Value done =
        calling(fr::with_dependencies({slope}, fr::cast(count, fr::f32)), [&] { stalled.reset(); });
    fr::Session session(g, {.threads = threads});
    session.get(w);
    stalled.emplace(emulator::Settings{.holds_kernels = true});
    const std::vector<fr::Tensor> out =
        session.run({y, slope, done}, {{lengths, std::vector{1, 3}}}, {}, {.timeout = 10s});
    EXPECT_TRUE(near(out[0], {6, 6, 6}));  // (w + 1) w
    EXPECT_TRUE(near(out[1], {5, 5, 5}));
  }
}

TEST(Emulated, ACountFromTheGpuIsFetchedOnce) {
  fr::Graph g;
  const fr::Value x = g.constant(floats({20, 30})) + 1;
  const fr::Value y =
      repeat(fr::cast(fr::max(x), fr::i32), x, [](const fr::Value& v) { return v + 1; });
  EXPECT_EQ(count_during("download", [&] { EXPECT_TRUE(near(evaluate(y), {52, 62})); }), 2);
}

TEST(Emulated, WaitingForTheGpuHoldsUpNeitherOtherWorkNorTheDeadline) {
  fr::Graph g;
  const fr::Variable v = g.variable("v", {2}, fr::init::ones());
  const fr::Value bump = v.assign_add(1);
  fr::Values fetches;
  for (int i = 0; i < 4; ++i) {  // more waits than there are threads
    fetches.push_back(fr::while_loop([](const fr::Value& x) { return fr::sum(x) < 9; },
                                     [](const fr::Value& x) { return x * 2; }, bump));
  }
  std::atomic<int> calls = 0;
  fetches.push_back(calling(g.constant(1.0F), [&] { ++calls; }));
  fr::Session session(g, {.threads = 2});
  session.get(v);
  {
    const emulator::With stalled({.holds_kernels = true});
    EXPECT_TRUE(fails_with([&] { session.run(fetches, {}, {}, {.timeout = 200ms}); },
                           {"deadline", "waited for a GPU", "device_test.cc"}));
    EXPECT_EQ(calls, 1);
    EXPECT_TRUE(fails_with([&] { session.run({bump}, {}, {}, {.timeout = 20ms}); }, {"deadline"}));
  }
  EXPECT_TRUE(near(session.run(fetches)[0], {8, 8}));
  EXPECT_TRUE(near(session.get(v), {2, 2}));
}

TEST(Emulated, LargeBranchesOverlapAndAChainStaysOnOneStream) {
  fr::Graph g;
  const fr::Value x = fr::ones(g, {8, 32, 32, 32});
  const auto layer = [](const fr::Value& h) { return fr::relu(fr::nn::conv2d(h, 32, 3)); };
  const fr::Value branches = fr::concat({layer(x), layer(x), layer(x)}, -1);
  const fr::Value chain = layer(layer(layer(x)));
  const emulator::With dry({.dry = true});
  fr::Session session(g, {.threads = 1});
  session.run({branches, chain});
  fr::Session unfused(g, {.threads = 1, .passes = fr::Passes::none()});
  unfused.run({branches});
  // Two branches of three kernels or more; fused, only each convolution's two are their own.
  EXPECT_GE(count_during("overlap", [&] { unfused.run({branches}); }), 6);
  EXPECT_GE(count_during("overlap", [&] { session.run({branches}); }), 4);
  EXPECT_EQ(count_during("overlap", [&] { session.run({chain}); }), 0);
}

TEST(Emulated, AStagedBatchIsCopiedWhileKernelsRun) {
  const Model model;
  fr::Session session(model.g);
  fr::Session plain(model.g);
  const fr::Step step = model.step(session);
  step({model.batch});
  const fr::StagedStep first = step.stage({model.batch});
  std::optional<emulator::With> busy(std::in_place, emulator::Settings{.holds_kernels = true});
  const fr::StagedStep second = step.stage({model.batch});
  EXPECT_EQ(emulator::copies_left(), 0);
  busy.reset();
  EXPECT_EQ(count_during("upload", [&] { first(); }), 0);
  for (int i = 0; i < 2; ++i) model.step(plain)({model.batch});
  EXPECT_TRUE(near(second()[0], numbers(model.step(plain)({model.batch})[0])));
  EXPECT_TRUE(fails_with([] { fr::StagedStep()(); }, {"is empty"}));
}

TEST(Emulated, PlansShareOneCopyOfAConstant) {
  fr::Graph g;
  const fr::Value ids = g.input("ids", fr::i32, {-1});
  const fr::Value rows = fr::gather(g.constant(noise({1000, 100})), ids);
  fr::Session session(g);
  for (int count = 1; count < 10; ++count) session.run({rows}, {{ids, std::vector<int>(count)}});
  EXPECT_LT(session.memory("gpu:0").in_use, 500'000);
}

TEST(Emulated, AFailureOfAnyCallOfAStepIsAnErrorThatChangesNothing) {
  const Model model;
  const fr::SessionOptions options{.threads = 1, .task_grain = {}, .deterministic = true};
  fr::Session undisturbed(model.g, options);
  const auto state = [&](fr::Session& session) {
    Numbers all;
    for (const fr::Variable& v : model.g.variables())
      std::ranges::copy(numbers(session.get(v)), std::back_inserter(all));
    return all;
  };
  const Numbers before = state(undisturbed);
  model.step(undisturbed)({model.batch});
  const Numbers after = state(undisturbed);
  int errors = 0;
  int named = 0;
  for (int call = 1;; call += 1 + (call / 200)) {
    SCOPED_TRACE(call);
    fr::Session session(model.g, options);
    session.get(model.g.variables()[0]);
    const fr::Step step = model.step(session);
    emulator::fail_call(call);
    try {
      step({model.batch});  // a failure to free is not an error
      if (!emulator::fail_call(0)) break;
    } catch (const fr::Error& error) {
      ++errors;
      named +=
          std::string_view(error.what()).find("device_test.cc") != std::string_view::npos ? 1 : 0;
      ASSERT_EQ(state(session), before) << error.what();
      step({model.batch});
    }
    ASSERT_EQ(state(session), after);
  }
  EXPECT_GT(errors, 300);
  EXPECT_GT(named, errors * 9 / 10);  // the others come while the run waits for all nodes
}

[[noreturn]] void break_the_gpu() {
  bool reported = false;
  {
    const Model model;
    fr::Session session(model.g);
    const fr::Step step = model.step(session);
    step({model.batch});
    static const emulator::With broken({.broken = true});
    reported = fails_with([&] { step({model.batch}); }, {"cudaErrorLaunchFailure"}) &&
               fails_with([&] { session.get(model.g.variables()[0]); }, {"cudaErrorLaunchFailure"});
  }
  std::_Exit(reported ? 0 : 1);
}

// It stays broken, and its memory lost, so this takes a process of its own.
TEST(Emulated, ABrokenGpuGivesErrorsAndItsSessionStillCloses) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(break_the_gpu(), testing::ExitedWithCode(0), "");
}

std::int64_t things_given_back() {
  std::int64_t calls = 0;
  for (const char* call : {"cudaFreeAsync", "cudaFreeHost", "cublasDestroy", "ncclCommFinalize"})
    calls += emulator::count_of(call);
  return calls;
}

[[noreturn]] void exit_with_a_static_session() {
  static std::int64_t before = 0;
  std::atexit([] { std::_Exit(things_given_back() == before ? 0 : 1); });
  static const Model model;
  static fr::Session session(model.g, {.strategy = fr::mirrored()});
  model.step(session)({model.batch});
  before = things_given_back();
  std::exit(2);  // NOLINT(concurrency-mt-unsafe): the session's threads are idle
}

TEST(Emulated, AStaticSessionCallsNoLibraryThatMayHaveShutDown) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(exit_with_a_static_session(), testing::ExitedWithCode(0), "");
}

TEST(Emulated, NoThreadStartsAGpuThatTheSessionDoesNotUse) {
  fr::Graph g;
  const fr::Value x = fr::while_loop([](const fr::Value& v) { return fr::sum(v) < 999; },
                                     [](const fr::Value& v) { return v + 1; }, fr::ones(g, {3}));
  fr::Session session(g, {.device = "gpu:1", .threads = 4, .task_grain = {}});
  std::jthread([&] { EXPECT_TRUE(near(session.run({x})[0], {333, 333, 333})); }).join();
  std::jthread([&] { EXPECT_GT(session.memory("gpu:1").reserved, 0); }).join();
}

TEST(Emulated, MemoryThatACopyHasYetToFreeIsWaitedFor) {
  fr::Graph g;
  const fr::Value x = g.input("x", fr::f32, {1000});
  const fr::Value total = fr::sum(fr::ones(g, {1000}));
  fr::Session session(g, {.threads = 1, .passes = fr::Passes::none()});
  const fr::Step step = session.prepare({fr::sum(x)}, {x});
  const emulator::With small({.memory_per_device = 6000});
  cudaGetLastError();  // of earlier tests
  step.stage({noise({1000})});
  EXPECT_TRUE(near(session.run({total})[0], {1000}));
  EXPECT_EQ(cudaGetLastError(), cudaSuccess);
}

TEST(Emulated, TheTf32SwitchReachesCudnn) {
  fr::Graph g;
  const fr::Value y = fr::conv2d(g.constant(noise({1, 4, 4, 8})), g.constant(noise({3, 3, 8, 4})));
  EXPECT_FALSE(near(fr::Session(g, {.tf32 = true}).run({y})[0], numbers(evaluate(y)), 1e-4));
}

TEST(Emulated, ConvolutionsThatCudnnLacksAreDoneAnyway) {
  fr::Graph g;
  const fr::Value x = g.constant(noise({2, 5, 6, 4}));
  const fr::Value filter = g.constant(noise({3, 2, 2, 6}));
  const fr::Value y = fr::conv2d(x, filter, {.strides = 2, .groups = 2});
  fr::Values values = fr::gradients(fr::sum(fr::square(y)), {x, filter});
  values.push_back(y);
  const std::vector<fr::Tensor> expected = fr::Session(g, {.device = "cpu:0"}).run(values);
  const emulator::With lacking({.has_convolutions = false});
  const std::vector<fr::Tensor> actual = fr::Session(g).run(values);
  for (std::size_t i = 0; i < values.size(); ++i)
    EXPECT_TRUE(near(actual[i], numbers(expected[i]), 1e-4));
}

TEST(Emulated, PaddingThatAnIntCannotHoldIsKeptFromCudnn) {
  fr::Graph g;
  const fr::Value y = fr::conv2d(fr::ones(g, {1, 2, 1, 1}), fr::ones(g, {301, 1, 1, 1}) * 3,
                                 {.dilations = 1 << 24});
  EXPECT_TRUE(near(evaluate(y), {3, 3}));
}

TEST(Emulated, ArraysOfMoreThanTwoToThe31ElementsAreGivenToTheLibrariesInParts) {
  fr::Graph g;
  const fr::Value x = fr::ones(g, {4099, 511, 511, 3}, fr::bf16);
  const fr::Value filter = fr::ones(g, {3, 3, 3, 5}, fr::bf16);
  const fr::Value y = fr::conv2d(x, filter);
  const fr::Value product = fr::matmul(fr::reshape(x, {-1, 1}), fr::ones(g, {1, 2}, fr::bf16));
  const fr::Values slopes = fr::gradients(y, {x, filter});
  const emulator::With dry({.dry = true});
  for (const char* call : {"cudnnConvolutionForward", "cudnnConvolutionBackwardData",
                           "cudnnConvolutionBackwardFilter"})
    EXPECT_EQ(
        count_during(call, [&] { fr::Session(g).run({}, {}, {y, slopes[0], slopes[1], product}); }),
        3);
}

}  // namespace
