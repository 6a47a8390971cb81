// Every function that builds, given handles, types and numbers that make no sense.
#include <climits>
#include <cmath>

#include "tests/support.h"

namespace {

namespace nn = fr::nn;
using V = fr::Value;

/// What a row of the table is called with.
struct Given {
  fr::Graph& g;
  V a, b, c;
  /// A size, and an axis or count.
  std::int64_t n;
  int k;
};

struct Function {
  const char* text;
  /// Arguments that suit it: a letter for each Value, as `ordinary` reads them.
  std::string_view good;
  std::function<V(const Given&)> call;
};

#define ROW(good, ...)                                         \
  Function {                                                   \
    #__VA_ARGS__, good, [](const Given& given) -> V {          \
      [[maybe_unused]] const auto& [g, a, b, c, n, k] = given; \
      return __VA_ARGS__;                                      \
    }                                                          \
  }

V same(const V& x) { return x; }
V after(const fr::Op& op, fr::Graph& g) { return fr::with_dependencies({op}, g.constant(0)); }
V result_of(const fr::Metric& metric) {
  return fr::with_dependencies({metric.update}, metric.result);
}
fr::Variable weight(fr::Graph& g) { return g.variable("w", {2, 2}, 1); }
nn::Recurrent gru(const V& x, const fr::Values& state) { return nn::gru_cell(x, state); }
fr::Scanned pass_on(const fr::Values& state, const fr::Values& rows) { return {state, rows}; }

std::vector<Function> math_functions() {
  return {ROW("mm", a + b),
          ROW("ii", a / b),
          ROW("ii", a % b),
          ROW("mm", a < b),
          ROW("bb", a && b),
          ROW("m", -a),
          ROW("b", !a),
          ROW("i", a * n),
          ROW("bmm", fr::select(a, b, c)),
          ROW("m", fr::cast(a, fr::u8)),
          ROW("b", fr::assert_that(a, "no")),
          ROW("mmm", fr::clip(a, b, c)),
          ROW("mm", fr::pow(a, b)),
          ROW("mm", fr::divide_no_nan(a, b)),
          ROW("m", fr::abs(a)),
          ROW("m", fr::sqrt(a)),
          ROW("m", fr::leaky_relu(a)),
          ROW("m", fr::is_finite(a)),
          ROW("m", fr::sum(a, k)),
          ROW("m", fr::mean(a, {0, k}, true)),
          ROW("m", fr::max(a, k)),
          ROW("m", fr::min(a)),
          ROW("b", fr::any(a, k)),
          ROW("m", fr::argmax(a, k)),
          ROW("m", fr::softmax(a, k)),
          ROW("m", fr::log_softmax(a)),
          ROW("mm", fr::matmul(a, b)),
          ROW("mm", fr::matmul(a, b, {.transpose_a = true})),
          ROW("m", fr::random_categorical(a)),
          ROW("n", fr::random_normal(g, {a, n})),
          ROW("xx", fr::conv2d(a, b, {.strides = n})),
          ROW("xx", fr::conv2d(a, b, {.padding = n, .dilations = k})),
          ROW("xx", fr::conv2d(a, b, {.dilations = n, .groups = k})),
          ROW("xx", fr::conv2d_transpose(a, b, {.strides = n, .dilations = k})),
          ROW("x", fr::max_pool(a, n, {.strides = k})),
          ROW("x", fr::max_pool(a, 2, {.strides = n, .padding = k})),
          ROW("x", fr::avg_pool(a, n, {.padding = fr::Padding::same})),
          ROW("x", fr::resize(a, {n, k}))};
}

