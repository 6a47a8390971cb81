// Random networks in f32, with NaNs, empty axes and bad indices: the passes and the replicas must
// give the values, shapes and errors of the graph as it was built. FRESHET_NETWORKS sets how many
// are run.
#include <algorithm>
#include <cmath>
#include <random>

#include "tests/support.h"

namespace {

class Network {
 public:
  explicit Network(unsigned seed) : random_(seed) {
    const std::int64_t batch = one_in(10) ? 0 : one_of({1, 3, 16});
    fr::Value y = seed % 2 == 0 ? images(std::min<std::int64_t>(batch, 4)) : sequences(batch);
    if (one_in(2)) y = y * scalar_loop();
    fetches = {y};
    const fr::Value kept = one_in(3) ? y : fr::select(fr::is_finite(y), y, 0);
    fr::Sources sources(g.trainable_variables());
    sources.emplace_back(input_);
    std::ranges::copy(fr::gradients(fr::mean(fr::sin(kept)), sources), std::back_inserter(fetches));
  }

  fr::Graph g;
  fr::Feeds feeds;
  fr::Values fetches;

 private:
  bool one_in(unsigned count) { return random_() % count == 0; }
  std::int64_t one_of(const std::vector<std::int64_t>& choices) {
    return choices[random_() % choices.size()];
  }

  fr::Tensor data(const fr::Shape& shape) {
    fr::Tensor tensor = noise(shape, fr::f32, random_());
    if (tensor.size() > 0 && one_in(3))
      tensor.mutable_data<float>()[random_() % tensor.size()] = NAN;
    return tensor;
  }

  fr::Value fed(const fr::Tensor& tensor, const fr::Shape& shape, int split_axis) {
    feeds.push_back({g.input("x", tensor.dtype(), shape, {.split_axis = split_axis}), tensor});
    return feeds.back().input;
  }

  fr::Value scalar_loop() {
    return repeat(fed(static_cast<int>(random_() % 4), {}, -1), g.constant(1.0F),
                  [](const fr::Value& x) { return (x * 0.5) + 0.75; });
  }

  /// The same sizes, as numbers that only a run or a pass works out.
  fr::Value with_computed_sizes(const fr::Value& x) {
    fr::Sizes sizes = fr::dims(x);
    sizes[1] = fr::dim(x, 1) + g.constant(0);
    return fr::reshape(x, sizes);
  }

  fr::Value image_layer(const fr::Value& x) {
    const auto convolved = [&, window = one_of({1, 3, 3, 5})](const fr::Value& h) {
      return fr::nn::conv2d(h, 32, window);
    };
    switch (random_() % 7) {
      case 0:
        return fr::nn::batch_norm(x, !one_in(2));
      case 1:
        return fr::tanh(x * ((0.5 * x) + 1));
      case 2:
        return x + fr::avg_pool(with_computed_sizes(x), 3,
                                {.strides = 1, .padding = fr::Padding::same});
      case 3:
        return fr::recompute(convolved, x);
      case 4:
        return repeat(2, x, [&](const fr::Value& h) { return fr::tanh(convolved(h)); });
      default:
        return convolved(x);
    }
  }

  fr::Value images(std::int64_t batch) {
    const std::int64_t side = one_of({5, 12, 24});
    fr::Value x = input_ = fed(data({batch, side, side, 32}), {-1, side, side, 32}, 0);
    for (std::int64_t layers = one_of({1, 3, 6}); layers > 0; --layers) x = image_layer(x);
    return x;
  }

  fr::Value recurrent(const fr::Value& x, std::int64_t units) {
    const unsigned kind = random_() % 3;
    const auto cell = [&](const fr::Value& row, const fr::Values& state) -> fr::nn::Recurrent {
      if (kind < 2) return kind == 0 ? fr::nn::lstm_cell(row, state) : fr::nn::gru_cell(row, state);
      const fr::Value h = fr::tanh(fr::nn::dense(row, units) + fr::nn::dense(state[0], units));
      return {h, {h}};
    };
    const fr::Values state(kind == 0 ? 2 : 1, fr::zeros(g, {fr::dim(x, 1), units}));
    return fr::nn::dynamic_rnn(cell, x, state, {.time_major = true, .reverse = one_in(3)}).output;
  }

  fr::Value sequence_layer(const fr::Value& x) {
    switch (random_() % 7) {
      case 0:
        return fr::nn::batch_norm(x, !one_in(2));
      case 1:
        return fr::softmax(x) - fr::softmax(x) + x;
      case 2:
        return fr::gather(x, g.constant({0, 2, 2, 1}), 2);
      case 3:
        return fr::map_fn([](const fr::Value& row) { return fr::tanh(row); },
                          with_computed_sizes(x));
      case 4:
        return fr::nn::dense(x, 8);
      default:
        return recurrent(x, one_of({4, 128}));
    }
  }

