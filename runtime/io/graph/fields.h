// Attributes' text with fields left out, which lets structs gain fields while old files stay good.
#pragma once

#include <freshet/attributes.h>

#include <span>

namespace freshet::internal {

using FieldNames = std::span<const std::string_view>;

/// The text of `attributes`, without those fields.
std::string text_without(const Attributes& attributes, FieldNames hidden);
/// Attributes of the type of `defaults`, which gives the fields that `text` lacks and must lack.
Attributes parse_over(const Attributes& defaults, std::string_view text, FieldNames hidden = {});
/// `text` without the fields that `defaults` has too.
std::string difference(std::string_view text, std::string_view defaults);

template <class Record>
std::string record_text(Record record) {
  static const std::string defaults = Attributes(Record{}).text();
  return difference(Attributes(std::move(record)).text(), defaults);
}

template <class Record>
Record parse_record(std::string_view text) {
  return parse_over(Record{}, text).template get<Record>();
}

}  // namespace freshet::internal
