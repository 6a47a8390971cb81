// Attributes as text, from which their equality and hash follow too.
#include <freshet/attributes.h>

#include <algorithm>
#include <charconv>

#include "core/tensor/message.h"

namespace freshet {
namespace internal {
namespace {

/// Takes what comes before `separator`, and that, from the front of `list`.
std::string_view take_until(std::string_view& list, std::string_view separator) {
  const std::string_view first = list.substr(0, list.find(separator));
  list.remove_prefix(std::min(first.size() + separator.size(), list.size()));
  return first;
}

[[noreturn]] void unreadable(std::string_view wanted, std::string_view rest) {
  fail("attributes: expected {} before \"{}\"", wanted, rest.substr(0, 40));
}

template <class T, class... Base>
void take_number(std::string_view& rest, std::size_t most, T& value, Base... base) {
  const auto [end, error] =
      std::from_chars(rest.data(), rest.data() + std::min(most, rest.size()), value, base...);
  if (error != std::errc()) unreadable("a number", rest);
  rest.remove_prefix(end - rest.data());
}

}  // namespace

std::string Archive::finish() {
  if (rest_ && !rest_->empty()) unreadable("the end", *rest_);
  return std::move(written_);
}

bool Archive::maybe(std::string_view word, bool is_there) {
  if (rest_) is_there = rest_->starts_with(word);
  if (is_there) rest_ ? rest_->remove_prefix(word.size()) : void(written_ += word);
  return is_there;
}

void Archive::expect(std::string_view word) {
  if (!maybe(word, true)) unreadable(word, *rest_);
}

void Archive::label(std::string_view& names) {
  if (names.starts_with(' ')) expect(",");
  expect(take_until(names, ","));
  expect("=");
}

void Archive::choice(std::int64_t& index, std::string_view names) {
  if (names.empty())
    return rest_ ? take_number(*rest_, rest_->size(), index) : expect(text_of(index));
  const std::string_view word = rest_ ? rest_->substr(0, rest_->find_first_of(",]}")) : "";
  for (std::int64_t i = 0; !names.empty(); ++i) {
    const std::string_view name = take_until(names, " ");
    if (rest_ ? name != word : i != index) continue;
    index = i;
    return expect(name);
  }
  unreadable("the name of a choice", rest_.value_or(""));
}

void Archive::number(double& value) {
  rest_ ? take_number(*rest_, rest_->size(), value) : expect(text_of(value));
}

void Archive::text(std::string& value) {
  expect("\"");
  std::string plain;
  while (rest_ && !rest_->empty() && !rest_->starts_with('"')) {
    auto byte = static_cast<unsigned char>(rest_->front());
    maybe("\\x", true) ? take_number(*rest_, 2, byte, 16) : rest_->remove_prefix(1);
    plain += static_cast<char>(byte);
  }
  if (rest_) {
    value = plain;
  } else {
    for (const char c : value)
      plain += c == '"' ? "\\x22" : c == '\\' ? "\\x5c" : std::string(1, c);
    expect(escaped(plain));
  }
  expect("\"");
}

}  // namespace internal

std::string Attributes::text() const {
  if (!has_value()) return "";
  if (!is_data()) return held_->describe != nullptr ? held_->describe(*held_) : "?";
  internal::Archive archive;
  held_->transfer(*held_, archive);
  return archive.finish();
}

Attributes Attributes::parse(std::string_view text) const {
  internal::require(is_data() || !has_value(),
                    "attributes that are not data cannot be read from text; list their fields with "
                    "FRESHET_FIELDS");
  internal::Archive archive(text);
  Attributes result = has_value() ? held_->transfer(*held_, archive) : Attributes();
  archive.finish();
  return result;
}

std::size_t Attributes::hash() const {
  return is_data() ? std::hash<std::string>()(text()) : std::hash<const void*>()(identity());
}

bool Attributes::operator==(const Attributes& other) const {
  return held_ == other.held_ || (is_data() && other.holds(held_->type) && text() == other.text());
}

void Attributes::wrong_type() {
  internal::fail("its attributes are not of the type that `get` asks for");
}

}  // namespace freshet