std::vector<Function> array_functions() {
  return {ROW("z", fr::dim(a, k)),
          ROW("ns", fr::full(g, {a, n}, b)),
          ROW("z", fr::ones_like(a)),
          ROW("n", fr::range(g, a)),
          ROW("", fr::range(g, n)),
          ROW("in", fr::one_hot(a, b)),
          ROW("i", fr::one_hot(a, n)),
          ROW("mn", fr::reshape(a, {b, n})),
          ROW("m", fr::reshape(a, {n, -1})),
          ROW("m", fr::expand_dims(a, k)),
          ROW("m", fr::squeeze(fr::expand_dims(a, 1), k)),
          ROW("m", fr::flatten(a, k)),
          ROW("mn", fr::broadcast_to(a, {n, b, 2})),
          ROW("m", fr::transpose(a, {k, 0})),
          ROW("mm", fr::concat({a, b}, k)),
          ROW("mm", fr::stack({a, b}, k)),
          ROW("m", fr::split(a, k, 0)[0]),
          ROW("m", fr::split(a, {n, 2 - std::max<std::int64_t>(n, -9)}, k)[0]),
          ROW("m", fr::slice(a, k, {n, {}})),
          ROW("m", fr::slice(a, 0, {{}, k, n})),
          ROW("m", fr::reverse(a, k)),
          ROW("m", fr::pad(a, {{n, n}, {0, k}})),
          ROW("mi", fr::gather(a, b, k)),
          ROW("m", fr::gather(fr::concat({a, a}, 0), n)),
          ROW("mim", fr::scatter(a, b, c, k)),
          ROW("mim", fr::scatter_add(a, b, c)),
          ROW("m", fr::as_batch(a, k))};
}

std::vector<Function> layer_functions() {
  return {ROW("m", nn::dense(a, n)),
          ROW("x", nn::conv2d(a, n, k)),
          ROW("x", nn::conv2d(a, 2, 1, {.groups = n})),
          ROW("x", nn::conv2d_transpose(a, 2, n, {.strides = k})),
          ROW("i", nn::embedding(a, n, k)),
          ROW("mp", nn::dropout(a, 0.25 * k, b)),
          ROW("mp", nn::batch_norm(a, b)),
          ROW("m", nn::batch_norm(a, true, {.update = nn::NormUpdate::pooled})),
          ROW("mmm", nn::lstm_cell(a, {b, c}).output),
          ROW("mm", nn::gru_cell(a, {b}).output),
          ROW("xx", nn::conv_lstm_cell(a, {b, b}, n).output),
          ROW("tmi",
              nn::dynamic_rnn(gru, a, {b}, {.lengths = fr::identity(c), .reverse = true}).output),
          ROW("mmm", nn::attention(a, b, c)),
          ROW("mb", nn::attention(a, a, a, {fr::identity(b)})),
          ROW("mi", nn::softmax_cross_entropy(a, b)),
          ROW("mm", nn::sigmoid_cross_entropy(a, b)),
          ROW("m", result_of(fr::metrics::mean(a))),
          ROW("im", result_of(fr::metrics::accuracy(a, b))),
          ROW("im", result_of(fr::metrics::top_k(a, b, n))),
          ROW("im", result_of(fr::metrics::f1(
                        a, b, {.average = fr::metrics::Average::macro, .classes = n})))};
}

std::vector<Function> program_functions() {
  return {
      ROW("m", fr::identity(a)),
      ROW("m", fr::stop_gradient(a)),
      ROW("m", weight(g).assign_add(a)),
      ROW("m", g.variable("v", {2, n}, a).read()),
      ROW("", g.variable("v", {n}, 1).read()),
      ROW("pmm", fr::cond(
                     a, [&] { return given.b; }, [&] { return given.c; })),
      ROW("mm", repeat(2, a, [&](const V&) { return given.b; }, {.parallel_iterations = k})),
      ROW("pm", fr::while_loop([&](const V&) { return !given.a && given.a; }, same, b,
                               {.shapes = {fr::Shape{n, -1}}})),
      ROW("mm", fr::scan(pass_on, {a}, {b}, {.length = n}).outputs[0]),
      ROW("mp",
          fr::scan(pass_on, {a}, {a}, {.until = [&](const auto&) { return given.b; }}).outputs[0]),
      ROW("m", fr::map_fn(same, a)),
      ROW("m", fr::recompute(same, a)),
      ROW("mmm", fr::gradients({a}, {b}, {fr::identity(c)})[0]),
      ROW("mm",
          fr::custom_gradient({a}, {b}, [](const fr::Backward& x) { return x.gradients; })[0]),
      ROW("mms", fr::clip_by_global_norm({a, b}, c)[0]),
      ROW("s", after(fr::Adam().minimize(a * fr::sum(weight(g))), g)),
      ROW("ms", after(fr::Sgd({.learning_rate = b}).apply_gradients({{a, weight(g)}}), g)),
      ROW("s", fr::schedule::warmup(n, fr::schedule::cosine(1, k)).at(a))};
}

