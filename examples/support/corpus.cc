// Text as a sequence of character ids.
#include "examples/support/corpus.h"

#include <fmt/format.h>
#include <freshet/data.h>

#include <algorithm>
#include <filesystem>
#include <set>

namespace examples {

namespace fr = freshet;
namespace fs = std::filesystem;

namespace {

constexpr std::string_view kFortunes = "/usr/share/games/fortunes/";

std::set<fs::path> files_at(const fs::path& path) {
  if (path.string().starts_with(kFortunes) && !fs::exists(path)) {
    throw fr::Error(
        fmt::format("cannot read \"{}\": no such file; install the package fortunes, "
                    "or give text files with --data",
                    path.string()));
  }
  if (!fs::is_directory(path)) return {path};
  std::set<fs::path> files;
  for (const fs::directory_entry& entry : fs::directory_iterator(path)) {
    if (!entry.is_directory() && !entry.path().filename().string().starts_with('.'))
      files.insert(entry.path());
  }
  if (files.empty())
    throw fr::Error(fmt::format("cannot use \"{}\": the folder has no files", path.string()));
  return files;
}

}  // namespace

std::vector<std::string> default_texts() {
  std::vector<std::string> paths{"computers", "literature", "science", "wisdom"};
  for (std::string& path : paths) path.insert(0, kFortunes);
  return paths;
}

std::vector<std::int32_t> Corpus::encode(std::u32string_view text) const {
  std::vector<std::int32_t> result;
  result.reserve(text.size());
  for (const char32_t c : text) {
    const auto found = std::ranges::lower_bound(alphabet, c);
    if (found == alphabet.end() || *found != c)
      throw fr::Error(fmt::format("the model's text had no \"{}\"", fr::data::to_utf8({&c, 1})));
    result.push_back(static_cast<std::int32_t>(found - alphabet.begin()));
  }
  return result;
}

std::string Corpus::decode(std::span<const std::int32_t> text) const {
  std::u32string characters;
  for (const std::int32_t id : text) characters.push_back(alphabet.at(id));
  return fr::data::to_utf8(characters);
}

std::u32string read_texts(const std::vector<std::string>& paths) {
  std::u32string text;
  for (const std::string& path : paths) {
    for (const fs::path& file : files_at(path)) {
      const std::u32string part = fr::data::read_text(file.string());
      if (part.empty())
        throw fr::Error(fmt::format("cannot use \"{}\": it is empty", file.string()));
      text += part;
      if (part.back() != U'\n') text += U'\n';
    }
  }
  return text;
}

Corpus read_corpus(const std::vector<std::string>& paths) {
  const std::u32string text = read_texts(paths);
  const std::set<char32_t> distinct(text.begin(), text.end());
  Corpus corpus{{distinct.begin(), distinct.end()}, {}};
  corpus.ids = corpus.encode(text);
  return corpus;
}

}  // namespace examples
