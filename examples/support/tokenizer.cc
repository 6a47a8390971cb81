// Byte-level byte-pair encoding. Patterns cut a text into words, whose bytes then merge by rank.
#include "examples/support/tokenizer.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <fmt/format.h>
#include <freshet/data.h>
#include <pcre2.h>

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <queue>
#include <sstream>

#include "examples/support/report.h"

namespace examples {

namespace fr = freshet;
namespace fs = std::filesystem;

namespace {

constexpr const char* kWords =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
constexpr const char* kEnd = "<|endoftext|>";
constexpr int kBytes = 256;

/// The files spell a byte as itself if that is a visible character, and the others from U+0100 on.
const std::u32string& letters() {
  static const std::u32string all = [] {
    std::u32string made;
    for (char32_t byte = 0, spare = kBytes; byte < kBytes; ++byte)
      made += (byte > 0x20 && byte < 0x7f) || (byte > 0xa0 && byte != 0xad) ? byte : spare++;
    return made;
  }();
  return all;
}

std::optional<std::string> bytes_of(const std::string& spelling) {
  std::string bytes;
  for (const char32_t letter : fr::data::from_utf8(spelling)) {
    if (letters().find(letter) == std::u32string::npos) return {};
    bytes += static_cast<char>(letters().find(letter));
  }
  return bytes;
}

/// Gives the matches of a pattern and what lies between them; null if it is no pattern.
std::function<std::vector<std::string_view>(std::string_view)> splitter(
    const std::string& pattern) {
  int error = 0;
  PCRE2_SIZE where = 0;
  const std::shared_ptr<pcre2_code> code(
      pcre2_compile(reinterpret_cast<PCRE2_SPTR>(pattern.data()), pattern.size(),
                    PCRE2_UTF | PCRE2_UCP | PCRE2_NEVER_BACKSLASH_C, &error, &where, nullptr),
      pcre2_code_free);
  if (code == nullptr) return nullptr;
  return [code](std::string_view text) {
    const std::shared_ptr<pcre2_match_data> match(pcre2_match_data_create(1, nullptr),
                                                  pcre2_match_data_free);
    std::vector<std::string_view> pieces;
    for (std::size_t at = 0; at < text.size();) {
      const int status =
          pcre2_match(code.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), at,
                      PCRE2_NOTEMPTY | (at > 0 ? PCRE2_NO_UTF_CHECK : 0), match.get(), nullptr);
      if (status < PCRE2_ERROR_NOMATCH)
        throw fr::Error(
            "cannot tokenize the text: it is not UTF-8, or too hard for the tokenizer's pattern");
      for (const int side : {0, 1}) {
        const std::size_t end =
            status < 0 ? text.size() : pcre2_get_ovector_pointer(match.get())[side];
        if (end > at) pieces.push_back(text.substr(at, end - at));
        at = end;
      }
    }
    return pieces;
  };
}

std::int32_t id_in(const Config& file, double id) {
  file.require(id >= 0 && id < 1 << 24 && id == std::floor(id),
               fmt::format("{} is not a token's id", id));
  return static_cast<std::int32_t>(id);
}

}  // namespace

Tokenizer::Tokenizer() {
  for (int byte = 0; byte < kBytes; ++byte)
    ids_[spellings_[byte] = std::string(1, static_cast<char>(byte))] = byte;
  add_special(kEnd, kBytes);
}

Tokenizer::Tokenizer(const std::string& folder) : folder_(folder) {
  const fs::path root(folder);
  if (fs::exists(root / "tokenizer.json")) {
    read_json(Config::read(root / "tokenizer.json"));
    return;
  }
  if (!fs::exists(root / "vocab.json"))
    throw fr::Error(
        fmt::format("cannot use \"{}\": it has no tokenizer.json, and no vocab.json", folder));
  add_vocabulary(Config::read(root / "vocab.json"), "");
  read_settings(root);
  if (ids_.contains(kEnd)) add_special(kEnd, ids_.at(kEnd));
  splitters_.push_back(splitter(kWords));
  const std::string path = root / "merges.txt";
  std::istringstream lines(fr::data::to_utf8(fr::data::read_text(path)));
  int number = 1;
  for (std::string line; std::getline(lines, line); ++number) {
    std::string left;
    std::string right;
    std::string more;
    std::istringstream(line) >> left >> right >> more;
    if (!left.empty() && !line.starts_with("#version") && !(more.empty() && add_merge(left, right)))
      throw fr::Error(fmt::format(
          "cannot use \"{}\": line {} is not two tokens that merge into one of vocab.json", path,
          number));
  }
  if (lacks_merges()) throw fr::Error(fmt::format("cannot use \"{}\": it has no merges", path));
}

