// Text as a sequence of character ids.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace examples {

/// Four files of the package "fortunes".
std::vector<std::string> default_texts();

struct Corpus {
  /// The characters that occur, in order; an id is a position here.
  std::u32string alphabet;
  std::vector<std::int32_t> ids;

  /// An error for a character that is not in the alphabet.
  std::vector<std::int32_t> encode(std::u32string_view text) const;
  std::string decode(std::span<const std::int32_t> text) const;
};

/// The files one after another. A folder stands for the files in it that are not hidden, by name.
std::u32string read_texts(const std::vector<std::string>& paths);
Corpus read_corpus(const std::vector<std::string>& paths);

}  // namespace examples