std::vector<Function> all_functions() {
  std::vector<Function> all;
  for (const auto& family : {math_functions, array_functions, layer_functions, program_functions})
    std::ranges::copy(family(), std::back_inserter(all));
  return all;
}

fr::Tensor ones(fr::DType dtype, const fr::Shape& shape) {
  return fr::Tensor(Numbers(shape.elements(), 1), shape).to(dtype);
}

fr::Tensor ordinary(char letter) {
  static const std::map<char, fr::Tensor> tensors{{'s', 1.0F},
                                                  {'m', ones(fr::f32, {2, 2})},
                                                  {'t', ones(fr::f32, {2, 2, 2})},
                                                  {'x', ones(fr::f32, {2, 2, 2, 2})},
                                                  {'n', 2},
                                                  {'z', ones(fr::f32, {2, 2})},
                                                  {'i', ones(fr::i32, {2})},
                                                  {'p', true},
                                                  {'b', ones(fr::boolean, {2, 2})}};
  return tensors.at(letter);
}

Given good_arguments(fr::Graph& g, const Function& function) {
  std::array<V, 3> values;
  for (std::size_t i = 0; i < function.good.size(); ++i)
    values.at(i) = g.constant(ordinary(function.good[i]));
  return {g, values[0], values[1], values[2], 2, 1};
}

V& argument(Given& given, std::size_t i) { return *std::array{&given.a, &given.b, &given.c}.at(i); }

/// Gives whether it builds and runs. If so it has the promised type, and a gradient or an Error.
bool works(const Function& function, const Given& given, const fr::Feeds& feeds = {}) {
  try {
    const V value = function.call(given);
    fr::Session session(given.g, {.threads = 1});
    const fr::RunOptions limited{.timeout = std::chrono::seconds(20)};
    const fr::Tensor result = session.run({value}, feeds, {}, limited)[0];
    EXPECT_EQ(result.dtype(), value.dtype());
    EXPECT_TRUE(
        std::ranges::equal(result.shape(), value.shape(),
                           [](auto got, auto promised) { return promised < 0 || got == promised; }))
        << result.shape() << " is not " << value.shape();
    if (given.a.defined() && is_float(given.a.dtype()) && is_float(value.dtype())) {
      EXPECT_EQ(session.run(fr::gradients(value, {given.a}), feeds, {}, limited)[0].shape(),
                session.run({given.a}, feeds)[0].shape());
    }
    return true;
  } catch (const fr::Error& error) {
    EXPECT_FALSE(fails_with([&] { throw error; }, {"deadline"})) << error.what();
    // These would be the standard library's words, from a check that is missing.
    for (const char* raw : {"std::", "vector::", "map::", "array::"})
      EXPECT_FALSE(fails_with([&] { throw error; }, {raw})) << error.what();
    return false;
  }
}

/// A value of a loop that is finished, or whose body threw.
V from_a_loop(const V& value, bool finishes) {
  V inner;
  try {
    repeat(1, value, [&](const V& x) {
      inner = fr::identity(x);
      return finishes ? x : throw std::logic_error("a mistake");
    });
  } catch (const std::logic_error&) {
    EXPECT_FALSE(finishes);
  }
  return inner;
}

/// A value like `good` whose use is an error that mentions `cause`.
V unusable(std::string_view cause, const V& good, const fr::Tensor& tensor, fr::Graph& other) {
  if (cause == "empty") return {};
  if (cause == "another graph") return fr::identity(other.constant(tensor));
  if (cause == "destroyed") return fr::Graph().constant(tensor);
  return from_a_loop(good, cause == "escapes");
}

