// Reads an ONNX file into plain structs. Fields that are newer than the installed schema arrive as
// unknown ones, and are found by their numbers.
#include <onnx/onnx_pb.h>

#include <filesystem>
#include <fstream>

#include "runtime/data/readers/file.h"
#include "runtime/io/checksums.h"
#include "runtime/io/onnx/model.h"

namespace freshet::internal::onnx {
namespace {

namespace fs = std::filesystem;
namespace proto = ::onnx;

constexpr int kOverloadOfNode = 8;
constexpr int kOverloadOfFunction = 13;
constexpr int kDefaultsOfFunction = 11;
constexpr int kMetadataOfValue = 4;

struct ElementType {
  int code;
  DType dtype;
  Stored stored;
};
constexpr std::array<ElementType, 9> kTypes{{{1, f32, {'f', 4}},
                                             {2, u8, {'u', 1}},
                                             {3, i8, {'I', 1}},
                                             {6, i32, {'i', 4}},
                                             {7, i64, {'i', 8}},
                                             {9, boolean, {'b', 1}},
                                             {10, f16, {'f', 2}},
                                             {11, f64, {'f', 8}},
                                             {16, bf16, {'B', 2}}}};

const ElementType* type_for(std::int64_t code) {
  const auto* found = std::ranges::find(kTypes, code, &ElementType::code);
  return found != kTypes.end() ? found : nullptr;
}

std::string no_such_type(std::int64_t code) {
  const bool is_named = std::in_range<int>(code) && proto::TensorProto::DataType_IsValid(code);
  return message("the element type {} is not supported",
                 is_named ? proto::TensorProto::DataType_Name(static_cast<int>(code))
                          : message("{} (a float or an integer of 8 bits or fewer)", code));
}

/// The strings or messages with that number, whether the schema knows it or not.
std::vector<std::string> fields_of(const google::protobuf::Message& parent, int number) {
  google::protobuf::UnknownFieldSet known;
  const bool is_known = parent.GetDescriptor()->FindFieldByNumber(number) != nullptr;
  if (is_known) known.ParseFromString(parent.SerializeAsString());
  const auto& fields = is_known ? known : parent.GetReflection()->GetUnknownFields(parent);
  std::vector<std::string> found;
  for (int i = 0; i < fields.field_count(); ++i) {
    const auto& field = fields.field(i);
    if (field.number() == number && field.type() == field.TYPE_LENGTH_DELIMITED)
      found.emplace_back(field.length_delimited());
  }
  return found;
}

std::string op_name(const std::string& domain, const std::string& type,
                    const std::vector<std::string>& overloads) {
  return (domain.empty() || domain == "ai.onnx" ? "" : domain + "::") + type +
         (overloads.empty() || overloads.back().empty() ? "" : ":" + overloads.back());
}

template <class Imports>
std::optional<std::int64_t> opset_in(const Imports& imports) {
  for (const auto& entry : imports) {
    if (op_name(entry.domain(), "", {}).empty()) return entry.version();
  }
  return {};
}

Declared declared(const proto::ValueInfoProto& info) {
  Declared result{info.name()};
  if (!info.type().has_tensor_type()) {
    if (info.type().value_case() != proto::TypeProto::VALUE_NOT_SET)
      result.unsupported = {"sequences, maps, optionals and sparse tensors are not supported"};
    return result;
  }
  const auto& tensor = info.type().tensor_type();
  if (const ElementType* type = type_for(tensor.elem_type())) {
    result.dtype = type->dtype;
  } else if (tensor.elem_type() != 0) {
    result.unsupported = {no_such_type(tensor.elem_type())};
  }
  if (!tensor.has_shape()) return result;
  auto& sizes = result.sizes.emplace();
  for (const auto& size : tensor.shape().dim()) {
    if (size.has_dim_value() && size.dim_value() >= 0) {
      sizes.emplace_back(size.dim_value());
    } else {
      sizes.emplace_back(size.dim_param());
    }
  }
  return result;
}

class Reader {
 public:
  explicit Reader(const std::string& path) : folder_(fs::absolute(path).parent_path()) {
    std::error_code error;
    real_folder_ = fs::canonical(path, error).parent_path();
  }

