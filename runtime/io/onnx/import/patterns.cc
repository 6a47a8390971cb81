// Finds the composites that exporters spell out. Each is recognized at its last node, by looking
// back; the nodes that were built for its parts are then left with no users.
#include <algorithm>
#include <cmath>
#include <numbers>

#include "runtime/io/onnx/import/importer.h"

namespace freshet::internal::onnx {
namespace {

const Call* made_by(const Term& term, std::string_view op) {
  return term.origin != nullptr && term.origin->operation.op == op ? term.origin : nullptr;
}

bool is_same(const Term& a, const Term& b) {
  return port_of(a.stored) == port_of(b.stored) && a.layout == b.layout;
}

/// Its value, if it is one constant number.
std::optional<double> number_in(const Call& call, std::size_t input) {
  if (call[input].rank() > 1) return {};
  const std::optional<Tensor> tensor = call.facts().tensor(call[input].stored);
  return tensor && tensor->size() == 1 ? std::optional(tensor->item<double>()) : std::nullopt;
}

/// What `term` is where `x` is `at`, if it is a short and smooth formula of `x` alone; else NaN.
double formula(const Call& call, const Term& x, double at, int depth) {
  using Function = double (*)(double, double);
  static const std::map<std::string_view, Function> functions{
      {"Add", [](double a, double b) { return a + b; }},
      {"Mul", [](double a, double b) { return a * b; }},
      {"Div", [](double a, double b) { return a / b; }},
      {"Pow", [](double a, double b) { return std::pow(a, b); }},
      {"Erf", [](double a, double) { return std::erf(a); }},
      {"Tanh", [](double a, double) { return std::tanh(a); }},
      {"Sigmoid", [](double a, double) { return 1 / (1 + std::exp(-a)); }}};
  const auto function = functions.find(call.operation.op);
  if (depth == 0 || function == functions.end() || call.inputs.size() > 2) return NAN;
  std::array<double, 2> operands{};
  for (std::size_t i = 0; i < call.inputs.size(); ++i) {
    const std::optional<double> number = is_same(call[i], x) ? at : number_in(call, i);
    if (!number && call[i].origin == nullptr) return NAN;
    operands.at(i) = number ? *number : formula(*call[i].origin, x, at, depth - 1);
    if (std::isnan(operands.at(i))) return NAN;
  }
  return function->second(operands[0], operands[1]);
}

/// GELU and SiLU have many spellings, so they are known by their values.
std::optional<Term> activation(const Call& product) {
  struct Gate {
    double (*at)(double);
    Value (*apply)(const Value&);
  };
  static constexpr std::array<Gate, 3> kGates{
      {{[](double x) { return (1 + std::erf(x / std::numbers::sqrt2)) / 2; },
        [](const Value& x) { return gelu(x); }},
       {[](double x) {
          return (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * x * (1 + 0.044715 * x * x))) / 2;
        },
        [](const Value& x) { return gelu(x, Gelu::tanh); }},
       {[](double x) { return 1 / (1 + std::exp(-x)); }, [](const Value& x) { return silu(x); }}}};
  Terms candidates = product.all();
  for (const Term& factor : product.all()) {
    if (const Call* inner = made_by(factor, "Mul"))
      candidates.insert(candidates.end(), {(*inner)[0], (*inner)[1]});
  }
  for (const Term& x : candidates) {
    for (const Gate& gate : kGates) {
      const auto agrees = [&](double at) {
        return std::abs(formula(product, x, at, 10) - (at * gate.at(at))) < 1e-6;
      };
      if (is_float(x.dtype()) && x.rank() > 0 &&
          std::ranges::all_of(std::array{0.7, -1.1, 1.9, -2.3, 0.2, -0.4, 2.9, -3.7, 5.3}, agrees))
        return x.with(gate.apply(x.stored));
    }
  }
  return {};
}

/// The one axis that `op` reduces and keeps, if it gives `result`.
std::optional<int> reduced_axis(const Term& result, std::string_view op = "ReduceMean") {
  const Call* call = made_by(result, op);
  if (call == nullptr || !call->flag("keepdims", true)) return {};
  const Ints axes = call->numbers(1, "axes").value_or(Ints());
  return axes.size() == 1 ? std::optional(result.axis(axes[0])) : std::nullopt;
}

/// `exp(x)` over its sum, or `x` less the logarithm of that sum.
std::optional<Term> softmax_ending_in(const Call& last, bool logarithm) {
  if (logarithm && made_by(last[1], "Log") == nullptr) return {};
  const Term& total = logarithm ? (*last[1].origin)[0] : last[1];
  const std::optional<int> axis = reduced_axis(total, "ReduceSum");
  const Call* power = axis ? made_by((*total.origin)[0], "Exp") : nullptr;
  if (power == nullptr || !is_same(last[0], logarithm ? (*power)[0] : (*total.origin)[0]))
    return {};
  return softmax_along((*power)[0], *axis, logarithm);
}

struct Norming {
  Term x;
  int axis;
  double epsilon;
  bool centers = false;
  Value gamma{};
  Value beta{};
};

/// `x` over the root of its mean square, where `x` may have had its mean taken off.
std::optional<Norming> unit_norm(const Term& x, const Term& root) {
  const Call* sum = made_by(root, "Sqrt") != nullptr ? made_by((*root.origin)[0], "Add") : nullptr;
  if (sum == nullptr) return {};
  const std::optional<double> epsilon = number_in(*sum, 1);
  const std::optional<int> axis = reduced_axis((*sum)[0]);
  if (!epsilon || !axis || x.rank() != (*sum)[0].rank() || x.shape()[*axis] <= 0) return {};
  const Term& squares = (*(*sum)[0].origin)[0];
  const Call* square = squares.origin;
  const bool is_square =
      (made_by(squares, "Pow") != nullptr && number_in(*square, 1) == 2) ||
      (made_by(squares, "Mul") != nullptr && is_same((*square)[0], (*square)[1]));
  if (!is_square) return {};
  const auto uncentered = [&](const Term& term) -> const Term* {
    const Call* less = made_by(term, "Sub");
    return less != nullptr && reduced_axis((*less)[1]) == axis &&
                   is_same((*(*less)[1].origin)[0], (*less)[0])
               ? &(*less)[0]
               : nullptr;
  };
  const Term* first = uncentered(x);
  const Term* second = uncentered((*square)[0]);
  if (first != nullptr && second != nullptr && is_same(*first, *second))
    return Norming{*first, *axis, *epsilon, true};
  return is_same(x, (*square)[0]) ? std::optional(Norming{x, *axis, *epsilon}) : std::nullopt;
}

/// A unit norm, and then up to `steps` of scaling and shifting along its axis.
std::optional<Norming> norm_ending_in(const Call& call, int steps) {
  const std::string& op = call.operation.op;
  if (op == "Div") return unit_norm(call[0], call[1]);
  if (op != "Mul" && op != "Add") return {};
  for (const std::size_t side : {0, 1}) {
    const Term& other = call[1 - side];
    if (op == "Mul" && made_by(other, "Reciprocal") != nullptr)
      return unit_norm(call[side], (*other.origin)[0]);
    if (op == "Mul" && made_by(other, "Div") != nullptr && number_in(*other.origin, 0) == 1)
      return unit_norm(call[side], (*other.origin)[1]);
    if (steps == 0 || call[side].origin == nullptr) continue;
    std::optional<Norming> norm = norm_ending_in(*call[side].origin, steps - 1);
    if (!norm || norm->beta.defined() || (op == "Mul" && norm->gamma.defined())) continue;
    const std::int64_t width = norm->x.shape()[norm->axis];
    const int own = norm->axis - norm->x.rank() + other.rank();
    if (own < 0 || other.rank() > norm->x.rank() || other.shape()[own] != width ||
        other.shape().elements() != width)
      continue;
    (op == "Mul" ? norm->gamma : norm->beta) = reshape(other.stored, {width});
    return norm;
  }
  return {};
}

/// PyTorch writes it as the instance norm of [batch, groups, the rest].
std::optional<Term> group_norm(const Call& last) {
  const Call* norm = made_by(last[0], "InstanceNormalization");
  const Call* first = norm != nullptr ? made_by((*norm)[0], "Reshape") : nullptr;
  if (first == nullptr || last[0].rank() != 3) return {};
  const Term& x = (*first)[0];
  const Sizes grouped = first->sizes(1);
  const std::int64_t groups = last[0].shape()[1];
  if (x.rank() < 3 || groups <= 0 || x.shape()[1] % groups != 0 ||
      !(is_number(grouped[0], 0) || same_size(grouped[0], x.dims()[0])) ||
      !same_sizes(last.sizes(1), x.dims()))
    return {};
  const auto is_all = [&](std::size_t input, double number) {
    const std::optional<Tensor> tensor = norm->known(input);
    return tensor && !(last.importer.is_traced && (*norm)[input].is_learned) &&
           std::ranges::count(tensor->to_vector<double>(), number) == groups;
  };
  if (!is_all(1, 1) || !is_all(2, 0)) return {};
  return normalized_groups(x, groups, norm->real("epsilon", 1e-5));
}

/// If `term` is a multiple of another: that input of its origin. `scale` takes the factor.
std::optional<std::size_t> unscaled(const Term& term, double& scale) {
  const bool divides = made_by(term, "Div") != nullptr;
  if (!divides && made_by(term, "Mul") == nullptr) return {};
  const std::optional<double> second = number_in(*term.origin, 1);
  const std::optional<double> factor = second || divides ? second : number_in(*term.origin, 0);
  if (!factor || !std::isnormal(*factor)) return {};
  scale *= divides ? 1 / *factor : *factor;
  return second ? 0 : 1;
}

Term without_factor(const Term& term, double& scale) {
  const std::optional<std::size_t> input = unscaled(term, scale);
  return input ? (*term.origin)[*input] : term;
}

/// PyTorch's newer exporter joins the leading axes of the keys to transpose them.
Term keys_in(const Term& transposed) {
  const Call* last = made_by(transposed, "Reshape");
  const Call* swap = last != nullptr ? made_by((*last)[0], "Transpose") : nullptr;
  const Call* first = swap != nullptr ? made_by((*swap)[0], "Reshape") : nullptr;
  if (first != nullptr && (*first)[0].rank() == 4 &&
      swap->get<Ints>("perm", Ints()) == Ints{0, 2, 1}) {
    const Sizes sizes = (*first)[0].dims();
    const Sizes joined = first->sizes(1);
    if (same_size(joined[1], sizes[2]) && same_size(joined[2], sizes[3]) &&
        same_sizes(last->sizes(1), {sizes[0], sizes[1], sizes[3], sizes[2]}))
      return (*first)[0];
  }
  std::vector<int> order = plain_layout(transposed.rank());
  std::swap(order[order.size() - 2], order.back());
  return transposed.transposed(order);
}

/// The calls from the product of queries and keys to the weights, each with the input that the one
/// before it gives.
struct Scoring {
  std::vector<std::pair<const Call*, std::size_t>> steps;
  /// What is added to the scores, or the condition and the filling of a `Where`.
  std::vector<std::pair<Term, Term>> masks;
  double scale = 1;

