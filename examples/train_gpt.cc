// Trains a small GPT on text files, or fine-tunes a pretrained one, fully or with LoRA.
#include <fmt/format.h>

#include <algorithm>
#include <filesystem>
#include <numbers>

#include "examples/models/transformers.h"
#include "examples/support/corpus.h"
#include "examples/support/flags.h"
#include "examples/support/pretrained.h"
#include "examples/support/report.h"

namespace fr = freshet;
namespace fs = std::filesystem;

namespace {

constexpr std::int64_t kHeldOutOneIn = 20;
constexpr std::int32_t kPadding = -1;
constexpr std::int64_t kSampleTokens = 100;

struct Settings {
  std::string pretrained;
  std::string output;
  std::string prompt;
  std::int64_t lora = 0;
  std::int64_t accumulate = 1;
  std::int64_t sequence = 128;
  std::int64_t layers = 3;
  std::int64_t width = 128;
  std::int64_t heads = 4;
};

std::string config_text(const Settings& s) {
  if (!s.pretrained.empty()) {
    std::string text = fr::data::to_utf8(fr::data::read_text(s.pretrained + "/config.json"));
    // Otherwise transformers would round what has been learnt away again.
    for (const std::string_view narrow : {"\"bfloat16\"", "\"float16\""}) {
      while (text.find(narrow) != std::string::npos)
        text.replace(text.find(narrow), narrow.size(), "\"float32\"");
    }
    return text;
  }
  return fmt::format(
      R"({{"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "vocab_size": 257, )"
      R"("bos_token_id": 256, "eos_token_id": 256, "n_positions": {}, "n_layer": {}, "n_embd": {}, "n_head": {}}})",
      s.sequence, s.layers, s.width, s.heads);
}

/// Windows in which every token but the text's first is predicted once. The last is padded.
fr::data::Dataset windows(const std::vector<std::int32_t>& text, std::int64_t sequence) {
  const std::int64_t count = (std::ssize(text) + sequence - 2) / sequence;
  std::vector<std::int32_t> inputs(text.begin(), text.end() - 1);
  std::vector<std::int32_t> targets(text.begin() + 1, text.end());
  inputs.resize(count * sequence);
  targets.resize(count * sequence, kPadding);
  return fr::data::Dataset::from_tensors(
      {{inputs, {count, sequence}}, {targets, {count, sequence}}});
}

/// As many windows, each moved by an amount that changes with the pass, so that no token keeps its
/// place.
fr::data::Dataset shifting_windows(const std::vector<std::int32_t>& text, std::int64_t sequence) {
  const std::int64_t latest = std::ssize(text) - 1 - sequence;
  if (latest < 0) return windows(text, sequence);
  std::vector<std::int64_t> starts;
  for (std::int64_t start = 0; start < latest + sequence; start += sequence)
    starts.push_back(start);
  return fr::data::Dataset::from_tensors({starts}).map_with_key(
      [tokens = fr::Tensor(text), sequence, latest](const fr::data::Element& start,
                                                    std::uint64_t key) {
        const std::int64_t at =
            std::clamp<std::int64_t>(start[0].item<std::int64_t>() -
                                         static_cast<std::int64_t>(key % sequence) + (sequence / 2),
                                     0, latest);
        return fr::data::Element{tokens.rows(at, at + sequence),
                                 tokens.rows(at + 1, at + 1 + sequence)};
      });
}

/// It should fail before training does, and lose no model.
void prepare_output(const std::string& folder) {
  if (folder.empty() || fr::process_rank() > 0) return;
  fs::create_directories(folder);
  for (const fs::directory_entry& file : fs::directory_iterator(folder)) {
    if (fs::is_regular_file(file) && !file.path().filename().string().starts_with("step-"))
      throw fr::Error(
          fmt::format("cannot write \"{}\": it is not empty; give --output a new folder", folder));
  }
}

