// Taking the text of a struct apart into its fields, and putting it together again.
#include "runtime/io/graph/fields.h"

#include <algorithm>

#include "runtime/data/readers/file.h"

namespace freshet::internal {
namespace {

bool is_struct(std::string_view text) { return text.starts_with('{') && text.ends_with('}'); }

/// The fields of `{a=1, b=[2, 3]}`, one at a time.
class Fields {
 public:
  explicit Fields(std::string_view text) : rest_(text.substr(1, text.size() - 2)) { next(); }

  bool done() const { return field_.empty() && rest_.empty(); }
  std::string_view text() const { return field_; }
  std::string_view name() const { return field_.substr(0, field_.find('=')); }
  std::string_view value() const {
    return field_.substr(std::min(name().size() + 1, field_.size()));
  }

  void next() {
    std::size_t end = 0;
    bool quoted = false;  // a quote within a string is escaped as a number
    for (std::int64_t depth = 0; end < rest_.size(); ++end) {
      const char c = rest_[end];
      quoted = quoted != (c == '"');
      if (quoted) continue;
      if (depth == 0 && rest_.substr(end).starts_with(", ")) break;
      if (c == '[' || c == '{') ++depth;
      if (c == ']' || c == '}') --depth;
    }
    field_ = rest_.substr(0, end);
    rest_.remove_prefix(std::min(end + 2, rest_.size()));
  }

 private:
  std::string_view rest_;
  std::string_view field_;
};

std::string& append(std::string& list, std::string_view item) {
  return list.append(list.empty() ? "" : ", ").append(item);
}

std::string completed(std::string_view text, std::string_view defaults, FieldNames hidden) {
  if (!is_struct(text) || !is_struct(defaults)) return std::string(text);
  std::string all;
  Fields given(text);
  for (Fields field(defaults); !field.done(); field.next()) {
    if (given.name() != field.name() || std::ranges::count(hidden, field.name()) > 0) {
      append(all, field.text());
      continue;
    }
    append(all, field.name()) += '=' + completed(given.value(), field.value(), {});
    given.next();
  }
  if (!given.done()) fail("the field \"{}\" is unknown or out of order", excerpt(given.name()));
  return '{' + all + '}';
}

}  // namespace

std::string text_without(const Attributes& attributes, FieldNames hidden) {
  std::string text = attributes.text();
  if (!is_struct(text)) return text;
  std::string kept;
  for (Fields field(text); !field.done(); field.next()) {
    if (std::ranges::count(hidden, field.name()) == 0) append(kept, field.text());
  }
  return '{' + kept + '}';
}

Attributes parse_over(const Attributes& defaults, std::string_view text, FieldNames hidden) {
  return defaults.parse(completed(text, defaults.text(), hidden));
}

std::string difference(std::string_view text, std::string_view defaults) {
  std::string kept;
  for (Fields field(text), usual(defaults); !field.done(); field.next(), usual.next()) {
    if (field.text() != usual.text()) append(kept, field.text());
  }
  return '{' + kept + '}';
}

}  // namespace freshet::internal
