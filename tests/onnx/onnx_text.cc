// ONNX models written in ONNX's own text syntax.
#include "tests/onnx/onnx_text.h"

#include <onnx/defs/parser.h>

OnnxFile::OnnxFile(const std::string& text, int opset,
                   const std::function<void(onnx::ModelProto&)>& change) {
  onnx::ModelProto model;
  const std::string whole = R"(<ir_version: 8, opset_import: ["own": 1, "": )" +
                            std::to_string(opset) + "]> model " + text;
  const auto status = onnx::OnnxParser::Parse(model, whole.c_str());
  if (!status.IsOK()) throw std::runtime_error(status.ErrorMessage());
  unsigned seed = 0;
  for (onnx::TensorProto& tensor : *model.mutable_graph()->mutable_initializer()) {
    ++seed;
    if (tensor.data_type() != onnx::TensorProto::FLOAT || tensor.float_data_size() > 0) continue;
    const fr::Tensor values =
        noise(std::vector(tensor.dims().begin(), tensor.dims().end()), fr::f32, seed);
    tensor.set_raw_data(values.bytes().data(), values.bytes().size());
  }
  if (change) change(model);
  path = folder.write("model.onnx", model.SerializeAsString());
}

std::vector<fr::Tensor> Imported::run(std::vector<fr::Tensor> inputs) {
  return session.prepare(model.outputs.items(), model.inputs.items())(std::move(inputs));
}

std::int64_t Imported::calls(const std::string& op, std::vector<fr::Tensor> inputs) {
  const fr::Trace trace;
  session.prepare(model.outputs.items(), model.inputs.items())(std::move(inputs), {.trace = trace});
  for (const fr::OpTotal& total : trace.totals()) {
    if (total.op == op) return total.calls;
  }
  return 0;
}