/// It tells a checkpoint from those that started from other weights.
std::string fingerprint(fr::Session& session, const fr::Variables& variables) {
  std::uint64_t hash = 0;
  for (const fr::Variable& variable : variables) {
    const fr::Tensor value =
        variable.name().starts_with("lora/") ? fr::Tensor() : session.get(variable);
    for (const std::byte byte : value.bytes()) hash = (hash * 31) + std::to_integer<unsigned>(byte);
  }
  return fmt::to_string(hash);
}

fr::Op training_step(const fr::Value& loss, const examples::Flags& flags, const Settings& s,
                     std::int64_t updates) {
  const double usual = s.pretrained.empty() ? 3e-3 : s.lora > 0 ? 1e-3 : 1e-4;
  const std::int64_t rising = (updates / 20) + 1;
  const fr::LearningRate falling =
      fr::schedule::cosine(flags.learning_rate > 0 ? flags.learning_rate : usual,
                           std::max<std::int64_t>(updates - rising, 1));
  fr::AdamWOptions options{.learning_rate = fr::schedule::warmup(rising, falling),
                           .beta2 = 0.99,
                           .weight_decay = 0.1,
                           .clip_norm = 1,
                           .accumulate = s.accumulate};
  if (s.lora == 0) options.groups = {{.selects = fr::is_bias_or_norm, .weight_decay = 0}};
  return fr::AdamW(options).minimize(loss,
                                     loss.graph().trainable_variables(s.lora > 0 ? "lora" : ""));
}

