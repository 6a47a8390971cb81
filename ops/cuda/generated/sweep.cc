// Writes a fusion's code. Each thread takes one element or four, and keeps all values in registers.
#include "ops/cuda/generated/sweep.h"

#include <bit>
#include <mutex>
#include <unordered_set>

#include "core/device/cuda/current.h"
#include "core/tensor/elements.h"
#include "core/tensor/message.h"
#include "core/tensor/shapes.h"
#include "core/tensor/storage.h"

namespace freshet::internal::cuda {
namespace {

constexpr std::int64_t kThreads = 256;
constexpr int kLanes = 4;

#define FRESHET_QUOTED(text) #text
constexpr std::array kExpressions{
#define FRESHET_OP(name, arity, domain, value, ...) FRESHET_QUOTED(value),
#include "ops/defs/elementwise/elementwise_table.h"
#undef FRESHET_OP
};

std::string_view type_name(DType dtype) { return dtype == boolean ? "boolean" : to_string(dtype); }

const std::string* interned(std::string code) {
  static std::mutex mutex;
  static std::unordered_set<std::string> all;
  const std::scoped_lock lock(mutex);
  return &*all.insert(std::move(code)).first;
}

std::vector<Axis> axes_of(const Fusion& fusion) {
  const std::vector<Strides> strides = fusion.strides();
  const int last = fusion.space.rank() - 1;
  std::vector<Axis> axes =
      merged_axes(fusion.has_sums() ? fusion.space.with(last, 1) : fusion.space, strides);
  if (axes.empty()) axes.emplace_back();
  if (!fusion.has_sums()) return axes;
  Axis columns{fusion.space[last]};
  for (std::size_t k = 0; k < strides.size(); ++k) columns.strides.at(k) = strides[k][last];
  axes.insert(axes.begin(), columns);
  return axes;
}

std::string step_code(const Fusion::Step& step, std::size_t number) {
  const auto [a, b, c] = step.operands;
  std::string value = step.op ? kExpressions.at(static_cast<std::size_t>(*step.op)) : "a";
  if (step.dtype == f16 || !step.op) value = message("{}(V({}))", type_name(step.dtype), value);
  return message(
      "    Lanes<V, N> v{0};\n"
      "    EACH_LANE {{ [[maybe_unused]] const V a = v{1}.at[j], b = v{2}.at[j], c = v{3}.at[j];"
      " v{0}.at[j] = V({4}); }}\n",
      number, int{a}, int{b}, int{c}, value);
}

}  // namespace

Sweep::Sweep(Fusion fusion)
    : fusion_(std::move(fusion)),
      axes_(axes_of(fusion_)),
      has_vectors_(axes_[0].size % kLanes == 0) {
  for (const Fusion::Access& access : fusion_.loads) add_array(access, true);
  for (const Fusion::Access& access : fusion_.stores) add_array(access, false);
}

void Sweep::add_array(const Fusion::Access& access, bool is_load) {
  const std::size_t k = arrays_.size();
  bool is_dense = true;
  bool is_scalar = is_load;
  bool is_aligned = access.region.offset % kLanes == 0;
  for (std::int64_t inner = 1; const Axis& axis : axes_) {
    const std::int64_t step = axis.size > 1 ? axis.strides[k] : 0;
    is_dense = is_dense && (axis.size == 1 || step == inner);
    is_scalar = is_scalar && step == 0;
    is_aligned = is_aligned && (&axis == axes_.data() || step % kLanes == 0);
    inner *= axis.size;
  }
  const Walk walk = is_scalar ? Walk::scalar : is_dense ? Walk::dense : Walk::strided;
  arrays_.push_back({access, is_load, access.sums ? Walk::summed : walk});
  sums_ += access.sums ? 1 : 0;
  has_vectors_ = has_vectors_ && (takes_vectors(k) ? is_aligned : is_load || access.sums);
}

bool Sweep::takes_vectors(std::size_t array) const {
  return stride(array, 0) == 1 && arrays_[array].walk != Walk::summed;
}

bool Sweep::may_overwrite(std::size_t input, std::size_t output) const {
  return std::ranges::all_of(arrays_, [&](const Array& array) {
    return array.access.tensor != (array.is_load ? input : output) ||
           (array.access.region.offset == 0 &&
            (array.walk == Walk::dense || fusion_.space.elements() == 1));
  });
}

std::string Sweep::declare_fields() const {
  std::string text;
  for (std::size_t k = 0; k < arrays_.size(); ++k) {
    text += message("  Ptr<{}{}> at{};\n", arrays_[k].is_load ? "const " : "",
                    type_name(arrays_[k].access.dtype), k);
    if (arrays_[k].walk == Walk::scalar) text += message("  double number{};\n", k);
    for (std::size_t axis = 0; arrays_[k].walk == Walk::strided && axis < axes_.size(); ++axis) {
      if (stride(k, axis) != 0) text += message("  Word step{}_{};\n", k, axis);
    }
  }
  for (std::size_t axis = 0; axis + 1 < axes_.size(); ++axis)
    text += message("  Word size{};\n", axis);
  return text + (sums_ > 0 ? message("  Summing<V, N, {}> summing;\n", sums_) : "  Word count;\n");
}

std::string Sweep::address(std::size_t array) const {
  std::string text = message("at{}", array);
  if (arrays_[array].walk == Walk::dense) return text + " + Word(i) * N";
  text += " + (Word(0)";
  for (std::size_t axis = 0; axis < axes_.size(); ++axis) {
    if (stride(array, axis) != 0)
      text += message(" + p{0} * step{1}_{0}{2}", axis, array, axis == 0 ? " * N" : "");
  }
  return text + ")";
}

std::string Sweep::load(std::size_t array) const {
  if (arrays_[array].walk == Walk::scalar)
    return message("repeat<V, N>(at{0} ? V(*at{0}) : V(number{0}))", array);
  if (stride(array, 0) == 0) return message("repeat<V, N>(V(*({})))", address(array));
  if (takes_vectors(array)) return message("load<V, N>({})", address(array));
  return message("load<V, N>({}, step{}_0)", address(array), array);
}

// All loads come before all stores, so that a result may take the place of any dense input.
std::string Sweep::body() const {
  std::string text;
  for (std::size_t axis = sums_ > 0 ? 1 : 0; axis < axes_.size(); ++axis) {
    text += message(axis + 1 < axes_.size() ? "    [[maybe_unused]] const Word p{0} = rest % "
                                              "Index(size{0}); rest /= Index(size{0});\n"
                                            : "    [[maybe_unused]] const Word p{0} = rest;\n",
                    axis);
  }
  std::size_t values = 0;
  for (; values < fusion_.loads.size(); ++values)
    text += message("    const Lanes<V, N> v{} = {};\n", values, load(values));
  for (const Fusion::Step& step : fusion_.steps) text += step_code(step, values++);
  for (std::size_t k = fusion_.loads.size(), sum = 0; k < arrays_.size(); ++k) {
    const int value = arrays_[k].access.value;
    text += arrays_[k].walk == Walk::summed
                ? message("    EACH_LANE sums[{}].at[j] += v{}.at[j];\n", sum++, value)
                : message("    store({}, v{});\n", address(k), value);
  }
  return text;
}

std::string Sweep::code(int lanes) const {
  const bool is_small = fusion_.space.elements() < (std::int64_t{1} << 31U);
  std::string text = message(
      "  using V = {};\n  using Index = {};\n  static constexpr int N = {};\n{}"
      "  __forceinline__ void run(unsigned block) const {{\n",
      fusion_.dtype, is_small ? "unsigned" : "Word", lanes, declare_fields());
  if (sums_ == 0) {
    return text +
           "    const Index i = Index(block) * 256 + threadIdx.x;\n"
           "    if (i >= count) return;\n"
           "    Index rest = i;\n" +
           body() + "  }\n";
  }
  text += message(
      "    Lanes<V, N> sums[{0}] = {{}};\n"
      "    const Word p0 = summing.own_lanes(block);\n"
      "    for (Word row = summing.part(block) * summing.down() + summing.own_row();\n"
      "         row < summing.rows && p0 < size0; row += summing.parts * summing.down()) {{\n"
      "    [[maybe_unused]] const Word i = row * size0 + p0;\n"
      "    Index rest = row;\n"
      "{1}    }}\n"
      "    V totals[{0}];\n"
      "    const Word column = summing.finish(block, sums, totals);\n"
      "    if (column < 0) return;\n",
      sums_, body());
  for (std::size_t k = 0, sum = 0; k < arrays_.size(); ++k) {
    if (arrays_[k].walk == Walk::summed)
      text += message("    at{}[column] = {}(totals[{}]);\n", k, type_name(arrays_[k].access.dtype),
                      sum++);
  }
  return text + "  }\n";
}

void Sweep::add_summing(const KernelContext& c, int lanes, Job& job) const {
  constexpr std::int64_t kWarp = 32;
  constexpr std::int64_t kFewestRows = 8;  // of each thread
  constexpr std::int64_t kEnoughBlocks = 1024;
  const std::int64_t columns = axes_[0].size;
  const std::int64_t rows = fusion_.space.elements() / columns;
  const auto across =
      static_cast<std::int64_t>(std::bit_ceil<std::uint64_t>(std::min(columns / lanes, kWarp)));
  const std::int64_t tiles = ceil_div(columns / lanes, across);
  const std::int64_t parts = std::max<std::int64_t>(
      std::min(kEnoughBlocks / tiles, rows / (kFewestRows * kThreads / across)), 1);
  job.scratch.resize(2);
  if (parts > 1)
    job.scratch = {c.allocate(fusion_.dtype, {sums_, parts, columns}), zeroed(c, tiles * 4)};
  job.fields.insert(job.fields.end(), {rows, columns, across, parts});
  for (const Tensor& each : job.scratch)
    job.fields.push_back(reinterpret_cast<std::int64_t>(raw<void>(each)));
  job.blocks = tiles * parts;
}

Job Sweep::bind(const KernelContext& c, std::span<const Tensor* const> inputs,
                std::span<const Tensor> outputs) const {
  Job job;
  job.fields.reserve(4 * arrays_.size());
  bool is_wide = has_vectors_;
  for (std::size_t k = 0; k < arrays_.size(); ++k) {
    const auto& [access, is_load, walk] = arrays_[k];
    const Tensor& tensor = is_load ? *inputs[access.tensor] : outputs[access.tensor];
    const auto item = static_cast<std::int64_t>(size_of(access.dtype));
    const auto start = reinterpret_cast<std::int64_t>(address_of(c, tensor));
    job.fields.push_back(start + (access.region.offset * item));
    is_wide =
        is_wide && (!takes_vectors(k) || start % std::min<std::int64_t>(kLanes * item, 16) == 0);
    if (walk == Walk::scalar) {
      double number = 0;
      if (start == 0) converter(tensor.dtype(), f64)(raw<void>(tensor), &number, 1);
      job.fields.push_back(std::bit_cast<std::int64_t>(number));
    }
    for (std::size_t axis = 0; walk == Walk::strided && axis < axes_.size(); ++axis) {
      if (stride(k, axis) != 0) job.fields.push_back(stride(k, axis));
    }
  }
  const int lanes = is_wide ? kLanes : 1;
  for (std::size_t axis = 0; axis + 1 < axes_.size(); ++axis)
    job.fields.push_back(axes_[axis].size / (axis == 0 ? lanes : 1));
  if (sums_ > 0) {
    add_summing(c, lanes, job);
  } else {
    job.blocks = ceil_div(job.fields.emplace_back(fusion_.space.elements() / lanes), kThreads);
  }
  std::atomic<const std::string*>& known = codes_[is_wide ? 1 : 0];
  if (known == nullptr) known = interned(code(lanes));
  job.code = known;
  return job;
}

}  // namespace freshet::internal::cuda
