// The records that a saved graph's text is made of, as docs/formats.md describes them.
//
// These structs are the format. A field may be added, with a default that means what files without
// it meant; none may be renamed, reordered or given another default.
#pragma once

#include "core/ir/ir.h"

namespace freshet::internal::stored {

constexpr const char* kGraphVersion = "1";
constexpr std::int64_t kLongestText = 1 << 28;
constexpr std::size_t kMostNodes = 1 << 21;
constexpr std::size_t kLongestName = 1024;

/// A node's number, and which of its outputs.
using Ref = std::pair<int, int>;
template <class T>
using ByName = std::vector<std::pair<std::string, T>>;

struct Update {
  int update = 0;
  std::optional<int> result{};
  FRESHET_FIELDS(update, result)
};

struct Step {
  int op = 0;
  /// By the variable's node.
  std::vector<std::pair<int, Ref>> gradients{};
  std::optional<Ref> is_finite{};
  FRESHET_FIELDS(op, gradients, is_finite)
};

struct Scaling {
  double initial = 0;
  std::int64_t growth_interval = 0;
  std::int64_t most_skips = 0;
  FRESHET_FIELDS(initial, growth_interval, most_skips)
};

/// The last line: the interface, and what a graph needs to go on growing.
struct Summary {
  ByName<Ref> inputs{};
  ByName<Ref> outputs{};
  ByName<std::optional<int>> targets{};
  /// Whether sessions go on from the random state in the metadata.
  bool resumes = false;
  std::uint64_t random_ops = 0;
  std::vector<std::string> scopes{};
  std::vector<std::string> frozen{};
  ByName<int> layers{};
  ByName<int> metrics{};
  ByName<CellKind> cells{};
  /// Each entry with the scope that it was added under.
  ByName<ByName<Ref>> collections{};
  ByName<Update> updates{};
  std::vector<Update> unasked_updates{};
  std::vector<Ref> losses{};
  std::vector<Step> steps{};
  bool mixed_precision = false;
  std::optional<Scaling> loss_scaling{};
  FRESHET_FIELDS(inputs, outputs, targets, resumes, random_ops, scopes, frozen, layers, metrics,
                 cells, collections, updates, unasked_updates, losses, steps, mixed_precision,
                 loss_scaling)
};

/// Frames are numbered from 1, since 0 is the root.
struct Frame {
  int parent = 0;
  bool is_loop = false;
  /// How many of its first nodes make up a loop's test.
  int test = 0;
  int parallel_iterations = 1;
  bool always_taken = false;
  bool recompute = false;
  FRESHET_FIELDS(parent, is_loop, test, parallel_iterations, always_taken, recompute)
};

/// Nodes are numbered from 0. Each frame's come in program order.
struct Node {
  Role role = Role::kernel;
  std::string op{};
  bool is_users = false;
  int frame = 0;
  std::vector<Ref> inputs{};
  /// An op's outputs. Their shapes follow from its shape rule.
  std::vector<DType> gives{};
  std::vector<int> controls{};
  std::optional<int> after{};
  bool on_request = false;
  bool in_gradient = false;
  /// Under mixed precision, what a composite's products are computed in.
  std::optional<DType> policy{};
  std::string scope{};
  std::string device{};
  std::string file{};
  int line = 0;
  FRESHET_FIELDS(role, op, is_users, frame, inputs, gives, controls, after, on_request, in_gradient,
                 policy, scope, device, file, line)
};

// The attributes of the roles. An item's and a random key's are those of the IR.

struct Input {
  std::string name{};
  DType dtype = f32;
  Shape shape{};
  std::optional<int> split_axis{};
  FRESHET_FIELDS(name, dtype, shape, split_axis)
};

/// One of the file's tensors, a scalar, or a shape.
struct Constant {
  std::optional<std::string> tensor{};
  std::optional<std::pair<DType, double>> scalar{};
  Shape shape{};
  FRESHET_FIELDS(tensor, scalar, shape)
};

/// Its node's input is its initial value.
struct Variable {
  std::string name{};
  bool trainable = false;
  bool frozen = false;
  bool transient = false;
  Holding holding = Holding::mirrored;
  Owner owner = Owner::model;
  std::string total{};
  FRESHET_FIELDS(name, trainable, frozen, transient, holding, owner, total)
};

struct Construct {
  std::vector<int> frames{};
  FRESHET_FIELDS(frames)
};

struct Carried {
  /// If it may change.
  std::optional<Shape> shape{};
  FRESHET_FIELDS(shape)
};

struct Collect {
  /// 1 for a branch's false side.
  int side = 0;
  bool reversed = false;
  FRESHET_FIELDS(side, reversed)
};

/// The attributes of the op that stands for one that a file cannot hold.
struct Unsaved {
  std::string op{};
  std::vector<std::pair<DType, Shape>> types{};
  FRESHET_FIELDS(op, types)
};

}  // namespace freshet::internal::stored