void train(examples::Flags flags, const Settings& s) {
  const bool is_new = s.pretrained.empty();
  if (is_new && s.lora > 0) throw fr::Error("--lora needs --pretrained");
  if (flags.batch_size == 0) flags.batch_size = is_new ? 16 : 4;
  const auto decoder = is_new ? examples::Decoder({config_text(s), "--layers, --width and --heads"})
                              : examples::Decoder::read(s.pretrained);
  const std::string config = config_text(s);
  const auto tokenizer =
      is_new ? examples::Tokenizer() : examples::tokenizer_for(decoder, s.pretrained);
  decoder.config.require(s.sequence <= decoder.context,
                         "it has fewer positions than --sequence-length");
  prepare_output(s.output);

  const std::vector<std::int32_t> all =
      tokenizer.encode(fr::data::to_utf8(examples::read_texts(flags.data)));
  const std::int64_t held_out = std::ssize(all) / kHeldOutOneIn;
  if (held_out == 0)
    throw fr::Error(
        fmt::format("cannot use \"{}\": the text has {} tokens, and holding out 5% needs {}",
                    flags.data.front(), all.size(), kHeldOutOneIn));
  const fr::data::Dataset batches =
      shifting_windows({all.begin(), all.end() - held_out}, s.sequence)
          .shuffle(flags.seed)
          .batch(flags.batch_size);
  const auto steps_per_epoch = static_cast<double>(*batches.size());

  fr::Graph g;
  const auto precision = fr::mixed_precision(g, flags.precision);
  const examples::Lora lora{.rank = s.lora};
  const std::vector<std::string> adapters(s.lora > 0 ? 1 : 0, "lora");
  fr::Model model{.inputs = {g.input("tokens", fr::i32, {-1, s.sequence}),
                             g.input("next", fr::i32, {-1, s.sequence})},
                  .training = g.input("training", fr::boolean, {})};
  const fr::Value logits = decoder.logits(
      model.inputs[0], {.training = model.training, .dropout = flags.dropout, .lora = lora});
  model.loss = fr::nn::mean_softmax_cross_entropy(logits, model.inputs[1], {.ignore = kPadding});
  flags.show(model.loss);
  const std::int64_t updates = ((flags.total_steps(steps_per_epoch) - 1) / s.accumulate) + 1;
  model.train = training_step(model.loss, flags, s, updates);
  const std::vector<std::int32_t> prompt = tokenizer.encode(s.prompt.empty() ? "\n" : s.prompt);
  const std::int64_t room = std::min(kSampleTokens, decoder.context - std::ssize(prompt));
  if (room < 1)
    throw fr::Error(fmt::format("--prompt can have at most {} tokens, not {}", decoder.context - 1,
                                prompt.size()));
  const fr::Value sample = examples::generate(
      decoder, g.constant(fr::Tensor(prompt, {1, std::ssize(prompt)})),
      {.tokens = room, .sampling = {.temperature = 0.8, .top_k = 50}, .lora = lora});

  fr::Session session(g, flags.session_options());
  if (!is_new) examples::import_decoder(session, g, s.pretrained, adapters);
  examples::report(fmt::format("{} tokens, the last {} held out, {}", all.size(), held_out,
                               examples::describe(session)));
  examples::report_traffic(session, model, batches);
  fr::Trainer trainer(session, model);
  fr::FitOptions options = flags.fit_options(
      steps_per_epoch, {"tokens", s.sequence},
      {{"config", config},
       {"LoRA rank", fmt::to_string(s.lora)},
       {"accumulation", fmt::to_string(s.accumulate)},
       {"pretrained model", is_new || flags.checkpoint_dir.empty()
                                ? ""
                                : fingerprint(session, g.trainable_variables())}});
  options.steps = updates * s.accumulate;
  trainer.fit(batches, options);

  if (s.lora > 0) session.run({}, {}, {lora.merge(g)});
  if (!s.output.empty())
    fr::export_weights(session, s.output + "/model.safetensors", {.exclude = adapters});
  if (!s.output.empty() && fr::process_rank() == 0) {
    examples::write_file(s.output + "/config.json", config);
    tokenizer.save(s.output);
  }
  examples::report("sample:\n" + s.prompt +
                   tokenizer.decode(session.run({sample})[0].to_vector<std::int32_t>()));
  const double loss =
      trainer
          .evaluate(
              windows({all.end() - held_out - 1, all.end()}, s.sequence).batch(flags.batch_size))
          .at("loss");
  const std::string text = tokenizer.decode(std::span(all).last(held_out));
  const auto characters =
      std::ranges::count_if(text, [](unsigned char byte) { return byte >> 6U != 2; });
  examples::report(fmt::format(
      "validation bits per character: {:.3f}",
      loss / std::numbers::ln2 * static_cast<double>(held_out) / static_cast<double>(characters)));
}

}  // namespace

int main(int argc, char** argv) {
  Settings s;
  return examples::run_program(
      {.name = "train_gpt",
       .description =
           "Trains a small GPT on text, or fine-tunes a pretrained one. The last 5% is held out.\n"
           "A batch is 16 windows, or 4 with --pretrained; the rate is 0.003, or 0.0001, or 0.001 "
           "with --lora.",
       .data_help = "Text files, or folders of them, in UTF-8 or UTF-16",
       .takes_several_data = true,
       .defaults = examples::Flags{.data = examples::default_texts(),
                                   .steps = 1000,
                                   .batch_size = 0,
                                   .learning_rate = 0},
       .extra = {{"--pretrained", "A Hugging Face folder of a GPT-2 or Llama model to start from",
                  &s.pretrained},
                 {"--lora", "Train only adapters of this rank, and merge them at the end", &s.lora},
                 {"--output", "A new folder for the model, which generate and transformers read",
                  &s.output},
                 {"--accumulate", "Steps whose gradients make one update", &s.accumulate},
                 {"--sequence-length", "Tokens in a window", &s.sequence},
                 {"--layers", "Of a new model", &s.layers},
                 {"--width", "Of a new model", &s.width},
                 {"--heads", "Of a new model", &s.heads},
                 {"--prompt", "The text that the sample continues", &s.prompt}}},
      argc, argv, [&](const examples::Flags& flags) { train(flags, s); });
}
