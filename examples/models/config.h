// A JSON file of settings, such as a model's config.json. Every error names it.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <variant>

namespace examples {

/// Nested values have keys such as "rope_scaling/factor" and "architectures/0". A null is absent.
class Config {
 public:
  /// A file, or the config.json in a folder.
  static Config read(const std::string& path);
  /// `name` is what errors call it.
  Config(const std::string& json, std::string name);

  bool has(const std::string& key) const { return values_.contains(key); }
  // Without `otherwise`, an absent key is an error.
  /// A whole number from 1 to `most`.
  std::int64_t size(const std::string& key, std::optional<std::int64_t> otherwise = {},
                    std::int64_t most = 1 << 24) const;
  double number(const std::string& key, std::optional<double> otherwise = {}) const;
  bool flag(const std::string& key, std::optional<bool> otherwise = {}) const;
  std::string text(const std::string& key, std::optional<std::string> otherwise = {}) const;
  /// The keys in an object or a list; "" is the whole file.
  std::set<std::string> keys_in(const std::string& key) const;
  /// The values directly in an object or a list, by their own keys; an error unless all are
  /// numbers.
  std::map<std::string, double> numbers_in(const std::string& key) const;
  /// The same for texts.
  std::map<std::string, std::string> texts_in(const std::string& key) const;

  /// Throws unless `condition` holds.
  void require(bool condition, const std::string& cause) const;

 private:
  template <class T>
  T get(const std::string& key, std::optional<T> otherwise, const char* kind) const;
  template <class T>
  std::map<std::string, T> all_in(const std::string& key, const char* kind) const;

  std::string name_;
  std::map<std::string, std::variant<double, bool, std::string>> values_;
};

}  // namespace examples
