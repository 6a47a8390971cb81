// Trains a character LSTM on text files, and prints a sample and its score on held-out text.
#include <fmt/format.h>

#include <algorithm>
#include <numbers>
#include <random>

#include "examples/models/language_model.h"
#include "examples/support/corpus.h"
#include "examples/support/flags.h"
#include "examples/support/progress.h"

namespace fr = freshet;

namespace {

using Text = std::span<const std::int32_t>;

constexpr std::int64_t kHeldOutOneIn = 20;
constexpr double kTemperature = 0.8;
/// The least that a validation stream reads, since each starts with no context.
constexpr std::int64_t kShortestStream = 2000;

struct Lengths {
  std::int64_t sequence = 100;
  std::int64_t sample = 400;
};

/// The [time, streams] characters from `position` on, in streams that start `spacing` apart.
/// The text is read as a ring.
fr::Tensor window(Text text, std::int64_t position, std::int64_t time, std::int64_t streams,
                  std::int64_t spacing) {
  fr::Tensor tokens(fr::i32, {time, streams});
  std::int64_t i = 0;
  for (std::int32_t& token : tokens.mutable_data<std::int32_t>()) {
    token = text[(position + (i / streams) + (i % streams * spacing)) % std::ssize(text)];
    ++i;
  }
  return tokens;
}

/// The model over one window. A stream's state is fed back, so its context spans windows.
struct Network {
  Network(fr::Graph& g, const examples::LanguageModel& model)
      : tokens(g.input("tokens", fr::i32, {-1, -1})),
        h(g.input("h", fr::f32, {-1, model.hidden})),
        c(g.input("c", fr::f32, {-1, model.hidden})),
        next(model.predict(fr::slice(tokens, 0, {.end = -1}), {h, c})),
        losses(fr::nn::softmax_cross_entropy(next.output, fr::slice(tokens, 0, {.begin = 1}))) {}

  fr::Step step(fr::Session& session, const fr::Value& fetch, const fr::Ops& targets = {}) const {
    return session.prepare({fetch, next.state[0], next.state[1]}, {tokens, h, c}, targets);
  }
  /// What a step would give before any text: nothing, and a zero state.
  std::vector<fr::Tensor> start(std::int64_t streams) const {
    const fr::Tensor zeros(fr::f32, h.shape().with(0, streams));
    return {{}, zeros, zeros};
  }

  fr::Value tokens;  // one more than there are predictions
  fr::Value h;
  fr::Value c;
  fr::nn::Recurrent next;
  fr::Value losses;
};

/// The mean over every character of `text` but the first, each predicted once.
double bits_per_character(fr::Session& session, const Network& network, Text text,
                          const examples::Flags& flags, std::int64_t sequence) {
  const std::int64_t count = std::ssize(text) - 1;
  const std::int64_t streams =
      std::clamp<std::int64_t>(count / kShortestStream, 1, flags.batch_size);
  const std::int64_t spacing = (count + streams - 1) / streams;
  const fr::Step score = network.step(session, network.losses);
  std::vector<fr::Tensor> out = network.start(streams);
  double total = 0;
  for (std::int64_t position = 0; position < spacing; position += sequence) {
    out =
        score({window(text, position, std::min(sequence, spacing - position) + 1, streams, spacing),
               out[1], out[2]});
    const std::span<const float> losses = out[0].data<float>();
    for (std::int64_t i = 0; i < std::ssize(losses); ++i) {
      if (position + (i / streams) + (i % streams * spacing) < count) total += losses[i];
    }
  }
  return total / static_cast<double>(count) / std::numbers::ln2;
}

void train(const examples::Flags& flags, const Lengths& lengths) {
  const examples::Corpus corpus = examples::read_corpus(flags.data);
  const Text all = corpus.ids;
  const std::int64_t held_out = std::ssize(all) / kHeldOutOneIn;
  if (held_out == 0) {
    throw fr::Error(
        fmt::format("cannot use \"{}\": the text has {} characters, and holding out 5% needs {}",
                    flags.data.front(), all.size(), kHeldOutOneIn));
  }
  const Text text = all.first(all.size() - held_out);
  const double steps_per_epoch = static_cast<double>(text.size()) /
                                 static_cast<double>(flags.batch_size) /
                                 static_cast<double>(lengths.sequence);
  const std::int64_t steps = flags.total_steps(steps_per_epoch);

  fr::Graph g;
  const examples::LanguageModel model{.vocabulary = std::ssize(corpus.alphabet)};
  const Network network(g, model);
  const fr::Value loss = fr::mean(network.losses);
  const fr::Op update =
      fr::Adam({.learning_rate = fr::schedule::cosine(flags.learning_rate, steps), .clip_norm = 1})
          .minimize(loss);
  const fr::Value sample = model.sample(g.constant(all.back()), lengths.sample, kTemperature);

  fr::Session session(g, flags.session_options());
  fmt::print("{} characters of {} kinds, the last {} held out, {}, {} threads\n", all.size(),
             model.vocabulary, held_out, session.device(), session.threads());
  const fr::Step train_step = network.step(session, loss, {update});
  const std::int64_t spacing = std::max<std::int64_t>(std::ssize(text) / flags.batch_size, 1);
  const auto start = static_cast<std::int64_t>(std::mt19937_64(flags.seed)() % text.size());
  std::vector<fr::Tensor> out = network.start(flags.batch_size);
  examples::Progress progress(steps, "characters");
  for (std::int64_t step = 0; step < steps; ++step) {
    const std::int64_t position = start + (step * lengths.sequence);
    out = train_step(
        {window(text, position, lengths.sequence + 1, flags.batch_size, spacing), out[1], out[2]});
    progress.step(out[0].item<double>(), flags.batch_size * lengths.sequence);
  }

  fmt::print("sample:\n{}\n", corpus.decode(session.run({sample})[0].to_vector<std::int32_t>()));
  fmt::print("validation bits per character: {:.3f}\n",
             bits_per_character(session, network, all.last(held_out + 1), flags, lengths.sequence));
}

}  // namespace

int main(int argc, char** argv) {
  Lengths lengths;
  return examples::run_program(
      {.name = "train_rnn",
       .description = "Trains a character LSTM on text. The last 5% is held out.",
       .data_help = "Text files, or folders of them, in UTF-8 or UTF-16",
       .takes_several_data = true,
       .defaults = examples::Flags{.data = examples::default_texts(),
                                   .steps = 600,
                                   .batch_size = 32,
                                   .learning_rate = 5e-3},
       .extra = {{"--sequence-length", "Characters that a step reads in each stream",
                  &lengths.sequence},
                 {"--sample-length", "Characters to draw at the end", &lengths.sample}}},
      argc, argv, [&](const examples::Flags& flags) { train(flags, lengths); });
}