  /// It empties the tensors' bytes as it goes, so that the weights are in memory only once.
  Body graph(proto::GraphProto& from) {
    Body body = operations(*from.mutable_node());
    for (const auto& input : from.input()) body.inputs.push_back(declared(input));
    for (const auto& output : from.output()) body.outputs.push_back(declared(output));
    for (auto& each : *from.mutable_initializer())
      body.initializers.emplace_back(each.name(), tensor(each));
    for (const auto& each : from.sparse_initializer())
      body.initializers.emplace_back(each.values().name(),
                                     Unsupported{"sparse tensors are not supported"});
    return body;
  }

  Body function(proto::FunctionProto& from) {
    Body body = operations(*from.mutable_node());
    for (const std::string& name : from.input()) body.inputs.push_back({name});
    for (const std::string& name : from.output()) body.outputs.push_back({name});
    for (const std::string& bytes : fields_of(from, kDefaultsOfFunction)) {
      proto::AttributeProto value;
      require(value.ParseFromString(bytes), "the function \"{}\" is damaged", excerpt(from.name()));
      body.defaults.emplace(value.name(), attribute(value));
    }
    body.opset = opset_in(from.opset_import());
    return body;
  }

 private:
  Body operations(google::protobuf::RepeatedPtrField<proto::NodeProto>& nodes) {
    Body body;
    for (proto::NodeProto& node : nodes) {
      Operation& made = body.operations.emplace_back(
          Operation{.op = op_name(node.domain(), node.op_type(), fields_of(node, kOverloadOfNode)),
                    .inputs = {node.input().begin(), node.input().end()},
                    .outputs = {node.output().begin(), node.output().end()},
                    .name = node.name()});
      for (auto& each : *node.mutable_attribute())
        made.attributes.emplace(each.name(), attribute(each));
    }
    return body;
  }

  Attribute attribute(proto::AttributeProto& from) {
    using enum proto::AttributeProto_AttributeType;
    if (!from.ref_attr_name().empty()) return Reference{from.ref_attr_name()};
    switch (from.type()) {
      case AttributeProto_AttributeType_INT:
        return from.i();
      case AttributeProto_AttributeType_FLOAT:
        return double{from.f()};
      case AttributeProto_AttributeType_STRING:
        return from.s();
      case AttributeProto_AttributeType_INTS:
        return Ints(from.ints().begin(), from.ints().end());
      case AttributeProto_AttributeType_FLOATS:
        return std::vector<double>(from.floats().begin(), from.floats().end());
      case AttributeProto_AttributeType_STRINGS:
        return std::vector<std::string>(from.strings().begin(), from.strings().end());
      case AttributeProto_AttributeType_TENSOR:
        return std::visit([](auto held) -> Attribute { return held; }, tensor(*from.mutable_t()));
      case AttributeProto_AttributeType_GRAPH:
        return std::make_shared<const Body>(graph(*from.mutable_g()));
      default:
        return Unsupported{"attributes of that type are not supported"};
    }
  }

  std::variant<Tensor, Unsupported> tensor(proto::TensorProto& from) try {
    const ElementType* type = type_for(from.data_type());
    if (type == nullptr) return Unsupported{no_such_type(from.data_type())};
    const Shape shape = Ints(from.dims().begin(), from.dims().end());
    require(shape.known(), "a size is negative");
    if (from.data_location() == proto::TensorProto::EXTERNAL) return external(from, *type, shape);
    const std::string bytes =
        from.has_raw_data() ? std::move(*from.mutable_raw_data()) : listed_bytes(from, type->dtype);
    require(std::cmp_equal(bytes.size(), shape.elements() * type->stored.size),
            "its {} bytes do not fit its shape {}", bytes.size(), shape);
    return type->stored.decode(bytes, shape);
  } catch (const Error& error) {
    fail("the tensor \"{}\": {}", excerpt(from.name()), error.what());
  }

  /// Each narrow element has an int32 to itself.
  static std::string listed_bytes(const proto::TensorProto& from, DType dtype) {
    std::string bytes;
    const auto append = [&](const auto& numbers) {
      for (const auto& number : numbers)
        bytes.append(reinterpret_cast<const char*>(&number), size_of(dtype));
    };
    dtype == f32   ? append(from.float_data())
    : dtype == f64 ? append(from.double_data())
    : dtype == i64 ? append(from.int64_data())
                   : append(from.int32_data());
    return bytes;
  }

