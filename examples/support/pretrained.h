// Loading a pretrained decoder for the programs.
#pragma once

#include "examples/models/transformers.h"
#include "examples/support/tokenizer.h"

namespace examples {

/// The folder's, if it fits the decoder.
Tokenizer tokenizer_for(const Decoder& decoder, const std::string& folder);
/// `import_weights`, which also refuses weights that the config has no place for. The decoder must
/// be the first thing in the graph.
void import_decoder(freshet::Session& session, const freshet::Graph& graph,
                    const std::string& folder, const std::vector<std::string>& exclude = {});

}  // namespace examples
