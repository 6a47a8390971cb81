// Rewrites dates such as "March 5, 1984" as "1984-03-05", with an encoder, a decoder and attention.
// Usage: dates [DEVICE...]
#include <freshet/freshet.h>

#include <algorithm>
#include <array>
#include <iostream>
#include <random>

namespace fr = freshet;
namespace nn = fr::nn;

namespace {

// Tokens are ASCII characters.
constexpr int kTokens = 128;
constexpr char kPad = '\0';
constexpr char kEnd = '\n';
constexpr int kUnits = 32;
constexpr int kSteps = 400;
constexpr int kLongestAnswer = 20;

/// The texts as rows, each ended and then padded to the longest.
fr::Tensor to_rows(const std::vector<std::string>& texts) {
  const auto width = std::ranges::max(texts, {}, &std::string::size).size() + 1;
  std::vector<std::int64_t> tokens;
  for (std::string text : texts) {
    text += kEnd;
    text.resize(width, kPad);
    tokens.insert(tokens.end(), text.begin(), text.end());
  }
  return {tokens, {std::ssize(texts), static_cast<std::int64_t>(width)}};
}

std::string text_of(const fr::Tensor& rows, int row) {
  const std::vector<int> tokens = rows.rows(row, row + 1).to_vector<int>();
  return {tokens.begin(), std::ranges::find(tokens, kEnd)};
}

/// Dates in three styles, and their ISO forms. A tenth of all days is kept for testing.
fr::data::Element make_dates(std::int64_t seed, int count, bool for_testing) {
  static const std::array<std::string, 12> months{"January",   "February", "March",    "April",
                                                  "May",       "June",     "July",     "August",
                                                  "September", "October",  "November", "December"};
  const auto two_digits = [](auto number) { return std::to_string(100 + number).substr(1); };
  std::mt19937 random(seed);
  std::vector<std::string> written;
  std::vector<std::string> iso;
  while (std::ssize(written) < count) {
    const auto y = 1900 + (random() % 200);
    const auto m = 1 + (random() % 12);
    const auto d = 1 + (random() % 28);
    if (((y + m + d) % 10 == 0) != for_testing) continue;
    const std::string year = std::to_string(y);
    const std::string day = std::to_string(d);
    const std::array styles{months.at(m - 1) + " " + day + ", " + year,
                            day + " " + months.at(m - 1).substr(0, 3) + " " + year,
                            std::to_string(m) + "/" + day + "/" + year};
    written.push_back(styles.at(random() % styles.size()));
    iso.push_back(year + "-" + two_digits(m) + "-" + two_digits(d));
  }
  return {to_rows(written), to_rows(iso)};
}

/// A GRU in each direction, side by side. `real` is false for padding.
nn::Recurrent encode(const fr::Value& tokens, const fr::Value& real) {
  const fr::Value x = nn::embedding(tokens, kTokens, 16, {.name = "source"});
  const auto read = [&](const char* name, bool reverse) {
    const auto cell = [&](const fr::Value& row, const fr::Values& state) {
      return nn::gru_cell(row, state, {.name = name});
    };
    return nn::dynamic_rnn(cell, x, {fr::zeros(x.graph(), {fr::dim(x, 0), kUnits})},
                           {.lengths = fr::sum(real, 1), .reverse = reverse});
  };
  const nn::Recurrent forward = read("forward", false);
  const nn::Recurrent backward = read("backward", true);
  return {fr::concat({forward.output, backward.output}, -1),
          {fr::concat({forward.state[0], backward.state[0]}, -1)}};
}

/// A cell from one token to the next one's logits. All its calls share their weights.
nn::Cell decoder(const fr::Value& memory, const fr::Value& real) {
  return [=](const fr::Value& token, const fr::Values& state) {
    const auto scope = token.graph().scope("decoder", fr::Reuse::automatic);
    const fr::Value x = nn::embedding(token, kTokens, 16, {.name = "target"});
    const nn::Recurrent next = nn::gru_cell(x, state, {.name = "cell"});
    const fr::Value seen = nn::attention(fr::expand_dims(next.output, 1), memory, memory,
                                         {.mask = fr::expand_dims(real, 1)});
    const fr::Value both = fr::concat({next.output, fr::squeeze(seen, 1)}, -1);
    return nn::Recurrent{nn::dense(both, kTokens, {.name = "logits"}), next.state};
  };
}

/// The loss per token when the decoder is given the right token before each.
fr::Value forced_loss(const nn::Cell& cell, const fr::Value& start, const fr::Value& target) {
  const fr::Value before = fr::pad(fr::slice(target, 1, {.end = -1}), {{0, 0}, {1, 0}}, kPad);
  const fr::Value logits = nn::dynamic_rnn(cell, before, {start}).output;
  return nn::mean_softmax_cross_entropy(logits, target, {.ignore = kPad});
}

/// The likeliest token at each step, until every example has ended.
fr::Value decode(const nn::Cell& cell, const fr::Value& start) {
  const auto step = [&](const fr::Values& state, const fr::Values&) {
    const nn::Recurrent next = cell(state[0], {state[1]});
    const fr::Value token = fr::select(state[0] == kEnd, kEnd, fr::argmax(next.output));
    return fr::Scanned{.state = {token, next.state[0]}, .outputs = {token}};
  };
  const auto ended = [](const fr::Values& state) { return fr::all(state[0] == kEnd); };
  const fr::Value first = fr::full(start.graph(), {fr::dim(start, 0)}, kPad, fr::i64);
  return fr::transpose(
      fr::scan(step, {}, {first, start}, {.length = kLongestAnswer, .until = ended}).outputs[0]);
}

}  // namespace

int main(int argc, char** argv) try {
  fr::Graph g;
  const fr::Value source = g.input("source", fr::i64, {-1, -1});
  const fr::Value target = g.input("target", fr::i64, {-1, -1});
  const fr::Value real = source != kPad;
  const nn::Recurrent encoded = encode(source, real);
  const nn::Cell cell = decoder(encoded.output, real);
  const fr::Value loss = forced_loss(cell, encoded.state[0], target);
  const fr::Value answer = decode(cell, encoded.state[0]);
  fr::Adam adam({.learning_rate = fr::schedule::cosine(0.02, kSteps), .clip_norm = 1});

  fr::Session session(g, {.strategy = fr::mirrored({argv + 1, argv + argc})});
  const auto batch = [](std::int64_t step) { return make_dates(step, 32, false); };
  fr::Trainer(session, {.inputs = {source, target}, .loss = loss, .train = adam.minimize(loss)})
      .fit(fr::data::Dataset::generate(batch, kSteps), {.callbacks = {fr::progress_bar()}});

  constexpr int kTests = 1000;
  const fr::data::Element test = make_dates(kSteps, kTests, true);
  const fr::Tensor answers = session.run({answer}, {{source, test[0]}})[0];
  if (fr::process_rank() > 0) return 0;
  double right = 0;
  for (int i = 0; i < kTests; ++i) {
    if (i < 5) std::cout << text_of(test[0], i) << " -> " << text_of(answers, i) << "\n";
    if (text_of(answers, i) == text_of(test[1], i)) ++right;
  }
  std::cout << "decoder steps: " << answers.shape()[1] << "\nexactly right: " << right / kTests
            << "\n";
} catch (const std::exception& error) {
  std::cerr << "dates: " << error.what() << "\n";
  return 1;
}
