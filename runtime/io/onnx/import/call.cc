// A node's inputs and attributes.
#include "runtime/io/onnx/import/call.h"

#include "runtime/data/readers/file.h"
#include "runtime/io/onnx/import/importer.h"

namespace freshet::internal::onnx {

Graph& Call::graph() const { return importer.graph; }
Facts& Call::facts() const { return importer.facts; }

bool Call::has(std::size_t input) const {
  return input < inputs.size() && (inputs[input].stored.defined() ||
                                   inputs[input].weight != nullptr || inputs[input].sequence);
}

bool Call::gives(std::size_t output) const {
  return output < operation.outputs.size() && !operation.outputs[output].empty();
}

const Term& Call::at(std::size_t input, const Layout& layout) const {
  require(has(input) && !inputs[input].sequence, "its input {} must be an array", input);
  Term& term = inputs[input];
  if (term.stored.defined()) return term;
  const ContextGuard there(graph_of(graph()));
  graph_of(graph()).context.frame = frame;
  return term = importer.read(*term.weight, layout);
}

Term Call::like(std::size_t input) const {
  return has(input) && inputs[input].weight != nullptr ? setting(input) : at(input);
}

Terms Call::all() const {
  Terms terms;
  for (std::size_t i = 0; i < inputs.size(); ++i) terms.push_back(at(i));
  return terms;
}

Value Call::setting(std::size_t input) const {
  if (has(input) && inputs[input].weight != nullptr)
    return graph().constant(inputs[input].weight->tensor);
  return is_float(at(input).dtype()) ? stop_gradient(plain(input)) : plain(input);
}

std::optional<Tensor> Call::known(std::size_t input) const {
  return facts().tensor(setting(input));
}

std::optional<Ints> Call::numbers(std::size_t input, std::string_view attribute) const {
  if (const auto* listed = find<Ints>(attribute)) return *listed;
  if (!has(input)) return {};
  if (setting(input).shape().elements() == 0) return Ints();
  const std::optional<Tensor> tensor = known(input);
  require(tensor.has_value(), "its input \"{}\" decides a rank or an axis, so it must be constant",
          excerpt(operation.inputs[input]));
  return tensor->to_vector<std::int64_t>();
}

Sizes Call::sizes(std::size_t input, std::string_view attribute) const {
  const auto* listed = find<Ints>(attribute);
  return listed != nullptr ? Sizes(*listed) : facts().elements(plain(input));
}

Size Call::size(const Value& value) const {
  return facts().elements(reshape(cast(value, i64), {}))[0];
}

std::int64_t Call::integer(std::string_view name, std::optional<std::int64_t> otherwise) const {
  return get(name, otherwise);
}

bool Call::flag(std::string_view name, bool otherwise) const {
  return integer(name, otherwise ? 1 : 0) != 0;
}

double Call::real(std::string_view name, double otherwise) const {
  return get<double>(name, otherwise);
}

std::string_view Call::choice(std::string_view name,
                              std::initializer_list<std::string_view> choices) const {
  const auto* given = find<std::string>(name);
  if (given == nullptr) return *choices.begin();
  const auto* found = std::ranges::find(choices, *given);
  if (found == choices.end()) fail("the {} \"{}\" is not supported", name, excerpt(*given));
  return *found;
}

Ints Call::each(std::string_view name, std::size_t count, std::int64_t otherwise) const {
  constexpr std::int64_t kLargest = 1 << 24;
  Ints all = get<Ints>(name, Ints(count, otherwise));
  require(all.size() == count, "its {} must be {} numbers, not {}", name, count, all.size());
  for (const std::int64_t number : all)
    require(number >= -kLargest && number <= kLargest, "its {} cannot be {}", name, number);
  return all;
}

const std::map<std::string_view, const Translator*>& translators() {
  static const auto by_name = [] {
    std::map<std::string_view, const Translator*> all;
    for (const auto family :
         {attention_ops, control_ops, product_ops, detection_ops, elementwise_ops, indexing_ops,
          integer_ops, layout_ops, norm_ops, pooling_ops, recurrent_ops, reduction_ops,
          resampling_ops, sequence_ops, source_ops, spectral_ops}) {
      for (const Translator& each : family()) all[each.op] = &each;
    }
    return all;
  }();
  return by_name;
}

const Translator* translator_of(std::string_view op) {
  const auto found = translators().find(op);
  return found != translators().end() ? found->second : nullptr;
}

Term combined(const Terms& terms, const std::function<Value(const Values&)>& function) {
  const Layout layout = common_layout(terms);
  Values operands;
  for (const Term& term : terms) operands.push_back(term.in(layout));
  const Value result = function(operands);
  return {between_ones(result, static_cast<int>(layout.size()) - result.rank(), 0), layout};
}

Value between_ones(const Value& value, int before, int after) {
  if (before <= 0 && after <= 0) return value;
  Sizes sizes = dims(value);
  sizes.insert(sizes.begin(), std::max(before, 0), Size(1));
  sizes.insert(sizes.end(), std::max(after, 0), Size(1));
  return reshape(value, sizes);
}

}  // namespace freshet::internal::onnx