void Tokenizer::read_settings(const std::string& folder) {
  if (const std::string path = folder + "/added_tokens.json"; fs::exists(path)) {
    const Config file = Config::read(path);
    for (const auto& [spelling, id] : file.numbers_in("")) {
      file.require(!spelling.empty(), "a token is empty");
      add_special(spelling, id_in(file, id));
    }
  }
  if (!fs::exists(folder + "/tokenizer_config.json")) return;
  const Config file = Config::read(folder + "/tokenizer_config.json");
  for (const std::string key : {"add_prefix_space", "add_bos_token", "add_eos_token"})
    file.require(!file.flag(key, false),
                 "its " + key + " is not supported without a tokenizer.json");
  for (const std::string& id : file.keys_in("added_tokens_decoder"))
    add_token(file, "added_tokens_decoder/" + id + "/", std::strtod(id.c_str(), nullptr));
}

void Tokenizer::add_token(const Config& file, const std::string& key, double id) {
  for (const std::string setting : {"lstrip", "rstrip", "single_word"})
    file.require(!file.flag(key + setting, false),
                 "added tokens with " + setting + " are not supported");
  file.require(!file.text(key + "content").empty(), "a token is empty");
  add_special(file.text(key + "content"), id_in(file, id));
}

void Tokenizer::add_opening(const Config& file, const std::string& key) {
  const std::string type = file.text(key + "/type", "ByteLevel");
  for (const std::string& step : file.keys_in(key + "/processors"))
    add_opening(file, fmt::format("{}/processors/{}", key, step));
  if (type == "ByteLevel" || type == "Sequence") return;
  const std::string first = file.text(key + "/single/0/SpecialToken/id", "");
  if (specials_.contains(first)) opening_ = {specials_.at(first)};
  file.require(
      type == "TemplateProcessing" && file.keys_in(key + "/single").size() == opening_.size() + 1,
      "its post_processor may only put one token before the text");
}

bool Tokenizer::lacks_merges() const {
  return merges_.empty() && std::ranges::any_of(ids_, [&](const auto& entry) {
           return entry.first.size() > 1 && !specials_.contains(entry.first);
         });
}

void Tokenizer::read_json(const Config& file) {
  file.require(
      file.text("model/type", "BPE") == "BPE" && file.text("decoder/type", "") == "ByteLevel",
      "only byte-level BPE is supported, and not WordPiece or SentencePiece");
  file.require(!file.has("normalizer/type"), "its normalizer is not supported");
  add_splitters(file, "pre_tokenizer");
  add_vocabulary(file, "model/vocab");
  takes_words_ = file.flag("model/ignore_merges", false);
  for (int i = 0; file.has(fmt::format("added_tokens/{}/id", i)); ++i) {
    add_token(file, fmt::format("added_tokens/{}/", i),
              file.number(fmt::format("added_tokens/{}/id", i)));
  }
  for (int i = 0;; ++i) {
    const std::string key = fmt::format("model/merges/{}", i);
    if (!file.has(key) && !file.has(key + "/0")) break;
    const std::string pair =
        file.has(key) ? file.text(key) : file.text(key + "/0") + " " + file.text(key + "/1");
    const std::size_t space = std::min(pair.find(' '), pair.size());
    file.require(space < pair.size() && add_merge(pair.substr(0, space), pair.substr(space + 1)),
                 fmt::format("its merge {} is not two tokens that make a third", i));
  }
  file.require(!lacks_merges(), "it has no merges");
  add_opening(file, "post_processor");
}

void Tokenizer::add_splitters(const Config& file, const std::string& key) {
  const std::string type = file.text(key + "/type");
  if (type == "Sequence") {
    for (int i = 0; file.has(fmt::format("{}/pretokenizers/{}/type", key, i)); ++i)
      add_splitters(file, fmt::format("{}/pretokenizers/{}", key, i));
  } else if (type == "Digits") {
    splitters_.push_back(
        splitter(file.flag(key + "/individual_digits", false) ? R"(\p{N})" : R"(\p{N}+)"));
  } else if (type == "Split" && file.text(key + "/behavior") == "Isolated") {
    file.require(splitters_.emplace_back(splitter(file.text(key + "/pattern/Regex"))) != nullptr,
                 "its pattern is not a regular expression");
  } else {
    file.require(type == "ByteLevel" && !file.flag(key + "/add_prefix_space", false),
                 "its pre_tokenizer \"" + type + "\" is not supported with these settings");
    if (file.flag(key + "/use_regex", true)) splitters_.push_back(splitter(kWords));
  }
}

void Tokenizer::add_vocabulary(const Config& file, const std::string& key) {
  for (const auto& [spelling, number] : file.numbers_in(key)) {
    const std::int32_t id = id_in(file, number);
    const std::string bytes = bytes_of(spelling).value_or(spelling);
    file.require(spellings_.emplace(id, bytes).second,
                 fmt::format("two tokens have the id {}", id));
    ids_[bytes] = id;
  }
  file.require(!ids_.empty(), "its vocabulary is empty");
}