  /// [time, batch, features]. The table's last row is never looked up.
  fr::Value sequences(std::int64_t batch) {
    const std::int64_t time = one_of({0, 1, 5, 5, 5});
    fr::Value x;
    if (one_in(2)) {
      x = input_ = fed(data({time, batch, 6}), {-1, -1, 6}, 1);
    } else {
      std::vector<int> ids(time * batch);
      for (int& id : ids) id = static_cast<int>(random_() % 4);
      if (!ids.empty() && one_in(8)) ids[random_() % ids.size()] = 5;
      fr::Tensor table = data({5, 6});
      if (one_in(2)) table.mutable_data<float>().back() = NAN;
      input_ = fed(table, {5, 6}, -1);
      x = fr::nn::dense(fr::gather(input_, fed({ids, {time, batch}}, {-1, -1}, 1)), 6);
    }
    for (std::int64_t layers = one_of({1, 2, 3}); layers > 0; --layers) x = sequence_layer(x);
    return x;
  }

  std::mt19937 random_;
  fr::Value input_;
};

struct Outcome {
  std::vector<fr::Tensor> results;
  std::string error;
  /// Of each op.
  std::map<std::string, std::pair<std::int64_t, std::size_t>> calls_and_bytes;
};

Outcome run(const Network& network, fr::SessionOptions options) {
  Outcome outcome;
  options.threads = 2;
  options.trace.emplace();
  try {
    outcome.results = fr::Session(network.g, options).run(network.fetches, network.feeds);
  } catch (const fr::Error& error) {
    outcome.error = error.what();
  }
  for (const fr::OpTotal& total : options.trace->totals())
    outcome.calls_and_bytes[total.op] = {total.calls, total.bytes};
  return outcome;
}

double largest_of(std::span<const fr::Tensor> tensors) {
  double largest = 0;
  for (const fr::Tensor& tensor : tensors) {
    for (const double value : numbers(tensor)) largest = std::fmax(largest, std::abs(value));
  }
  return largest;
}

void expect_same(const Outcome& actual, const Outcome& expected) {
  ASSERT_EQ(actual.error, expected.error);
  for (std::size_t i = 0; i < expected.results.size(); ++i) {
    // A gradient that cancels, as a bias's before a norm does, keeps the rounding of the others.
    const std::span<const fr::Tensor> all = expected.results;
    const double scale = largest_of(i == 0 ? all.first(1) : all.subspan(1));
    EXPECT_EQ(actual.results[i].shape(), all[i].shape()) << "fetch " << i;
    EXPECT_TRUE(near(actual.results[i], numbers(all[i]), 2e-4 * scale)) << "fetch " << i;
  }
}

TEST(CpuRandomNetworks, GiveTheSameWithEveryPassAndMeetThemAll) {
  using P = fr::Passes;
  const std::map<std::string, bool P::*> switches{{"simplify", &P::simplify},
                                                  {"hoist", &P::hoist},
                                                  {"batch_products", &P::batch_products},
                                                  {"split_rows", &P::split_rows},
                                                  {"small_tables", &P::small_tables},
                                                  {"winograd", &P::winograd},
                                                  {"rematerialize", &P::rematerialize},
                                                  {"fuse", &P::fuse},
                                                  {"scalar_loops", &P::scalar_loops}};
  ASSERT_EQ(switches.size(), sizeof(P));
  std::map<std::string, int> met;
  for (unsigned seed = 0; seed < setting("FRESHET_NETWORKS", 200); ++seed) {
    SCOPED_TRACE(seed);
    const Network network(seed);
    const Outcome plain = run(network, {.passes = P::none()});
    const Outcome all = run(network, {});
    expect_same(all, plain);
    expect_same(run(network, {.strategy = replicas(2)}), plain);
    for (const auto& [name, pass] : switches) {
      SCOPED_TRACE(name);
      fr::SessionOptions options;
      options.passes.*pass = false;
      const Outcome without = run(network, options);
      expect_same(without, plain);
      met[name] += plain.error.empty() && without.calls_and_bytes != all.calls_and_bytes ? 1 : 0;
    }
    met["an error"] += plain.error.empty() ? 0 : 1;
    if (!plain.error.empty()) continue;
    const Numbers output = numbers(plain.results[0]);
    const auto nans = std::ranges::count_if(output, [](double value) { return std::isnan(value); });
    met["an empty result"] += output.empty() ? 1 : 0;
    met["NaNs beside numbers"] += nans > 0 && nans < std::ssize(output) ? 1 : 0;
  }
  for (const auto& [name, count] : met) {
    std::printf("%s: %d\n", name.c_str(), count);
    EXPECT_GT(count, 0) << name;
  }
}

}  // namespace
