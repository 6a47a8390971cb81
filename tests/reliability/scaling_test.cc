// Ten times the graph takes about ten times the instructions to build, differentiate and plan.
#include "tests/instructions.h"
#include "tests/support.h"

namespace {

/// Builds a loss of `x` that has `n` of something.
using Family = fr::Value (*)(const fr::Value& x, int n);

/// The family that applies `Layer` again and again.
template <auto Layer>
fr::Value chain(const fr::Value& x, int n) {
  fr::Value h = x;
  for (int i = 0; i < n; ++i) h = Layer(h);
  return h;
}

/// The family that applies it side by side.
template <auto Layer>
fr::Value towers(const fr::Value& x, int n) {
  fr::Values each;
  for (int i = 0; i < n; ++i) each.push_back(Layer(x + i));
  return fr::concat(each, 1);
}

fr::Value elementwise(const fr::Value& x) { return fr::tanh(x * 0.5) + x; }
fr::Value layer(const fr::Value& x) { return fr::nn::batch_norm(fr::nn::dense(x, 2), true); }
fr::Value shared_layer(const fr::Value& x) {
  const auto scope = x.graph().scope("shared", fr::Reuse::automatic);
  return fr::nn::batch_norm(fr::nn::dense(x, 2, {.name = "dense"}), true, {.name = "norm"});
}
fr::Value loop(const fr::Value& x) {
  return repeat(2, x, [](const fr::Value& y) { return fr::nn::dense(y, 2); });
}
/// Its loop variable starts whole, and mirroring must find out that it is split.
fr::Value accumulator(const fr::Value& x) {
  return repeat(2, fr::zeros(x.graph(), {4, 2}), [&](const fr::Value& sum) { return sum + x; });
}
fr::Value branch(const fr::Value& x) {
  return fr::cond(fr::sum(x) > 0, [&] { return fr::tanh(x); }, [&] { return -x; });
}
fr::Value ordered(const fr::Value& x) {
  const auto scope = x.graph().scope("shared", fr::Reuse::automatic);
  const fr::Variable count = x.graph().variable("count", {}, 0, {.trainable = false});
  return fr::with_dependencies({count.assign_add(1)}, x) + 1;
}
fr::Value own_gradient(const fr::Value& x) {
  const fr::Value at = fr::identity(x);
  return x - fr::stop_gradient(fr::gradients(fr::square(at), {at})[0]);
}
fr::Value unrolled(const fr::Value& x, int n) {
  fr::Values outputs{x};
  for (const fr::Value& row : fr::split(fr::concat(fr::Values(n, x), 1), n, 1))
    outputs.push_back(fr::tanh(outputs.back() + row));
  return fr::stack(outputs, 1);
}
/// Each partial sum is needed whole, and is also a term of the next.
fr::Value running_sums(const fr::Value& x, int n) {
  fr::Value sum = fr::sum(x);
  fr::Value total = x;
  for (int i = 0; i < n; ++i) total += fr::tanh(sum *= 0.5);
  return total;
}
fr::Value long_body(const fr::Value& x, int n) {
  return repeat(2, x, [n](const fr::Value& y) { return chain<layer>(y, n); });
}
fr::Value many_loop_variables(const fr::Value& x, int n) {
  const auto body = [](const fr::Values& state, const fr::Values&) {
    fr::Scanned next;
    for (const fr::Value& each : state) next.state.push_back(fr::nn::dense(each, 2));
    return next;
  };
  return fr::concat(fr::scan(body, {}, fr::Values(n, x), {.length = 2}).state, 1);
}

/// It leaves room for sorting and for trees. Quadratic work would give 100.
constexpr double kMostRatio = 15;

struct Case {
  const char* name;
  Family family;
  int size;
};

/// Counts building, and then planning.
void build_and_plan(Family family, int n, const Count& count) {
  fr::Graph g;
  const fr::Value x = g.input("x", fr::f32, {-1, 2});
  fr::Value loss;
  fr::Op train;
  count([&] {
    loss = fr::mean(family(fr::nn::dense(x, 2), n));
    train = fr::Adam().minimize(loss);
  });
  fr::Session session(g, {.strategy = replicas(2), .threads = 2});
  count([&] {
    session.prepare({loss}, {x}, {train}).stage({noise({4, 2})});
    session.get(fr::global_step(g));
  });
}

class CpuScaling : public testing::TestWithParam<Case> {};
INSTANTIATE_TEST_SUITE_P(
    Of, CpuScaling,
    testing::Values(Case{"Elementwise", chain<elementwise>, 1000}, Case{"Layers", chain<layer>, 40},
                    Case{"SharedLayers", chain<shared_layer>, 100},
                    Case{"Towers", towers<elementwise>, 500}, Case{"Loops", chain<loop>, 50},
                    Case{"Accumulators", chain<accumulator>, 100},
                    Case{"Branches", chain<branch>, 200}, Case{"ControlEdges", chain<ordered>, 500},
                    Case{"Gradients", chain<own_gradient>, 500}, Case{"Unrolled", unrolled, 500},
                    Case{"RunningSums", running_sums, 500}, Case{"LongBody", long_body, 40},
                    Case{"LoopVariables", many_loop_variables, 60}),
    [](const auto& info) { return info.param.name; });

TEST_P(CpuScaling, TenTimesTheGraphIsNotAHundredTimesTheWork) {
  const std::vector<double> counts = instructions_of([](const Count& count) {
    // What is done only once in a process would flatter the ratio.
    build_and_plan(GetParam().family, 2, [](const auto& work) { work(); });
    for (const int times : {1, 10})
      build_and_plan(GetParam().family, times * GetParam().size, count);
  });
  if (counts.empty()) return;
  const double building = counts.at(2) / counts[0];
  const double planning = counts.at(3) / counts[1];
  std::printf("%s: building %.1f times, planning %.1f times\n", GetParam().name, building,
              planning);
  EXPECT_LT(std::max(building, planning), kMostRatio);
}

TEST(CpuScalingOfARun, ManyFeedsFetchesAndResultsThatOutliveTheirSession) {
  const auto run = [](int n) {
    fr::Graph g;
    fr::Feeds feeds;
    fr::Values fetches;
    for (int i = 0; i < n; ++i) {
      feeds.push_back({g.input("x", fr::f32, {}), i});
      fetches.push_back(feeds.back().input + 1);
    }
    std::vector<fr::Tensor> results = fr::Session(g).run(fetches, feeds);
    EXPECT_TRUE(near(results.back(), {static_cast<double>(n)}));
  };
  const std::vector<double> counts = instructions_of([&](const Count& count) {
    run(1);
    for (const int n : {5000, 50'000}) count([&] { run(n); });
  });
  if (counts.empty()) return;
  EXPECT_LT(counts.at(1), kMostRatio * counts[0]);
}

}  // namespace
