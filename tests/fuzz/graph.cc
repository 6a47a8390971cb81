// Fuzzes saved graphs. An input is a graph's text, which gets a file with good checksums around it.
#include <algorithm>
#include <random>

#include "ops/defs/registry.h"
#include "runtime/io/checkpoint.h"
#include "runtime/io/checksums.h"
#include "tests/fuzz/harness.h"
#include "tests/fuzz/running.h"

// NOLINTNEXTLINE(*-identifier-naming)
extern "C" std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t most);

namespace {

using Words = std::vector<std::string>;

/// Those of each group can take one another's place.
const std::vector<Words>& groups() {
  static const std::vector<Words> all = [] {
    std::vector<Words> words{
        {"true", "false"},
        {"f32", "f64", "f16", "bf16", "i32", "i64", "u8", "i8", "bool", "none"},
        {"input", "constant", "variable", "read", "assign", "identity", "stop", "group",
         "random_key", "loop", "branch", "carried", "item", "last", "merge", "collect"},
        {"sum", "max", "min"},
        {"first", "second", "neither"},
        {"null", "0", "1", "3"},
        {"write_rows", "custom_gradient"}};
    for (const auto& [name, record] : fr::internal::library_ops().by_name())
      words.back().push_back(name);
    return words;
  }();
  return all;
}

/// Changes a number, a word or a list's length, or adds a field, so that most of the text still
/// parses.
void mutate(std::string& text, std::minstd_rand& random) {
  const auto pick = [&](const Words& words) { return words[random() % words.size()]; };
  const auto is_word = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_' || c == '-'; };
  for (int tries = 0; tries < 100; ++tries) {
    auto first = text.begin() + static_cast<std::ptrdiff_t>(random() % text.size());
    while (first != text.begin() && is_word(first[-1])) --first;
    const auto last = std::find_if_not(first, text.end(), is_word);
    const std::string word(first, last);
    const std::string other = std::to_string(random() % 24);
    std::string changed;
    if (const auto number = fr::internal::integer_in<int>(word)) {
      changed = pick(
          {std::to_string(*number + 1L), std::to_string(*number - 1L), std::to_string(*number - 2L),
           other, other, "0", "1", "-1", word + ", " + word, word + ", 0], [" + other,
           pick({"2147483647", "-2147483648", "72057594037927936", "9223372036854775807"})});
    } else if (word == "scope" || word == "file") {
      changed = pick({"controls=[" + other + "], ", "after=" + other + ", ", "on_request=true, ",
                      "policy=f16, "}) +
                word;
    } else if (word.empty() && *first == ',' && random() % 8 == 0) {
      text.erase(first, std::find_if(first + 1, text.end(),
                                     [](char c) { return c == ',' || c == ']' || c == '}'; }));
      return;
    }
    for (const Words& group : groups()) {
      if (changed.empty() && std::ranges::count(group, word) > 0) changed = pick(group);
    }
    if (!changed.empty()) return void(text.replace(first, last, changed));
  }
}

}  // namespace

// NOLINTNEXTLINE(*-identifier-naming)
extern "C" std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size,
                                               std::size_t most, unsigned seed) {
  std::minstd_rand random(seed);
  if (size < 8 || random() % 8 == 0) return LLVMFuzzerMutate(data, size, most);
  std::string text(data, data + size);
  mutate(text, random);
  text.resize(std::min(text.size(), most));
  std::ranges::copy(text, data);
  return text.size();
}

void fuzz(std::string_view input) {
  const std::string& path = file_with("");
  fr::TensorFile file{
      {{fr::internal::kGraph, std::vector<std::uint8_t>(input.begin(), input.end())},
       {"freshet.graph:0", std::vector<float>{1, 2}}},
      {}};
  file = fr::internal::bare_checkpoint(path, file, {});
  file.metadata[fr::internal::kGraph] = "1";
  fr::internal::write_checkpoint(path, file);

  fr::Graph graph;
  fr::Interface interface;
  const auto load = [&] {
    try {
      interface = fr::load_graph(graph, path);
    } catch (const fr::Error& error) {
      check(!std::string_view(error.what()).ends_with("out of memory"),
            "loading takes little memory");
      throw;
    }
  };
  if (!succeeds(load)) return;
  const std::size_t variant = std::hash<std::string_view>()(input);
  // Saving checks that the new file loads. It may find an input or a function that the interface
  // needs.
  if (variant % 8 == 1) succeeds([&] { fr::save_graph(graph, path, interface); });
  exercise(graph, interface, variant / 8);
}