  /// A link may lead only into the model's folder, or, as in a hub's cache, into the one that the
  /// model's own link leads to.
  fs::path located(const std::string& location) const {
    const auto is_in = [](const fs::path& path, const fs::path& folder) {
      return !folder.empty() && std::ranges::mismatch(folder, path).in1 == folder.end();
    };
    const fs::path given = fs::path(location).lexically_normal();
    const auto require_inside = [&](bool is_inside) {
      require(is_inside, "its data, \"{}\", is outside the model's folder", excerpt(location));
    };
    require_inside(!given.empty() && given.is_relative() && *given.begin() != ".." &&
                   location.find('\0') == std::string::npos);
    std::error_code error;
    fs::path real = fs::canonical(folder_ / given, error);
    require(!error, "its data, \"{}\": {}", excerpt(location), error.message());
    require_inside(is_in(real, fs::canonical(folder_, error)) || is_in(real, real_folder_));
    return real;
  }

  Tensor external(const proto::TensorProto& from, const ElementType& type, const Shape& shape) {
    std::map<std::string, std::string> keys;
    for (const auto& entry : from.external_data()) keys[entry.key()] = entry.value();
    const fs::path path = located(keys["location"]);
    const std::uint64_t size = size_of_file(path);
    const std::uint64_t bytes = shape.elements() * type.stored.size;
    const auto offset = keys.contains("offset") ? integer_in<std::uint64_t>(keys["offset"]) : 0;
    require(offset && (!keys.contains("length") || keys["length"] == std::to_string(bytes)),
            "its offset and length do not fit its shape {}", shape);
    require(*offset <= size && bytes <= size - *offset, "its data, \"{}\", is cut short",
            excerpt(keys["location"]));
    // Tensors that share their bytes are one, and others may not add up to more than there is.
    const auto [entry, is_new] = shared_.try_emplace({path, *offset, bytes, type.code});
    if (!is_new) return entry->second.reshaped(shape);
    require((taken_[path] += bytes) <= size, "its data overlaps that of others");
    std::ifstream file(path, std::ios::binary);
    return entry->second = type.stored.decode(shape, [&](std::span<char> to) {
      file.seekg(static_cast<std::streamoff>(*offset)).read(to.data(), std::ssize(to));
      require(file.good(), "its data, \"{}\", cannot be read", excerpt(keys["location"]));
    });
  }

  fs::path folder_;
  fs::path real_folder_;
  std::map<std::tuple<fs::path, std::uint64_t, std::uint64_t, int>, Tensor> shared_;
  std::map<fs::path, std::uint64_t> taken_;
};

std::map<std::string, bool> marked_parameters(const proto::GraphProto& graph) {
  std::map<std::string, bool> marks;
  for (const proto::ValueInfoProto& info : graph.value_info()) {
    for (const std::string& bytes : fields_of(info, kMetadataOfValue)) {
      proto::StringStringEntryProto entry;
      if (entry.ParseFromString(bytes) &&
          entry.key() == "pkg.torch.export.graph_signature.InputSpec.kind")
        marks[info.name()] = entry.value() == "PARAMETER";
    }
  }
  return marks;
}

Model model_in(const std::string& path) {
  const std::uint64_t size = size_of_file(path);
  require(size <= kLargestFile,
          "it has over 2 GiB, the most for an ONNX file; larger weights go in external data");
  std::ifstream file(path, std::ios::binary);
  require(file.good(), "{}", std::generic_category().message(errno));
  proto::ModelProto from;
  require(from.ParseFromIstream(&file) && from.has_graph() && from.opset_import_size() > 0,
          "it is not an ONNX model, or it is damaged or cut short{}",
          size < 200 ? "; a file this small may be a Git LFS pointer" : "");
  Reader reader(path);
  Model model{.graph = reader.graph(*from.mutable_graph()),
              .opset = opset_in(from.opset_import()).value_or(0),
              .producer = from.producer_name(),
              .is_parameter = marked_parameters(from.graph())};
  for (const auto& entry : from.metadata_props()) model.metadata[entry.key()] = entry.value();
  for (auto& each : *from.mutable_functions())
    model.functions[op_name(each.domain(), each.name(), fields_of(each, kOverloadOfFunction))] =
        reader.function(each);
  return model;
}

}  // namespace

int code_of(DType dtype) {
  const auto* type = std::ranges::find(kTypes, dtype, &ElementType::dtype);
  require(type != kTypes.end(), "ONNX has no type {}", dtype);
  return type->code;
}

DType dtype_from(std::int64_t code) {
  if (type_for(code) == nullptr) fail("{}", no_such_type(code));
  return type_for(code)->dtype;
}

Model read_model(const std::string& path) {
  return reading(path, [&] { return model_in(path); });
}

}  // namespace freshet::internal::onnx
