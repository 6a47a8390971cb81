// An ONNX model as plain structs. Only the reader and the writer see protobuf.
#pragma once

#include <freshet/interface.h>
#include <freshet/tensor.h>

#include <optional>
#include <variant>

namespace freshet::internal::onnx {

using Ints = std::vector<std::int64_t>;

/// In bytes: what protobuf can parse.
constexpr std::uint64_t kLargestFile = (std::uint64_t{1} << 31U) - 1;

/// ONNX's number for an element type, and back. It is an error if Freshet has no such type.
int code_of(DType dtype);
DType dtype_from(std::int64_t code);

/// Stands for a part of a file that Freshet cannot hold, which matters only if it is used.
struct Unsupported {
  std::string why;
};

/// An input or an output.
struct Declared {
  std::string name;
  /// `none` if the file does not say.
  DType dtype = DType::none;
  /// Each a number, or a symbol, which may be empty. Nothing if the rank is not given.
  std::optional<std::vector<std::variant<std::int64_t, std::string>>> sizes{};
  std::optional<Unsupported> unsupported{};
};

struct Body;

/// In a function: the caller's attribute of that name.
struct Reference {
  std::string name;
};
using Attribute = std::variant<std::int64_t, double, std::string, Ints, std::vector<double>,
                               std::vector<std::string>, Tensor, std::shared_ptr<const Body>,
                               Reference, Unsupported>;
using AttributeMap = std::map<std::string, Attribute, std::less<>>;

struct Operation {
  /// Outside ONNX's own domain, "domain::type".
  std::string op;
  /// An empty name leaves an optional one out.
  std::vector<std::string> inputs{};
  std::vector<std::string> outputs{};
  AttributeMap attributes{};
  std::string name{};
};

/// A graph, a subgraph or a function.
struct Body {
  std::vector<Declared> inputs{};
  std::vector<Declared> outputs{};
  Named<std::variant<Tensor, Unsupported>> initializers{};
  std::vector<Operation> operations{};
  /// A function's: its attributes' defaults, and its opset if it has its own.
  AttributeMap defaults{};
  std::optional<std::int64_t> opset{};
};

struct Model {
  Body graph{};
  std::int64_t opset = 0;
  std::string producer{};
  std::map<std::string, std::string> metadata{};
  /// By `Operation::op`.
  std::map<std::string, Body> functions{};
  /// For the initializers that the producer marks as one or the other: a parameter, or a buffer.
  std::map<std::string, bool> is_parameter{};
};

Model read_model(const std::string& path);
/// Writes `graph`, `opset`, `producer` and `metadata`. If the weights are too large for one file,
/// they go beside it.
void write_model(const std::string& path, const Model& model);

}  // namespace freshet::internal::onnx
