// One node of the model as it is imported, and the table of what imports each op.
#pragma once

#include <span>

#include "runtime/io/onnx/import/facts.h"
#include "runtime/io/onnx/import/term.h"
#include "runtime/io/onnx/model.h"

namespace freshet::internal::onnx {

class Importer;
struct Names;

struct Call {
  Importer& importer;
  const Operation& operation;
  /// With a function's references filled in.
  AttributeMap attributes;
  std::int64_t opset;
  /// What its subgraphs can see. It lasts only while the call is translated.
  const Names* names;
  /// Where its initializers are read, when an input is first asked for.
  Frame* frame;
  mutable Terms inputs;

  Graph& graph() const;
  Facts& facts() const;
  bool has(std::size_t input) const;
  bool gives(std::size_t output) const;
  /// An input that must be there, and must be an array. `layout` is for a filter's variable.
  const Term& at(std::size_t input, const Layout& layout = {}) const;
  const Term& operator[](std::size_t input) const { return at(input); }
  /// An input of which only the type matters. An initializer stays out of the graph's variables.
  Term like(std::size_t input) const;
  Terms all() const;
  Value plain(std::size_t input) const { return at(input).plain(); }
  /// An input that is a setting: no variable, even if it is an initializer, and with no gradient.
  Value setting(std::size_t input) const;
  std::optional<Tensor> known(std::size_t input) const;
  /// Integers that older opsets have as that attribute, and newer ones as that input. These must be
  /// constant; those may be computed.
  std::optional<Ints> numbers(std::size_t input, std::string_view attribute = {}) const;
  Sizes sizes(std::size_t input, std::string_view attribute = {}) const;
  /// One number of any dtype.
  Size size(const Value& value) const;

  template <class T>
  const T* find(std::string_view name) const {
    const auto found = attributes.find(name);
    if (found == attributes.end()) return nullptr;
    if (const auto* bad = std::get_if<Unsupported>(&found->second)) fail("{}", bad->why);
    require(std::holds_alternative<T>(found->second), "its {} is of the wrong type", name);
    return &std::get<T>(found->second);
  }
  /// It is an error if the attribute is not there and has no default.
  template <class T>
  T get(std::string_view name, const std::optional<T>& otherwise = {}) const {
    const T* found = find<T>(name);
    require(found != nullptr || otherwise, "it has no {}", name);
    return found != nullptr ? *found : *otherwise;
  }
  std::int64_t integer(std::string_view name, std::optional<std::int64_t> otherwise = {}) const;
  bool flag(std::string_view name, bool otherwise = false) const;
  double real(std::string_view name, double otherwise) const;
  /// One of `choices`, and by default the first.
  std::string_view choice(std::string_view name,
                          std::initializer_list<std::string_view> choices) const;
  /// One for each of `count` things.
  Ints each(std::string_view name, std::size_t count, std::int64_t otherwise) const;
};

struct Translator {
  std::string_view op;
  /// Those that it knows, with spaces between them. A node with any other is refused.
  std::string_view attributes;
  Terms (*translate)(const Call&);
};
using Translators = std::span<const Translator>;

/// Those of all the families, by op.
const std::map<std::string_view, const Translator*>& translators();
/// Null if there is none.
const Translator* translator_of(std::string_view op);

Translators attention_ops();
Translators control_ops();
Translators product_ops();
Translators detection_ops();
Translators elementwise_ops();
Translators indexing_ops();
Translators integer_ops();
Translators layout_ops();
Translators norm_ops();
Translators pooling_ops();
Translators recurrent_ops();
Translators reduction_ops();
Translators resampling_ops();
Translators sequence_ops();
Translators source_ops();
Translators spectral_ops();

/// A composite in place of what `call` gave, if it ends the spelling of one.
std::optional<Term> recognized(const Call& call, const Term& result);

/// `function` of inputs that broadcast.
Term combined(const Terms& terms, const std::function<Value(const Values&)>& function);
/// `value`, with axes of size 1 before and after its own.
Value between_ones(const Value& value, int before, int after);
/// The positions of the true elements of a vector.
Value true_positions(const Value& flags);
/// `x` with that many leading axes as one.
Value as_rows(const Value& x, int count);
/// The quotient of integers, rounded down.
Value floor_divide(const Value& a, const Value& b);
/// Layer or RMS norm over the axes from `first` to `last`, with the vectors `gamma` and `beta`,
/// which may be empty.
Term normalized(const Term& x, int first, int last, const Value& gamma, const Value& beta,
                double epsilon, bool centers);
Term softmax_along(const Term& x, int axis, bool logarithm);
Term normalized_groups(const Term& x, std::int64_t groups, double epsilon);

struct Attention {
  /// [..., count, width] each.
  Term queries;
  Term keys;
  Term values;
  std::optional<double> scale{};
  /// Bools that broadcast to the scores, if any key is hidden.
  Value seen{};
  /// If given, a bool that says whether the composite computes what the model does.
  Value fits{};

  void need(const Value& condition) { fits = fits.defined() ? fits && condition : condition; }
  /// Hides keys in place of adding `bias`, which fits if it holds only zeros and huge penalties.
  void hide(const Value& bias);
  Term result(const std::function<Term()>& spelled_out) const;
};

}  // namespace freshet::internal::onnx