TEST(Misuse, AnEmptyForeignOrphanedOrEscapedValueIsAnErrorAnywhere) {
  for (const Function& function : all_functions()) {
    SCOPED_TRACE(function.text);
    for (std::size_t i = 0; i < function.good.size(); ++i) {
      const fr::Tensor tensor = ordinary(function.good[i]);
      for (const std::string cause : {"empty", "another graph", "destroyed", "escapes", ""}) {
        // Only the sizes of a 'z' are used, and those are known outside its loop too.
        if (function.good[i] == 'z' && (cause == "escapes" || cause.empty())) continue;
        fr::Graph g;
        fr::Graph other;
        Given given = good_arguments(g, function);
        argument(given, i) = unusable(cause, argument(given, i), tensor, other);
        EXPECT_TRUE(fails_with([&] { fr::Session(g).run({function.call(given)}); }, {cause}))
            << "argument " << i;
      }
    }
    fr::Graph g;
    EXPECT_TRUE(works(function, good_arguments(g, function)));
  }
}

std::vector<fr::Tensor> odd_tensors() {
  std::vector<fr::Tensor> odd{std::vector{INT_MIN, INT_MAX}, INT64_MIN, -1, 0, NAN};
  for (const fr::DType dtype : {fr::f32, fr::f64, fr::f16, fr::i32, fr::i64, fr::u8, fr::boolean}) {
    for (const fr::Shape& shape : std::vector<fr::Shape>{{},
                                                         {0},
                                                         {2},
                                                         {3},
                                                         {2, 2},
                                                         {0, 2},
                                                         {2, 0},
                                                         {1, 1},
                                                         {2, 0, 2},
                                                         {2, 2, 2},
                                                         {0, 2, 2, 2},
                                                         {2, 0, 2, 2},
                                                         {2, 2, 2, 0},
                                                         {2, 2, 2, 2},
                                                         {1, 1, 1, 1, 1, 1, 2, 2}})
      odd.push_back(ones(dtype, shape));
  }
  return odd;
}

/// Replaces argument `i`, or all of them if `i` is their count.
void replace_argument(Given& given, std::size_t i, std::size_t count, const V& value) {
  for (std::size_t j = 0; j < count; ++j) {
    if (i == j || i == count) argument(given, j) = value;
  }
}

TEST(Misuse, AnyTypeOfArgumentWorksOrIsAnError) {
  const std::vector<fr::Tensor> odd = odd_tensors();
  int worked = 0;
  for (const Function& function : all_functions()) {
    // One argument is odd, or else all are. Its sizes are known at once, or only when it is fed.
    for (std::size_t i = 0; i < function.good.size() + (function.good.size() > 1 ? 1 : 0); ++i) {
      for (std::size_t pick = 0; pick < 2 * odd.size(); ++pick) {
        const fr::Tensor& tensor = odd[pick / 2];
        const fr::Shape unknown(std::vector<std::int64_t>(tensor.shape().rank(), -1));
        SCOPED_TRACE(testing::Message()
                     << function.text << ", argument " << i << ", odd " << pick << " "
                     << to_string(fr::Type{tensor.dtype(), tensor.shape()}));
        fr::Graph g;
        Given given = good_arguments(g, function);
        const V fed = g.input("odd", tensor.dtype(), pick % 2 == 0 ? tensor.shape() : unknown);
        replace_argument(given, i, function.good.size(), fed);
        worked += works(function, given, {{fed, tensor}}) ? 1 : 0;
      }
    }
  }
  EXPECT_GT(worked, 5000);
}

TEST(Misuse, AnySizeAxisOrCountWorksOrIsAnError) {
  // Sizes in between would be sound, and take gigabytes.
  constexpr std::array<std::int64_t, 10> kSizes{INT64_MIN, -2, -1,        0,         1,
                                                2,         3,  1LL << 50, 1LL << 62, INT64_MAX};
  int worked = 0;
  for (const Function& function : all_functions()) {
    for (const std::int64_t n : kSizes) {
      for (const int k : {INT_MIN, -9, -1, 0, 1, 2, 9}) {
        SCOPED_TRACE(testing::Message() << function.text << ", n = " << n << ", k = " << k);
        fr::Graph g;
        Given given = good_arguments(g, function);
        std::tie(given.n, given.k) = std::pair(n, k);
        worked += works(function, given) ? 1 : 0;
      }
    }
  }
  EXPECT_GT(worked, 2000);
}

}  // namespace
