// Loading a pretrained decoder for the programs.
#include "examples/support/pretrained.h"

#include <fmt/format.h>

#include <algorithm>

namespace examples {

Tokenizer tokenizer_for(const Decoder& decoder, const std::string& folder) {
  Tokenizer tokenizer(folder);
  decoder.config.require(tokenizer.size() <= decoder.vocabulary,
                         "its vocab_size is less than its tokenizer's");
  return tokenizer;
}

namespace {

/// Older files have both of two tied matrices.
void require_tied(const std::string& folder, const freshet::Tensor& table) {
  freshet::Graph g;
  const freshet::Variable head = g.variable("lm_head/weight", table.shape(), 0);
  freshet::Session session(g, {.device = "cpu:0"});
  freshet::import_weights(session, folder, {.strict = false});
  if (!std::ranges::equal(session.get(head).bytes(), table.bytes()))
    throw freshet::Error(
        fmt::format("cannot use \"{}\": its lm_head.weight is not its table of words; set "
                    "tie_word_embeddings to false in config.json",
                    folder));
}

}  // namespace

void import_decoder(freshet::Session& session, const freshet::Graph& graph,
                    const std::string& folder, const std::vector<std::string>& exclude) {
  for (const std::string& key :
       freshet::import_weights(session, folder, {.exclude = exclude}).unused) {
    if (key == "lm_head.weight") require_tied(folder, session.get(graph.variables().front()));
    const bool is_in_body = key.starts_with("transformer.") || key.starts_with("h.") ||
                            key.starts_with("model.") || key.starts_with("layers.");
    if (is_in_body && key.ends_with(".weight"))
      throw freshet::Error(
          fmt::format("cannot use \"{}\": its config.json has no place for \"{}\"", folder, key));
  }
}

}  // namespace examples