void Tokenizer::add_special(const std::string& spelling, std::int32_t id) {
  specials_[spellings_[id] = spelling] = id;
}

bool Tokenizer::add_merge(const std::string& left, const std::string& right) {
  const std::string a = bytes_of(left).value_or("");
  const std::string b = bytes_of(right).value_or("");
  if (!ids_.contains(a) || !ids_.contains(b) || !ids_.contains(a + b)) return false;
  merges_.try_emplace({ids_.at(a), ids_.at(b)}, merges_.size(), ids_.at(a + b));
  return true;
}

void Tokenizer::encode_word(std::string_view word, std::vector<std::int32_t>& ids) const {
  if (takes_words_ && ids_.contains(std::string(word)))
    return ids.push_back(ids_.at(std::string(word)));
  // By its first byte: each token, and where its neighbours start.
  struct Link {
    std::int32_t id;
    std::int64_t before;
    std::int64_t after;
  };
  std::vector<Link> links;
  for (const char byte : word) {
    const auto found = ids_.find(std::string(1, byte));
    // Some vocabularies lack a few control characters, which their makers' tokenizer drops too.
    if (found == ids_.end() && static_cast<unsigned char>(byte) < ' ') continue;
    if (found == ids_.end())
      throw fr::Error(fmt::format(
          "cannot tokenize the text: the vocabulary in \"{}\" has no token for the byte {:#04x}",
          folder_, static_cast<unsigned char>(byte)));
    links.push_back({found->second, std::ssize(links) - 1, std::ssize(links) + 1});
  }
  const auto merge_at = [&](std::int64_t at) {
    return at < 0 || links[at].after == std::ssize(links)
               ? merges_.end()
               : merges_.find({links[at].id, links[links[at].after].id});
  };
  using Offer = std::pair<std::size_t, std::int64_t>;
  std::priority_queue<Offer, std::vector<Offer>, std::greater<>> offers;
  const auto offer = [&](std::int64_t at) {
    if (const auto merge = merge_at(at); merge != merges_.end())
      offers.emplace(merge->second.first, at);
  };
  for (std::int64_t at = 0; at < std::ssize(links); ++at) offer(at);
  while (!offers.empty()) {
    const auto [rank, at] = offers.top();
    offers.pop();
    const auto merge = merge_at(at);
    if (merge == merges_.end() || merge->second.first != rank) continue;
    Link& gone = links[links[at].after];
    links[at] = {merge->second.second, links[at].before, gone.after};
    gone.id = -1;
    if (gone.after < std::ssize(links)) links[gone.after].before = at;
    offer(links[at].before);
    offer(at);
  }
  for (std::int64_t at = 0; at < std::ssize(links); at = links[at].after)
    ids.push_back(links[at].id);
}

void Tokenizer::encode_piece(std::string_view piece, std::size_t stage,
                             std::vector<std::int32_t>& ids) const {
  if (stage == splitters_.size()) return encode_word(piece, ids);
  for (const std::string_view part : splitters_[stage](piece)) encode_piece(part, stage + 1, ids);
}

std::vector<std::int32_t> Tokenizer::encode(std::string_view text) const {
  std::vector<std::int32_t> ids = opening_;
  std::size_t start = 0;
  for (std::size_t at = 0; at < text.size(); ++at) {
    // Of those that start here, the longest comes last.
    auto found = specials_.end();
    for (auto next = specials_.lower_bound(std::string(1, text[at]));
         next != specials_.end() && next->first[0] == text[at]; ++next) {
      if (text.substr(at).starts_with(next->first)) found = next;
    }
    if (found == specials_.end()) continue;
    encode_piece(text.substr(start, at - start), 0, ids);
    ids.push_back(found->second);
    start = at + found->first.size();
    at = start - 1;
  }
  encode_piece(text.substr(start), 0, ids);
  return ids;
}

std::string Tokenizer::decode(std::span<const std::int32_t> ids) const {
  std::string bytes;
  for (const std::int32_t id : ids) bytes += spellings_.contains(id) ? spellings_.at(id) : "";
  return bytes;
}

void Tokenizer::save(const std::string& folder) const {
  if (folder_.empty()) {
    std::string entries;
    for (int byte = 0; byte < kBytes; ++byte)
      entries += fmt::format("\"\\u{:04x}\": {}, ", static_cast<int>(letters()[byte]), byte);
    write_file(folder + "/vocab.json", fmt::format("{{{}\"{}\": {}}}\n", entries, kEnd, kBytes));
    return write_file(folder + "/merges.txt", "#version: 0.2\n");
  }
  for (const char* name :
       {"tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
        "generation_config.json", "chat_template.jinja", "vocab.json", "merges.txt"}) {
    if (fs::exists(fs::path(folder_) / name))
      write_file(fs::path(folder) / name,
                 fr::data::to_utf8(fr::data::read_text(fs::path(folder_) / name)));
  }
}

}  // namespace examples
