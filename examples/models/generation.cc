// Generating text: the cache, the sampling and the test for the end are all in one loop.
#include <filesystem>
#include <limits>

#include "examples/models/transformer_layers.h"

namespace examples {

namespace fr = freshet;

namespace {

void add_stops(const Config& config, Decoder& decoder) {
  std::map<std::string, double> ends = config.numbers_in("eos_token_id");
  if (config.has("eos_token_id")) ends[""] = config.number("eos_token_id");
  for (const auto& [key, id] : ends) {
    if (id >= 0 && id < static_cast<double>(decoder.vocabulary))
      decoder.stops.push_back(static_cast<std::int64_t>(id));
  }
}

}  // namespace

Decoder::Decoder(Config given) : config(std::move(given)) {
  const std::string type = config.text("model_type");
  config.require(type == "gpt2" || type == "llama",
                 "its model_type is \"" + type + "\", and the decoders are gpt2 and llama");
  layers = config.size(type == "gpt2" ? "n_layer" : "num_hidden_layers", {}, kMostLayers);
  vocabulary = config.size("vocab_size");
  context = config.size(type == "gpt2" ? "n_positions" : "max_position_embeddings");
  add_stops(config, *this);
}

Decoder Decoder::read(const std::string& folder) {
  if (std::filesystem::is_regular_file(folder))
    throw fr::Error(
        fr::escaped("cannot use \"" + folder + "\": give the model's folder, not a file"));
  Decoder decoder(Config::read(folder + "/config.json"));
  if (const std::string path = folder + "/generation_config.json"; std::filesystem::exists(path))
    add_stops(Config::read(path), decoder);
  return decoder;
}

fr::Value Decoder::logits(const fr::Value& ids, const TransformerOptions& options) const {
  return (config.text("model_type") == "gpt2" ? gpt2 : llama)(config, ids, options);
}

fr::Value Sampling::draw(const fr::Value& logits) const {
  if (!(temperature >= 0 && top_k >= 0 && top_p > 0 && top_p <= 1))
    throw fr::Error(
        "sampling needs a temperature and a top-k of at least 0, and a top-p above 0 and at most "
        "1");
  if (temperature == 0) return fr::argmax(logits);
  if (top_k == 0 && top_p == 1)
    return fr::random_categorical(fr::cast(logits, fr::f64) / temperature);
  const std::int64_t all = logits.shape()[-1];
  const fr::TopK top = fr::top_k(logits, top_k == 0 ? all : std::min(top_k, all));
  const fr::Value scores = fr::cast(top.values, fr::f64) / temperature;
  const fr::Value chances = fr::softmax(scores);
  const fr::Value kept = fr::select(fr::cumsum(chances) - chances < top_p, scores,
                                    -std::numeric_limits<double>::infinity());
  return fr::squeeze(
      fr::take_along_axis(top.indices, fr::expand_dims(fr::random_categorical(kept), 1)), 1);
}

fr::Value generate(const Decoder& decoder, const fr::Value& prompts,
                   const GenerateOptions& options) {
  fr::Graph& g = prompts.graph();
  const auto shared = g.scope("", fr::Reuse::automatic);
  const fr::Value most = options.tokens.value.defined() ? fr::cast(options.tokens.value, fr::i64)
                                                        : g.constant(options.tokens.number);
  const fr::Value given =
      options.present.defined() ? options.present : fr::ones_like(fr::cast(prompts, fr::boolean));
  const fr::Value counts = fr::cumsum(given, 1);
  const fr::Value next_position = fr::slice(counts, 1, {-1});
  const fr::Value steps = fr::with_dependencies(
      {fr::assert_that(most > 0 && fr::dim(prompts, 1) > 0,
                       "generate needs a prompt, and at least one token to add"),
       fr::assert_that(fr::slice(given, 1, {-1}), "the prompts must be padded on the left"),
       fr::assert_that(next_position + most <= decoder.context,
                       "the prompt and the tokens to add are more than the model's " +
                           std::to_string(decoder.context) + " positions")},
      most - 1);
  const fr::Value present = fr::pad(given, {{0, 0}, {0, most - 1}}, 1);
  std::vector caches(decoder.layers, fr::nn::KeyValueCache{fr::dim(present, 1)});

  // The state is the last tokens, whether each text has ended, the next positions, and the caches.
  const auto advance = [&](const fr::Value& ids, const fr::Value& positions,
                           const fr::Value& ended) {
    const fr::Value logits = decoder.logits(ids, {.present = present,
                                                  .lora = options.lora,
                                                  .positions = positions,
                                                  .caches = caches,
                                                  .last_only = true});
    fr::Value tokens = fr::select(ended, fr::cast(fr::gather(ids, fr::dim(ids, 1) - 1, 1), fr::i64),
                                  options.sampling.draw(fr::squeeze(logits, 1)));
    if (options.on_tokens) tokens = fr::observe(tokens, options.on_tokens);
    const fr::Value is_stop = fr::any(fr::expand_dims(tokens, 1) == g.constant(decoder.stops), 1);
    fr::Values state{tokens, is_stop, fr::slice(positions, 1, {-1}) + 1, caches[0].length};
    for (const fr::nn::KeyValueCache& cache : caches)
      state.insert(state.end(), {cache.keys, cache.values});
    return state;
  };
  const auto step = [&](const fr::Values& state, const fr::Values& /*rows*/) {
    for (std::size_t i = 0; i < caches.size(); ++i)
      caches[i] = {caches[i].capacity, state[4 + (2 * i)], state[5 + (2 * i)], state[3]};
    const fr::Values next = advance(fr::expand_dims(state[0], 1), state[2], state[1]);
    return fr::Scanned{next, {next[0]}};
  };
  const fr::Values first = advance(fr::with_dependencies({steps}, prompts),
                                   fr::maximum(counts - 1, 0), g.constant(false));
  const fr::Value rest =
      fr::scan(step, {}, first,
               {.length = steps,
                .until = [](const fr::Values& state) { return fr::all(state[1]); },
                .parallel_iterations = 1})
          .outputs[0];
  return fr::transpose(fr::concat({fr::expand_dims(first[0], 0), rest}, 0));
}

}  // namespace examples
