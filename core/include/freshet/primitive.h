// The record that defines an op. The library's primitives and users' own are written alike.
#pragma once

#include <freshet/attributes.h>
#include <freshet/tensor.h>
#include <freshet/value.h>

#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace freshet {

/// What is known of a value before it is computed.
struct Type {
  DType dtype = f32;
  Shape shape{};
  /// Above zero only for the lists that frames save, which the fields above then describe an item
  /// of.
  int list_depth = 0;

  friend bool operator==(const Type&, const Type&) = default;
};
using Types = std::vector<Type>;

/// "f32[32, ?]".
std::string to_string(const Type& type);

/// One use of a primitive, as its rules see it.
struct Signature {
  const Attributes& attributes;
  Types inputs{};
  /// Empty in the shape rule, whose job it is to say.
  Types outputs{};
  /// How many threads a kernel will have.
  int threads = 1;

  template <class T>
  const T& get() const {
    return attributes.get<T>();
  }
  const Shape& shape(std::size_t input) const { return inputs.at(input).shape; }
  DType dtype(std::size_t input) const { return inputs.at(input).dtype; }
};

/// What a composite's decomposition is given.
struct Forward {
  const Attributes& attributes;
  Values inputs{};

  template <class T>
  const T& get() const {
    return attributes.get<T>();
  }
};

/// What a gradient rule is given.
struct Backward {
  const Attributes& attributes;
  Values inputs{};
  Values outputs{};
  /// The gradient of each float output; zeros for one that nothing used.
  Values gradients{};

  template <class T>
  const T& get() const {
    return attributes.get<T>();
  }
};

/// How a value is divided among the replicas of a mirrored session.
struct Sharding {
  /// Each replica has all of it.
  static constexpr int kWhole = -1;
  /// It is the sum of what the replicas have.
  static constexpr int kPartial = -2;

  /// One of those, or the axis along which each replica has its share of the batch.
  int axis = kWhole;
  /// That axis is [outer, batch, inner] flattened, as after a reshape.
  std::int64_t outer = 1;
  std::int64_t batch = 0;
  std::int64_t inner = 1;

  bool is_split() const { return axis >= 0; }
  bool is_partial() const { return axis == kPartial; }
  std::int64_t size() const { return outer * batch * inner; }
  /// The same split along another axis; or whole, or partial.
  Sharding on(int other) const {
    return other < 0 ? Sharding{other} : Sharding{other, outer, batch, inner};
  }
  friend bool operator==(const Sharding&, const Sharding&) = default;
  FRESHET_FIELDS(axis, outer, batch, inner)
};
using Shardings = std::vector<Sharding>;

/// One replica's rows of the batch.
struct Shard {
  std::int64_t first;
  std::int64_t count;
  FRESHET_FIELDS(first, count)
};

/// How each replica runs an op on what it has: the shardings that it needs of the inputs, and
/// those that it gives the outputs.
struct OpSharding {
  Shardings inputs;
  Shardings outputs;
  /// A replica's attributes, if they are not the node's.
  std::function<Attributes(Shard)> attributes{};
};

/// What a sharding rule is given: the types of the whole batch, and the inputs' shardings.
struct Splits : Signature {
  Shardings shardings{};
  /// An input that is split or partial, and that the rule should leave so if it can.
  std::size_t kept = 0;

  const Sharding& sharding() const { return shardings[kept]; }
  /// Shards along these axes, or Sharding's constants; none unless that leaves the kept input as it
  /// is. Inputs that are not listed are whole.
  std::optional<OpSharding> along(const std::vector<int>& input_axes,
                                  const std::vector<int>& output_axes) const;
};
using ShardingRule = std::optional<OpSharding>(const Splits&);

namespace internal {
class Device;
class ThreadPool;

/// All that a kernel is given.
struct KernelCall {
  std::span<const Tensor* const> inputs;
  std::span<Tensor> outputs;
  Device* device;
  ThreadPool* pool;
  /// Gives why a long kernel should give up, or null. It may be null itself.
  const std::function<const char*()>* reason_to_stop;
  /// Whether the kernel is a user's.
  bool is_checked;
};
}  // namespace internal

/// A kernel's inputs, its outputs (allocated, not initialized), memory and threads.
class KernelContext {
 public:
  explicit KernelContext(const internal::KernelCall& call) : call_(call) {}
  const internal::KernelCall& call() const { return call_; }

  const Tensor& input_tensor(std::size_t i) const {
    if (i >= call_.inputs.size()) no_such_tensor(i, false);
    return *call_.inputs[i];
  }
  /// Only a kernel with `Traits::makes_outputs` assigns to this.
  Tensor& output_tensor(std::size_t i) const {
    if (i >= call_.outputs.size()) no_such_tensor(i, true);
    return call_.outputs[i];
  }
  /// It is an error if `T` is not the tensor's element type. `void` and `std::byte` go with any.
  template <class T>
  const T* input(std::size_t i) const {
    return elements<T>(input_tensor(i), i, false);
  }
  template <class T>
  T* output(std::size_t i) const {
    return elements<T>(output_tensor(i), i, true);
  }

