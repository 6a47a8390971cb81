// Opening a model, and checking the arrays that are given for it.
#include "examples/command/model_file.h"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <sstream>

namespace examples {

namespace fr = freshet;

namespace {

/// It starts with the length of a JSON header, in 8 bytes.
bool is_saved_graph(const std::string& path) {
  std::string start(9, ' ');
  if (std::filesystem::is_regular_file(path)) std::ifstream(path).read(start.data(), 9);
  return start.ends_with(std::string_view("\0\0\0{", 4));
}

fr::Shape shape_in(const std::string& text) {
  fr::Shape shape;
  std::istringstream sizes(text);
  for (std::int64_t size = 0; sizes >> size && size >= 0; sizes.ignore()) {
    shape.push_back(size);
    if (sizes.eof()) return shape;
  }
  throw fr::Error(fmt::format("\"{}\" is not a shape, such as 8,3,224,224", text));
}

/// "NAME=VALUE" as its two parts.
std::pair<std::string, std::string> named(const std::string& argument) {
  const std::size_t at = argument.find('=');
  if (at == std::string::npos)
    throw fr::Error(fmt::format("\"{0}\" needs an input's name, as in NAME={0}", argument));
  return {argument.substr(0, at), argument.substr(at + 1)};
}

}  // namespace

std::string type_of(const fr::Value& value) {
  return to_string(fr::Type{value.dtype(), value.shape()});
}

ModelFile::ModelFile(const std::string& path, const std::vector<std::string>& sizes) {
  if (is_saved_graph(path)) {
    saved_ = fr::load_graph(graph, path);
  } else {
    inputs_ = onnx_.emplace(path).inputs();
  }
  for (const auto& [name, value] : saved_.inputs)
    inputs_.push_back({name, value.dtype(), value.shape(), type_of(value)});
  for (const std::string& argument : sizes) {
    const auto [name, text] = named(argument);
    require_fits(name, shapes[name] = shape_in(text));
  }
}

const fr::OnnxModel::Port& ModelFile::input(const std::string& name) const {
  const auto found = std::ranges::find(inputs_, name, &fr::OnnxModel::Port::name);
  if (found != inputs_.end()) return *found;
  std::vector<std::string> names;
  for (const auto& port : inputs_) names.push_back(port.name);
  throw fr::Error(fmt::format("the model has no input \"{}\"; its inputs are {}", name,
                              fmt::join(names, ", ")));
}

void ModelFile::require_fits(const std::string& name, const fr::Shape& shape) const {
  const auto fits = [](std::int64_t wanted, std::int64_t size) {
    return wanted < 0 || wanted == size;
  };
  const fr::OnnxModel::Port& port = input(name);
  if (port.shape && !std::ranges::equal(*port.shape, shape, fits))
    throw fr::Error(fmt::format("the input \"{}\" is {}, so it cannot take {}", name, port.text,
                                to_string(shape)));
}

Tensors ModelFile::read_inputs(const std::vector<std::string>& arguments) const {
  Tensors tensors;
  for (const std::string& argument : arguments) {
    const auto [name, path] = named(argument);
    if (tensors.find(name) != nullptr)
      throw fr::Error(fmt::format("the input \"{}\" is given twice", name));
    const fr::DType wanted = input(name).dtype;
    if (input(name).text.starts_with('?') && onnx_) {
      fr::Graph trial;
      fr::import_onnx(trial, *onnx_);  // which says what is wrong with that type
    }
    const fr::Tensor given = fr::data::read_npy(path);
    require_fits(name, given.shape());
    const fr::Tensor& tensor = tensors.emplace_back(name, given.to(wanted)).second;
    if (!is_float(wanted) && tensor.to_vector<double>() != given.to_vector<double>())
      throw fr::Error(
          fmt::format("the input \"{}\" is {}, which cannot hold the {} values in \"{}\"", name,
                      input(name).text, to_string(given.dtype()), path));
  }
  return tensors;
}

fr::Interface ModelFile::build(const Tensors& known, bool (*is_constant)(const fr::Tensor&),
                               const std::vector<std::string>& outputs) {
  if (!onnx_) {
    fr::Interface chosen = saved_;
    if (!outputs.empty()) chosen.outputs.clear();
    for (const std::string& name : outputs)
      chosen.outputs.emplace_back(name, saved_.outputs.at(name));
    return chosen;
  }
  fr::OnnxOptions options{.outputs = outputs};
  for (const auto& [name, shape] : shapes) {
    if (known.find(name) == nullptr)
      options.inputs.emplace_back(name, graph.input(name, input(name).dtype, shape));
  }
  for (const auto& [name, tensor] : known) {
    options.inputs.emplace_back(name, is_constant(tensor)
                                          ? graph.constant(tensor)
                                          : graph.input(name, tensor.dtype(), tensor.shape()));
  }
  fr::Interface model = fr::import_onnx(graph, *onnx_, options);
  std::erase_if(model.inputs, [&](const auto& entry) {
    return known.find(entry.first) != nullptr && is_constant(known.at(entry.first));
  });
  return model;
}

}  // namespace examples