  /// Gives the product.
  const Call* follow(const Term& scores, int depth) {
    const Call* call = scores.origin;
    if (call == nullptr || depth == 0) return nullptr;
    if (made_by(scores, "MatMul") != nullptr) return call;
    const Scoring before = *this;
    const auto through = [&](std::size_t input) {
      steps.emplace_back(call, input);
      const Call* product = follow((*call)[input], depth - 1);
      if (product == nullptr) *this = before;
      return product;
    };
    if (const std::optional<std::size_t> input = unscaled(scores, scale)) return through(*input);
    const std::size_t first = made_by(scores, "Where") != nullptr ? 1 : 0;
    if ((first == 0 && made_by(scores, "Add") == nullptr) || scale != 1) return nullptr;
    for (const std::size_t side : {0, 1}) {
      const Term& other = (*call)[first + 1 - side];
      if (other.is_learned || (first == 1 && !(number_in(*call, 2 - side) < 0))) continue;
      const Term& condition = (*call)[0];
      masks.emplace_back(first == 0  ? Term()
                         : side == 0 ? condition
                                     : condition.with(!condition.stored),
                         other);
      if (const Call* product = through(first + side)) return product;
    }
    return nullptr;
  }
};

std::optional<Term> attention(const Call& last) {
  const Call* softmax = last[0].origin;
  // A guard gives zeros for the rows that see nothing. It knows them by their NaNs, or beforehand.
  const Call* guard = made_by(last[0], "Where");
  if (guard != nullptr && number_in(*guard, 1) != 0) return {};
  if (guard != nullptr) softmax = (*guard)[2].origin;
  const Call* test = guard != nullptr ? made_by((*guard)[0], "IsNaN") : nullptr;
  if (test != nullptr && !is_same((*test)[0], (*guard)[2])) return {};
  const int rank = last[0].rank();
  if (softmax == nullptr || softmax->operation.op != "Softmax" || rank < 3 ||
      last[0].axis(softmax->integer("axis", softmax->opset < 13 ? 1 : -1)) != rank - 1)
    return {};
  Scoring scoring;
  const Call* product = scoring.follow((*softmax)[0], 5);
  if (product == nullptr || (*product)[0].rank() != rank || (*product)[1].rank() != rank ||
      last[1].rank() != rank)
    return {};
  double factor = 1;
  Attention found{without_factor((*product)[0], factor),
                  keys_in(without_factor((*product)[1], factor)), last[1]};
  found.scale = factor * scoring.scale;
  for (const auto& [condition, added] : scoring.masks)
    found.hide(condition.stored.defined() ? select(condition.plain(), 0, added.plain())
                                          : added.plain());
  if (guard != nullptr && test == nullptr) found.need(sum((*guard)[0].stored) == 0);
  return found.result([&] {
    Importer& importer = last.importer;
    // The scaled operands lie outside the branch, where every run would compute them. In 16 bits
    // they are needed all the same, for their rounding.
    Term term = size_of(found.queries.dtype()) == 2
                    ? importer.again(*product, 0, (*product)[0])
                    : Term(matmul(found.queries.plain() * factor, found.keys.plain(),
                                  {.transpose_b = true}));
    for (std::size_t i = scoring.steps.size(); i-- > 0;)
      term = importer.again(*scoring.steps[i].first, scoring.steps[i].second, term);
    term = importer.again(*softmax, 0, term);
    if (test != nullptr) term.stored = select(is_nan(term.stored), 0, term.stored);
    if (test == nullptr && guard != nullptr) term = importer.again(*guard, 2, term);
    return importer.again(last, 0, term);
  });
}

}  // namespace

std::optional<Term> recognized(const Call& call, const Term& result) try {
  const std::string& op = call.operation.op;
  if (!is_float(result.dtype())) return {};
  std::optional<Term> found;
  if (op == "MatMul") found = attention(call);
  if (op == "Reshape") found = group_norm(call);
  if (op == "Mul") found = activation(call);
  if (op == "Div" || op == "Sub") found = softmax_ending_in(call, op == "Sub");
  if (const std::optional<Norming> n = norm_ending_in(call, 2))
    found = normalized(n->x, n->axis, n->axis, n->gamma, n->beta, n->epsilon, n->centers);
  return found && compatible(found->shape(), result.shape()) ? found : std::nullopt;
} catch (const Error&) {
  return {};  // the composite does not take these types, but its parts did
}

}  // namespace freshet::internal::onnx