  /// In a CUDA kernel, the `cudaStream_t` to enqueue on. Its device is the current one.
  void* stream() const;
  /// An uninitialized tensor from the device's pool.
  Tensor allocate(DType dtype, const Shape& shape) const;
  /// Throws if the run has been cancelled, is overdue or has failed. A long kernel should call it.
  void check_limits() const;
  /// Calls `body(first, last)` on pieces of [0, count), each of about `grain` or more, in parallel.
  template <class F>
  void parallel_for(std::int64_t count, std::int64_t grain, const F& body) const {
    if (count > grain) {
      split(count, grain, std::cref(body));
    } else if (count > 0) {
      body(std::int64_t{0}, count);
    }
  }

 private:
  template <class T>
  T* elements(const Tensor& tensor, std::size_t i, bool is_output) const {
    if (call_.is_checked) {
      if constexpr (Element<std::remove_cv_t<T>>) {
        check_dtype(tensor, i, is_output, dtype_of<std::remove_cv_t<T>>(), sizeof(T));
      } else if constexpr (!std::is_void_v<T>) {
        check_dtype(tensor, i, is_output, DType::none, sizeof(T));
      }
    }
    return static_cast<T*>(tensor.data_);
  }
  [[noreturn]] void no_such_tensor(std::size_t i, bool is_output) const;
  /// `dtype` is `none` for a type that is known only by its size.
  static void check_dtype(const Tensor& tensor, std::size_t i, bool is_output, DType dtype,
                          std::size_t size);
  void split(std::int64_t count, std::int64_t grain,
             const std::function<void(std::int64_t, std::int64_t)>& body) const;

  internal::KernelCall call_;
};

/// Computes one op for fixed shapes. Several threads may call it at once.
using Kernel = std::function<void(const KernelContext&)>;

struct Traits {
  /// Its outputs are constant as far as gradients go. Without this, a missing rule is an error.
  bool no_gradient = false;
  /// Output 0 may share the memory of one of this many leading inputs, if it has the same type.
  int in_place = 0;
  /// Its kernel neither throws nor allocates, so it may update a variable as a run commits.
  bool infallible = false;
  /// Its kernel assigns the output tensors itself, as views or with sizes that depend on data.
  bool makes_outputs = false;
  /// It gives input 0 unchanged whenever the output has the same type.
  bool keeps_same_type = false;
  /// Calling it has an effect, so it is never skipped for being empty, nor recomputed.
  bool stateful = false;
  /// Its kernel looks only at its inputs' shapes, so they may stay on any device.
  bool reads_no_data = false;
  /// Its CUDA kernel takes scalars that are in host memory as they are, without a copy.
  bool takes_host_scalars = false;
  /// It has no effect, and no values make it fail. Planning may then move, merge or drop it.
  bool pure = false;
  /// Under mixed precision, 16-bit inputs are cast to f32 if another is f32, unless this is set.
  bool mixes_dtypes = false;
};

/// An op. Nodes point at their record, which must outlive them: make it a static constant.
struct Primitive {
  std::string name{};
  /// Any value of its attributes' type, for `Attributes::parse`.
  Attributes attributes{};
  /// The output types. Sizes may be unknown. Throws an Error for bad inputs.
  std::function<Types(const Signature&)> infer{};
  /// Makes it a composite: computes its outputs with other ops. That then serves wherever another
  /// field is left out, so it needs nothing else but a name.
  std::function<Values(const Forward&)> decompose{};
  /// A gradient for each input, written with ops; an empty or missing Value is zero. A composite's
  /// rule is used only if no output but the first has a gradient.
  std::function<Values(const Backward&)> gradient{};
  /// How replicas can share its work. If it gives none, each is given the whole inputs.
  std::function<ShardingRule> split{};
  /// Prepares a kernel for a signature whose input sizes are all known.
  std::function<Kernel(const Signature&)> cpu{};
  /// The same for a GPU: a kernel that only enqueues. Without it, the op runs on the CPU.
  std::function<Kernel(const Signature&)> cuda{};
  /// For a composite: the dtypes of input 0 that those kernels take, if not all.
  std::vector<DType> cpu_dtypes{};
  std::vector<DType> cuda_dtypes{};
  /// Roughly the nanoseconds that one thread needs; by default, from the number of elements.
  /// Costly nodes get a thread of their own, and cheap ones run inline.
  std::function<double(const Signature&)> cost{};
  Traits traits{};
};

/// Adds a node to the graph of its inputs, of which there must be at least one.
Values apply(const Primitive& primitive, const Values& inputs, Attributes attributes = {},
             Site site = {});

}  // namespace freshet
