// Trains a character LSTM on text files, and prints a sample and its score on held-out text.
#include <fmt/format.h>

#include <algorithm>
#include <numbers>
#include <random>

#include "examples/models/language_model.h"
#include "examples/support/corpus.h"
#include "examples/support/flags.h"
#include "examples/support/report.h"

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

struct Sampling {
  std::string prompt;
  bool only = false;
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

/// [time, streams] tokens, one more than there are predictions.
fr::Value input_tokens(fr::Graph& g) {
  return g.input("tokens", fr::i32, {-1, -1}, {.split_axis = 1});
}

/// The loss of each prediction over one window, and an op that carries each stream's state on to
/// the next window.
std::pair<fr::Value, fr::Op> read_window(const examples::LanguageModel& model,
                                         const fr::Value& tokens, const std::string& name,
                                         std::int64_t streams, double dropout) {
  fr::Variables state;
  for (const char* part : {"/h", "/c"})
    state.push_back(tokens.graph().variable(name + part, {streams, model.hidden}, 0,
                                            {.holding = fr::Holding::split}));
  const fr::nn::Recurrent next =
      model.predict(fr::slice(tokens, 0, {.end = -1}), {state[0], state[1]}, dropout);
  return {fr::nn::softmax_cross_entropy(next.output, fr::slice(tokens, 0, {.begin = 1})),
          fr::group({state[0].assign(next.state[0]), state[1].assign(next.state[1])})};
}

/// The mean over every character of `text` but the first, each predicted once.
double bits_per_character(fr::Graph& g, fr::Session& session, const examples::LanguageModel& model,
                          Text text, const examples::Flags& flags, std::int64_t sequence) {
  const std::int64_t count = std::ssize(text) - 1;
  const std::int64_t streams =
      std::clamp<std::int64_t>(count / kShortestStream, 1, flags.batch_size);
  const std::int64_t spacing = (count + streams - 1) / streams;
  const fr::Value tokens = input_tokens(g);
  const auto [each, carry] = read_window(model, tokens, "validation", streams, 0);
  const fr::Step score = session.prepare({each}, {tokens}, {carry});
  double total = 0;
  for (std::int64_t position = 0; position < spacing; position += sequence) {
    const fr::Tensor out = score(
        {window(text, position, std::min(sequence, spacing - position) + 1, streams, spacing)})[0];
    const std::span<const float> losses = out.data<float>();
    for (std::int64_t i = 0; i < std::ssize(losses); ++i) {
      if (position + (i / streams) + (i % streams * spacing) < count) total += losses[i];
    }
  }
  return total / static_cast<double>(count) / std::numbers::ln2;
}

/// Text to follow the prompt, or without one, a new line.
fr::Value continuation(fr::Graph& g, const examples::Corpus& corpus, const Lengths& lengths,
                       const std::string& prompt) {
  const examples::LanguageModel model{.vocabulary = std::ssize(corpus.alphabet)};
  return model.sample(
      g.constant(corpus.encode(fr::data::from_utf8(prompt.empty() ? "\n" : prompt))),
      lengths.sample, kTemperature);
}

void sample_from_checkpoint(const examples::Flags& flags, const Lengths& lengths,
                            const std::string& prompt) {
  if (flags.checkpoint_dir.empty()) throw fr::Error("--sample needs --checkpoint-dir");
  const fr::TensorFile saved = flags.newest_checkpoint();
  if (!saved.metadata.contains("alphabet"))
    throw fr::Error("that checkpoint is not of a character model");
  const examples::Corpus corpus{fr::data::from_utf8(saved.metadata.at("alphabet")), {}};
  fr::Graph g;
  const fr::Value sample = continuation(g, corpus, lengths, prompt);
  fr::Session session(g, flags.session_options());
  // Only the variables are taken, so that --seed decides what is drawn.
  for (const fr::Variable& variable : g.variables())
    session.set(variable, saved.tensors.at(variable.name()));
  examples::report(prompt + corpus.decode(session.run({sample})[0].to_vector<std::int32_t>()));
}

void train(const examples::Flags& flags, const Lengths& lengths, const std::string& prompt) {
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
  const auto precision = fr::mixed_precision(g, flags.precision);
  const examples::LanguageModel model{.vocabulary = std::ssize(corpus.alphabet)};
  const fr::Value tokens = input_tokens(g);
  const auto [losses, carry] =
      read_window(model, tokens, "training", flags.batch_size, flags.dropout);
  const fr::Value loss = fr::mean(losses);
  flags.show(loss);
  const fr::Op update =
      fr::Adam({.learning_rate = fr::schedule::cosine(flags.learning_rate, steps), .clip_norm = 1})
          .minimize(loss);
  const fr::Value sample = continuation(g, corpus, lengths, prompt);

  fr::Session session(g, flags.session_options());
  examples::report(fmt::format("{} characters of {} kinds, the last {} held out, {}", all.size(),
                               model.vocabulary, held_out, examples::describe(session)));
  const std::int64_t spacing = std::max<std::int64_t>(std::ssize(text) / flags.batch_size, 1);
  const auto start = static_cast<std::int64_t>(std::mt19937_64(flags.seed)() % text.size());
  const auto batch = [&](std::int64_t step) {
    return fr::data::Element{window(text, start + (step * lengths.sequence), lengths.sequence + 1,
                                    flags.batch_size, spacing)};
  };
  const fr::Model network{.inputs = {tokens}, .loss = loss, .train = fr::group({update, carry})};
  const fr::data::Dataset batches = fr::data::Dataset::generate(batch);
  examples::report_traffic(session, network, batches);
  fr::Trainer(session, network)
      .fit(batches, flags.fit_options(steps_per_epoch, {"characters", lengths.sequence, false},
                                      {{"alphabet", fr::data::to_utf8(corpus.alphabet)}}));

  examples::report("sample:\n" + prompt +
                   corpus.decode(session.run({sample})[0].to_vector<std::int32_t>()));
  examples::report(fmt::format(
      "validation bits per character: {:.3f}",
      bits_per_character(g, session, model, all.last(held_out + 1), flags, lengths.sequence)));
}

}  // namespace

int main(int argc, char** argv) {
  Lengths lengths;
  Sampling sampling;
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
                 {"--sample-length", "Characters to draw at the end", &lengths.sample},
                 {"--prompt", "The text that the sample continues", &sampling.prompt},
                 {"--sample", "Do not train: only draw a sample, by --checkpoint-dir",
                  &sampling.only}}},
      argc, argv, [&](const examples::Flags& flags) {
        (sampling.only ? sample_from_checkpoint : train)(flags, lengths, sampling.prompt);
      });
}
