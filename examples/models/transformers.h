// Transformers, built from a Hugging Face config. Their variables have the names of its weights, so
// `import_weights` takes the same folder. Call them again in a reusing scope to share those.
#pragma once

#include <freshet/freshet.h>

#include "examples/models/config.h"

namespace examples {

/// Low-rank adapters on every matrix of the blocks: each adds alpha / rank times a product of that
/// rank. Their variables are in the scope "lora".
struct Lora {
  /// 0 is none.
  std::int64_t rank = 0;
  double alpha = 16;

  /// Moves what the adapters have learnt into the weights. They can then learn more.
  freshet::Op merge(freshet::Graph& graph) const;
};

struct TransformerOptions {
  freshet::nn::Training training = false;
  /// In place of the config's rates.
  std::optional<double> dropout{};
  /// Bools, [batch, tokens], that are false for padding; with caches, [batch, capacity].
  freshet::Value present{};
  Lora lora{};
  /// For BERT: each token's segment, if not 0.
  freshet::Value segments{};
  /// For decoders: integers, [batch or 1, tokens]. By default they count the tokens that are
  /// present.
  freshet::Value positions{};
  /// One for each layer; they need `positions`.
  std::span<freshet::nn::KeyValueCache> caches{};
  /// Whether to give only the last token's logits.
  bool last_only = false;
};

/// From [batch, tokens] ids to [batch, tokens, vocabulary] logits for the next.
freshet::Value gpt2(const Config& config, const freshet::Value& ids,
                    const TransformerOptions& options = {});
freshet::Value llama(const Config& config, const freshet::Value& ids,
                     const TransformerOptions& options = {});

/// Whichever of those a config describes.
struct Decoder {
  explicit Decoder(Config given);
  /// From a folder's config.json, with the stops of its generation_config.json too.
  static Decoder read(const std::string& folder);
  freshet::Value logits(const freshet::Value& ids, const TransformerOptions& options = {}) const;

  Config config;
  std::int64_t layers;
  std::int64_t vocabulary;
  /// The most tokens that it takes.
  std::int64_t context;
  /// The tokens that end a text.
  std::vector<std::int64_t> stops;
};

struct Encoded {
  /// [batch, tokens, width]; the first token stands for the whole.
  freshet::Value hidden;
  /// From the head that the config's architecture has, if any: for masked words, or for classes of
  /// sequences, tokens or images.
  freshet::Value logits{};
};
Encoded bert(const Config& config, const freshet::Value& ids,
             const TransformerOptions& options = {});
/// Of normalized NHWC images of the config's size.
Encoded vit(const Config& config, const freshet::Value& images,
            const TransformerOptions& options = {});

struct Sampling {
  /// 0 takes the likeliest token.
  double temperature = 1;
  /// It draws from this many of the likeliest, or all if 0; and of those, from the fewest whose
  /// chances add up to `top_p`.
  std::int64_t top_k = 0;
  double top_p = 1;

  /// An i64 for each row of [batch, vocabulary] logits.
  freshet::Value draw(const freshet::Value& logits) const;
};

struct GenerateOptions {
  /// The most to add.
  freshet::Size tokens = 64;
  Sampling sampling{};
  /// Bools like the prompts. Shorter ones are padded on the left.
  freshet::Value present{};
  Lora lora{};
  /// It gets each step's [batch] tokens as soon as they are drawn.
  std::function<void(const freshet::Tensor&)> on_tokens{};
};
/// The [batch, steps] i64 tokens that follow the prompts, from one loop in the graph. A text that
/// has ended repeats its last token, and the loop ends when all have.
freshet::Value generate(const Decoder& decoder, const freshet::Value& prompts,
                        const GenerateOptions& options = {});

}  // namespace examples
