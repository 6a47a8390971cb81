// Writes plain structs as an ONNX file.
#include <onnx/onnx_pb.h>

#include <filesystem>

#include "core/tensor/message.h"
#include "core/tensor/utf8.h"
#include "runtime/io/onnx/model.h"
#include "runtime/io/output_file.h"

namespace freshet::internal::onnx {
namespace {

namespace proto = ::onnx;

constexpr int kIrVersion = 9;
/// Runtimes work out shapes from small tensors before they read external data.
constexpr std::size_t kSmallestExternal = 1024;

void declare(const Declared& from, proto::ValueInfoProto& to) {
  to.set_name(from.name);
  if (from.dtype == DType::none) return;
  auto& tensor = *to.mutable_type()->mutable_tensor_type();
  tensor.set_elem_type(code_of(from.dtype));
  if (!from.sizes) return;
  auto& shape = *tensor.mutable_shape();
  for (const auto& size : *from.sizes) {
    auto& made = *shape.add_dim();
    if (const auto* number = std::get_if<std::int64_t>(&size)) {
      made.set_dim_value(*number);
    } else if (!std::get<std::string>(size).empty()) {
      made.set_dim_param(std::get<std::string>(size));
    }
  }
}

class Writer {
 public:
  /// The tensors are left without their bytes, and listed.
  void graph(const Body& from, proto::GraphProto& to) {
    to.set_name(message("graph_{}", graphs_++));
    for (const Declared& input : from.inputs) declare(input, *to.add_input());
    for (const Declared& output : from.outputs) declare(output, *to.add_output());
    for (const auto& [name, held] : from.initializers)
      tensor(std::get<Tensor>(held), *to.add_initializer()).set_name(name);
    for (const Operation& operation : from.operations) {
      proto::NodeProto& node = *to.add_node();
      node.set_op_type(operation.op);
      if (!operation.name.empty()) node.set_name(operation.name);
      for (const std::string& name : operation.inputs) node.add_input(name);
      for (const std::string& name : operation.outputs) node.add_output(name);
      for (const auto& [name, value] : operation.attributes) {
        proto::AttributeProto& made = *node.add_attribute();
        made.set_name(name);
        made.set_type(attribute(value, made));
      }
    }
  }

  std::vector<std::pair<proto::TensorProto*, std::span<const std::byte>>> tensors;

 private:
  proto::TensorProto& tensor(const Tensor& from, proto::TensorProto& to) {
    to.set_data_type(code_of(from.dtype()));
    for (const std::int64_t size : from.shape()) to.add_dims(size);
    return *tensors.emplace_back(&to, from.bytes()).first;
  }

  proto::AttributeProto::AttributeType attribute(const Attribute& from, proto::AttributeProto& to) {
    using Kind = proto::AttributeProto;
    if (const auto* held = std::get_if<std::int64_t>(&from)) return to.set_i(*held), Kind::INT;
    if (const auto* held = std::get_if<double>(&from))
      return to.set_f(static_cast<float>(*held)), Kind::FLOAT;
    if (const auto* held = std::get_if<std::string>(&from)) return to.set_s(*held), Kind::STRING;
    if (const auto* held = std::get_if<Ints>(&from))
      return to.mutable_ints()->Add(held->begin(), held->end()), Kind::INTS;
    if (const auto* held = std::get_if<std::vector<double>>(&from))
      return to.mutable_floats()->Add(held->begin(), held->end()), Kind::FLOATS;
    if (const auto* held = std::get_if<std::vector<std::string>>(&from))
      return to.mutable_strings()->Add(held->begin(), held->end()), Kind::STRINGS;
    if (const auto* held = std::get_if<Tensor>(&from))
      return tensor(*held, *to.mutable_t()), Kind::TENSOR;
    graph(*std::get<std::shared_ptr<const Body>>(from), *to.mutable_g());
    return Kind::GRAPH;
  }

  int graphs_ = 0;
};

void set(proto::StringStringEntryProto& entry, const std::string& key, const std::string& value) {
  entry.set_key(valid_utf8(key));
  entry.set_value(valid_utf8(value));
}

}  // namespace

void write_model(const std::string& path, const Model& model) {
  proto::ModelProto file;
  file.set_ir_version(kIrVersion);
  file.set_producer_name(model.producer);
  file.add_opset_import()->set_version(model.opset);
  for (const auto& [key, value] : model.metadata) set(*file.add_metadata_props(), key, value);
  Writer writer;
  writer.graph(model.graph, *file.mutable_graph());

  constexpr std::size_t kAroundBytes = 32;
  std::size_t size = file.ByteSizeLong();
  for (const auto& [tensor, bytes] : writer.tensors) size += bytes.size() + kAroundBytes;
  const std::filesystem::path beside = path + ".data";
  std::vector<std::span<const std::byte>> external;
  std::size_t offset = 0;
  for (const auto& [tensor, bytes] : writer.tensors) {
    if (size <= kLargestFile || bytes.size() < kSmallestExternal) {
      tensor->set_raw_data(bytes.data(), bytes.size());
      continue;
    }
    tensor->set_data_location(proto::TensorProto::EXTERNAL);
    set(*tensor->add_external_data(), "location", beside.filename());
    set(*tensor->add_external_data(), "offset", std::to_string(offset));
    set(*tensor->add_external_data(), "length", std::to_string(bytes.size()));
    offset += external.emplace_back(bytes).size();
  }
  require(file.ByteSizeLong() <= kLargestFile,
          "cannot write \"{}\": it would have over 2 GiB, even without its weights", path);
  if (!external.empty()) replace_file(beside, external);
  const std::string text = file.SerializeAsString();
  replace_file(path, std::array{std::as_bytes(std::span(text))});
}

}  // namespace freshet::internal::onnx
