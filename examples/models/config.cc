// Reading settings from JSON.
#include "examples/models/config.h"

#include <freshet/data.h>

#include <cmath>
#include <filesystem>
#include <nlohmann/json.hpp>

namespace examples {
namespace {

using Json = nlohmann::json;

constexpr int kDeepest = 32;

}  // namespace

Config Config::read(const std::string& path) {
  std::error_code ignored;
  const std::string file = std::filesystem::is_directory(path, ignored)
                               ? (std::filesystem::path(path) / "config.json").string()
                               : path;
  return {freshet::data::to_utf8(freshet::data::read_text(file)), file};
}

Config::Config(const std::string& json, std::string name) : name_(std::move(name)) {
  Json all;
  try {
    all = Json::parse(json);
  } catch (const Json::exception& error) {
    require(false, "it is not valid JSON: " + std::string(error.what()).substr(0, 200));
  }
  require(all.is_object(), "it is not a JSON object");
  const auto note = [&](const auto& self, const Json& value, const std::string& key,
                        int depth) -> void {
    require(depth <= kDeepest, "it is nested too deeply");
    if (value.is_number()) values_[key] = value.get<double>();
    if (value.is_boolean()) values_[key] = value.get<bool>();
    if (value.is_string()) values_[key] = value.get<std::string>();
    if (!value.is_structured()) return;
    for (const auto& item : value.items())
      self(self, item.value(), (depth == 0 ? "" : key + "/") + item.key(), depth + 1);
  };
  note(note, all, "", 0);
}

void Config::require(bool condition, const std::string& cause) const {
  if (!condition) throw freshet::Error(freshet::escaped("cannot use \"" + name_ + "\": " + cause));
}

template <class T>
T Config::get(const std::string& key, std::optional<T> otherwise, const char* kind) const {
  const auto found = values_.find(key);
  if (found == values_.end() && keys_in(key).empty()) {
    require(otherwise.has_value(), "it has no \"" + key + "\"");
    return *otherwise;
  }
  require(found != values_.end() && std::holds_alternative<T>(found->second),
          "its \"" + key + "\" must be " + kind);
  return std::get<T>(found->second);
}

template <class T>
std::map<std::string, T> Config::all_in(const std::string& key, const char* kind) const {
  const std::string prefix = key.empty() ? "" : key + "/";
  std::map<std::string, T> all;
  for (auto at = values_.lower_bound(prefix); at != values_.end() && at->first.starts_with(prefix);
       ++at)
    all[at->first.substr(prefix.size())] = get<T>(at->first, {}, kind);
  return all;
}

std::set<std::string> Config::keys_in(const std::string& key) const {
  const std::string prefix = key.empty() ? "" : key + "/";
  std::set<std::string> keys;
  for (auto at = values_.lower_bound(prefix); at != values_.end() && at->first.starts_with(prefix);
       ++at)
    keys.insert(
        at->first.substr(prefix.size(), at->first.find('/', prefix.size()) - prefix.size()));
  return keys;
}

std::int64_t Config::size(const std::string& key, std::optional<std::int64_t> otherwise,
                          std::int64_t most) const {
  const double value = number(key, otherwise);
  require(value >= 1 && value <= static_cast<double>(most) && value == std::floor(value),
          "its \"" + key + "\" must be a whole number from 1 to " + std::to_string(most));
  return static_cast<std::int64_t>(value);
}

double Config::number(const std::string& key, std::optional<double> otherwise) const {
  return get(key, otherwise, "a number");
}
bool Config::flag(const std::string& key, std::optional<bool> otherwise) const {
  return get(key, otherwise, "true or false");
}
std::string Config::text(const std::string& key, std::optional<std::string> otherwise) const {
  return get(key, std::move(otherwise), "a text");
}
std::map<std::string, double> Config::numbers_in(const std::string& key) const {
  return all_in<double>(key, "a number");
}
std::map<std::string, std::string> Config::texts_in(const std::string& key) const {
  return all_in<std::string>(key, "a text");
}

}  // namespace examples
