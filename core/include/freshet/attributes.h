// The attributes of a node: a value that can be compared, hashed, printed and read back.
#pragma once

#include <freshet/shape.h>

#include <any>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <typeinfo>
#include <vector>

/// Lists a struct's fields, inside it. They may be numbers, enums, strings, Shapes, other such
/// structs, and optionals, pairs, arrays and vectors of those.
#define FRESHET_FIELDS(...)                                     \
  static constexpr std::string_view kFieldNames = #__VA_ARGS__; \
  auto fields() { return std::tie(__VA_ARGS__); }

namespace freshet {
namespace internal {

/// Writes values as text such as `{axes=[0, 1], keep_dims=false}`, or reads them from it.
class Archive {
 public:
  Archive() = default;
  explicit Archive(std::string_view text) : rest_(text) {}
  /// What was written. When reading, it is an error if anything is left.
  std::string finish();

  /// Writes `word` if `is_there`, or passes over it if it comes next. Gives whether it did.
  bool maybe(std::string_view word, bool is_there);
  void expect(std::string_view word);
  /// The label of the first of `names`, which it takes off that list.
  void label(std::string_view& names);
  /// One of `names`, which have spaces between them; or a number if there are none.
  void choice(std::int64_t& index, std::string_view names);
  void number(double& value);
  void text(std::string& value);

 private:
  std::string written_;
  std::optional<std::string_view> rest_;
};

template <class Fields, class Owner>
Owner owner_of(Fields (Owner::*)());
/// A base's list would leave out the fields that a struct adds.
template <class T>
concept ListsFields =
    requires { T::kFieldNames; } && std::is_same_v<decltype(owner_of(&T::fields)), T>;

template <class T>
constexpr bool kIsData = !std::is_const_v<T> && (std::is_arithmetic_v<T> || std::is_enum_v<T> ||
                                                 std::is_same_v<T, std::string> ||
                                                 std::is_same_v<T, Shape> || ListsFields<T>);
template <class T>
constexpr bool kIsData<std::vector<T>> = kIsData<T> && std::is_default_constructible_v<T>;
template <class T>
constexpr bool kIsData<std::optional<T>> = kIsData<std::vector<T>>;
template <class T, std::size_t N>
constexpr bool kIsData<std::array<T, N>> = kIsData<T>;
template <class A, class B>
constexpr bool kIsData<std::pair<A, B>> = kIsData<A> && kIsData<B>;

/// Writes or reads `value`. An enum has names if there is a `names_of` for it.
template <class T>
void transfer(Archive& archive, T& value) {
  static_assert(kIsData<T>, "FRESHET_FIELDS cannot list a field of this type");
  if constexpr (std::is_floating_point_v<T>) {
    double number = value;
    archive.number(number);
    value = static_cast<T>(number);
  } else if constexpr (std::is_integral_v<T> || std::is_enum_v<T>) {
    std::string_view names = std::is_same_v<T, bool> ? "false true" : "";  // NOLINT(misc-const-*)
    if constexpr (requires { names_of(value); }) names = names_of(value);
    auto index = static_cast<std::int64_t>(value);
    archive.choice(index, names);
    value = static_cast<T>(index);
  } else if constexpr (std::is_same_v<T, std::string>) {
    archive.text(value);
  } else if constexpr (std::is_same_v<T, Shape>) {
    std::vector<std::int64_t> sizes(value.begin(), value.end());
    transfer(archive, sizes);
    value = sizes;
  } else if constexpr (ListsFields<T>) {
    std::string_view names = T::kFieldNames;
    archive.expect("{");
    std::apply([&](auto&... field) { ((archive.label(names), transfer(archive, field)), ...); },
               value.fields());
    archive.expect("}");
  } else if constexpr (requires { value.has_value(); }) {
    if (archive.maybe("null", !value)) return value.reset();
    transfer(archive, value ? *value : value.emplace());
  } else if constexpr (requires { value.clear(); }) {
    archive.expect("[");
    T items;
    for (std::size_t i = 0; !archive.maybe("]", i == value.size()); ++i) {
      archive.expect(i > 0 ? ", " : "");
      auto item = i < value.size() ? value[i] : typename T::value_type();
      transfer(archive, item);
      items.push_back(std::move(item));
    }
    value = std::move(items);
  } else {
    const char* before = "[";
    std::apply(
        [&](auto&... item) {
          ((archive.expect(before), before = ", ", transfer(archive, item)), ...);
        },
        value);
    archive.expect("]");
  }
}

}  // namespace internal

/// Any value, immutable and cheap to copy. It is *data* if FRESHET_FIELDS could list it. Anything
/// else, such as a function, prints as `?` or by its `to_string`, equals only its own copies, and
/// cannot be read back.
class Attributes {
 public:
  Attributes() = default;
  template <class T>
    requires(!std::is_same_v<T, Attributes>)
  Attributes(T value) : held_(std::make_shared<const Holder<T>>(std::move(value))) {}

  bool has_value() const { return held_ != nullptr; }
  bool is_data() const { return has_value() && held_->transfer != nullptr; }
  /// It is an error if it holds another type.
  template <class T>
  const T& get() const {
    if (holds(typeid(T))) return static_cast<const Holder<T>&>(*held_).value;
    if (holds(typeid(std::any)))
      return std::any_cast<const T&>(static_cast<const Holder<std::any>&>(*held_).value);
    wrong_type();
  }

  /// `std::any_cast` would compile, and then throw.
  operator std::any() const = delete;

  std::string text() const;
  /// Attributes of this one's type, from the `text` of such.
  Attributes parse(std::string_view text) const;
  std::size_t hash() const;
  bool operator==(const Attributes& other) const;
  /// What it shares with its copies alone.
  const void* identity() const { return held_.get(); }

 private:
  struct Held {
    const std::type_info& type;
    /// Passes a copy of the value through the archive, and gives that. It is null unless it is
    /// data.
    Attributes (*transfer)(const Held&, internal::Archive&) = nullptr;
    std::string (*describe)(const Held&) = nullptr;
  };
  template <class T>
  struct Holder : Held {
    explicit Holder(T given) : Held{typeid(T)}, value(std::move(given)) {
      if constexpr (internal::kIsData<T>) {
        transfer = [](const Held& held, internal::Archive& archive) {
          T copy = static_cast<const Holder&>(held).value;
          internal::transfer(archive, copy);
          return Attributes(std::move(copy));
        };
      } else if constexpr (requires { std::string(to_string(value)); }) {
        describe = [](const Held& held) {
          return std::string(to_string(static_cast<const Holder&>(held).value));
        };
      }
    }
    T value;
  };

  bool holds(const std::type_info& type) const { return has_value() && held_->type == type; }

  [[noreturn]] static void wrong_type();

  std::shared_ptr<const Held> held_;
};

}  // namespace freshet
