// The public face of the importer.
#include "runtime/data/readers/file.h"
#include "runtime/io/onnx/import/importer.h"

namespace freshet {

using namespace internal;
using namespace internal::onnx;

namespace {

OnnxModel::Port port_for(const Declared& declared) {
  OnnxModel::Port port{declared.name, declared.dtype, {}, {}};
  port.text = declared.dtype == DType::none ? "?" : to_string(declared.dtype);
  if (!declared.sizes) return port;
  std::vector<std::int64_t> numbers;
  std::string sizes;
  for (const auto& size : *declared.sizes) {
    const auto* symbol = std::get_if<std::string>(&size);
    numbers.push_back(symbol != nullptr ? kUnknown : std::get<std::int64_t>(size));
    sizes += (sizes.empty() ? "" : ", ") + (symbol == nullptr ? text_of(numbers.back())
                                            : symbol->empty() ? "?"
                                                              : excerpt(*symbol));
  }
  port.shape = numbers;
  port.text += "[" + sizes + "]";
  return port;
}

}  // namespace

Value internal::onnx::input_for(Graph& graph, const Declared& declared, const Value* given) {
  const OnnxModel::Port port = port_for(declared);
  if (given == nullptr) {
    require(port.dtype != DType::none && port.shape,
            "its input \"{}\" is {}; give a value for it, which has a dtype and a rank",
            excerpt(port.name), port.text);
    return graph.input(port.name, port.dtype, *port.shape);
  }
  const Value value = reconciled(*given, port.dtype);
  require((port.dtype == DType::none || port.dtype == value.dtype()) &&
              (!port.shape || port.shape->rank() == value.rank()),
          "its input \"{}\" is {}, not {}", excerpt(port.name), port.text, port_of(value).type());
  return value;
}

void OnnxModel::read(const std::string& path) {
  path_ = path;
  model_ = std::make_shared<const onnx::Model>(read_model(path));
  reading(path, [&] { return inputs().size() + outputs().size(); });  // which checks their shapes
}

std::vector<OnnxModel::Port> OnnxModel::inputs() const {
  std::set<std::string_view> weights;
  for (const auto& [name, held] : model_->graph.initializers) weights.insert(name);
  std::vector<Port> ports;
  for (const Declared& input : model_->graph.inputs) {
    if (!weights.contains(input.name)) ports.push_back(port_for(input));
  }
  return ports;
}

std::vector<OnnxModel::Port> OnnxModel::outputs() const {
  std::vector<Port> ports;
  for (const Declared& output : model_->graph.outputs) ports.push_back(port_for(output));
  return ports;
}

std::vector<OnnxModel::Node> OnnxModel::nodes() const {
  std::vector<Node> all;
  for (const Operation& each : model_->graph.operations)
    all.push_back({each.op, each.inputs, each.outputs});
  return all;
}

std::string OnnxModel::origin() const {
  return message("ONNX opset {}{}{}", model_->opset, model_->producer.empty() ? "" : ", from ",
                 excerpt(model_->producer));
}

Interface import_onnx(Graph& graph, const OnnxModel& model, const OnnxOptions& options,
                      Site /*site*/) try {
  const std::scoped_lock lock(graph_of(graph).mutex);
  return Importer(graph, *model.model_, options).import_main();
} catch (const Error& error) {
  fail("cannot import \"{}\": {}", model.path_, error.what());
}

}  // namespace freshet
