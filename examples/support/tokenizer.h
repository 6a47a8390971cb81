// Byte-level byte-pair encoding, as GPT-2, SmolLM and Llama 3 use.
#pragma once

#include <functional>
#include <map>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "examples/models/config.h"

namespace examples {

class Tokenizer {
 public:
  /// A token for each byte, and then "<|endoftext|>".
  Tokenizer();
  /// From a folder's tokenizer.json, or else its vocab.json and merges.txt.
  explicit Tokenizer(const std::string& folder);

  /// `text` is UTF-8. A special token's spelling in it gives that token.
  std::vector<std::int32_t> encode(std::string_view text) const;
  /// Bytes, which may end within a character. An id that has no token gives none.
  std::string decode(std::span<const std::int32_t> ids) const;
  /// One more than the highest id.
  std::int64_t size() const { return spellings_.rbegin()->first + 1; }
  /// Writes the files that it came from, or that describe it, into a folder.
  void save(const std::string& folder) const;

 private:
  using Splitter = std::function<std::vector<std::string_view>(std::string_view)>;

  void read_json(const Config& file);
  void read_settings(const std::string& folder);
  void add_token(const Config& file, const std::string& key, double id);
  void add_opening(const Config& file, const std::string& key);
  bool lacks_merges() const;
  void add_splitters(const Config& file, const std::string& key);
  void add_vocabulary(const Config& file, const std::string& key);
  void add_special(const std::string& spelling, std::int32_t id);
  bool add_merge(const std::string& left, const std::string& right);
  void encode_word(std::string_view word, std::vector<std::int32_t>& ids) const;
  void encode_piece(std::string_view piece, std::size_t stage,
                    std::vector<std::int32_t>& ids) const;

  std::string folder_;
  /// Tokens as bytes.
  std::unordered_map<std::string, std::int32_t> ids_;
  std::map<std::int32_t, std::string> spellings_;
  std::map<std::string, std::int32_t> specials_;
  /// For a pair of tokens: the rank of their merge, and its result.
  std::map<std::pair<std::int32_t, std::int32_t>, std::pair<std::size_t, std::int32_t>> merges_;
  std::vector<Splitter> splitters_;
  /// What every text starts with.
  std::vector<std::int32_t> opening_;
  /// Whether a word that is a token is taken whole.
  bool takes_words_ = false;
};

}  // namespace examples
