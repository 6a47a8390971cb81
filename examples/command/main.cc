// The `freshet` command: inspects, runs, times and converts ONNX files and saved graphs.
#include <fmt/format.h>

#include <algorithm>
#include <filesystem>
#include <random>

#include "examples/command/model_file.h"
#include "examples/support/flags.h"
#include "examples/support/onnx_classifier.h"
#include "runtime/session/session_state.h"

namespace fr = freshet;
namespace fs = std::filesystem;
using examples::ModelFile;
using examples::Tensors;

namespace {

struct Own {
  std::string model;
  std::string destination;
  std::vector<std::string> inputs;
  std::vector<std::string> shapes;
  std::vector<std::string> outputs;
  std::vector<std::string> targets;
  double seconds = 3;
};

/// Any that can list axes or sizes: two for each of eight axes.
bool is_small(const fr::Tensor& tensor) {
  return tensor.shape().rank() <= 1 && tensor.size() <= 16;
}

void show(std::string_view label, const std::string& name, const std::string& what) {
  fmt::print("{:<7} {}  {}\n", label, fr::escaped(name), what);
}

void inspect(const examples::Flags& /*flags*/, const Own& own) {
  ModelFile file(own.model, own.shapes);
  fmt::print("{}\n", file.onnx() ? file.onnx()->origin() : "a saved graph");
  for (const auto& port : file.inputs()) show("input", port.name, port.text);
  if (file.onnx()) {
    for (const auto& port : file.onnx()->outputs()) show("output", port.name, port.text);
    std::map<std::string, int> counts;
    for (const auto& node : file.onnx()->nodes()) ++counts[node.op];
    for (const auto& [op, count] : counts) show("op", op, std::to_string(count));
  }
  const fr::Interface model = file.build(file.read_inputs(own.inputs), is_small);
  for (const auto& [name, value] : file.onnx() ? fr::Named<fr::Value>() : model.outputs)
    show("output", name, examples::type_of(value));
  for (const auto& [name, op] : model.targets) show("target", name, "");
  for (const auto& [key, text] : model.metadata)
    show("note", key, fr::escaped(text.substr(0, 200)));
  fmt::print("{}", fr::summary(file.graph));
}

/// A model, built and prepared for some inputs.
struct Ready {
  Ready(ModelFile& file, const Tensors& given, const examples::Flags& flags, const Own& own)
      : precision(fr::mixed_precision(file.graph, flags.precision)),
        model(file.build(given, is_small, own.outputs)),
        session(file.graph, flags.session_options()) {
    fr::Values fed;
    for (const auto& [name, value] : model.inputs) {
      if (given.find(name) == nullptr && file.onnx())
        throw fr::Error(fmt::format("it needs --input {}=FILE.npy", name));
      if (given.find(name) == nullptr) continue;
      fed.push_back(value);
      feeds.push_back(given.at(name));
    }
    fr::Ops targets;
    for (const std::string& name : own.targets) targets.push_back(model.targets.at(name));
    fr::Values outputs = model.outputs.items();
    for (fr::Value& each : outputs)
      each = each.dtype() == flags.precision ? fr::cast(each, fr::f32) : each;
    step = session.prepare(outputs, fed, targets);
  }

  fr::ScopeGuard precision;
  fr::Interface model;
  fr::Session session;
  std::vector<fr::Tensor> feeds;
  fr::Step step;
};

/// A name with slashes makes folders, but none that lie outside.
fs::path path_for(const std::string& folder, std::string name) {
  std::ranges::replace(name, '\0', '_');
  fs::path path = folder;
  for (const fs::path& part : fs::path(name + ".npy").relative_path())
    path /= part == ".." ? "__" : part;
  return path.lexically_normal();
}

void run(const examples::Flags& flags, const Own& own) {
  ModelFile file(own.model, own.shapes);
  Ready ready(file, file.read_inputs(own.inputs), flags, own);
  const auto draws = [&] {
    return fr::internal::SessionAccess::state(ready.session).random_state().steps;
  };
  const std::uint64_t before = draws();
  const std::vector<fr::Tensor> results = ready.step(ready.feeds);
  if (flags.seed == 0 && draws() > before)
    throw fr::Error(
        "the model draws random numbers, which no other runtime would draw alike; "
        "to run it all the same, give a --seed above 0");
  std::map<fs::path, std::string> names;
  for (std::size_t i = 0; i < results.size(); ++i) {
    const std::string& name = ready.model.outputs[i].first;
    fmt::print("{}: {}\n", fr::escaped(name), to_string(results[i]));
    if (own.destination.empty()) continue;
    const fs::path path = path_for(own.destination, name);
    if (names.try_emplace(path, name).first->second != name)
      throw fr::Error(
          fmt::format("two outputs would be \"{}\"; choose one with --output", path.string()));
    fs::create_directories(path.parent_path());
    fr::data::write_npy(path, results[i]);
  }
}

/// Floats are normal, integers 1 and bools false.
Tensors with_made_up(const ModelFile& file, Tensors given) {
  std::mt19937 random;
  for (const auto& port : file.inputs()) {
    if (given.find(port.name) != nullptr || port.dtype == fr::DType::none) continue;
    const auto& chosen = file.shapes.contains(port.name) ? file.shapes.at(port.name) : port.shape;
    if (!chosen) throw fr::Error(fmt::format("the input \"{}\" needs a --shape", port.name));
    fr::Shape shape;
    for (const std::int64_t size : *chosen) shape.push_back(std::abs(size));
    fr::Tensor tensor(fr::f32, shape);
    std::ranges::generate(tensor.mutable_data<float>(), [&] {
      return is_float(port.dtype)     ? std::normal_distribution<float>()(random)
             : is_integer(port.dtype) ? 1.0F
                                      : 0.0F;
    });
    given.emplace_back(port.name, tensor.to(port.dtype));
  }
  return given;
}

void bench(const examples::Flags& flags, const Own& own) {
  ModelFile file(own.model, own.shapes);
  const Tensors given = with_made_up(file, file.read_inputs(own.inputs));
  for (const auto& [name, tensor] : given)
    show("input", name, to_string(fr::Type{tensor.dtype(), tensor.shape()}));
  Ready ready(file, given, flags, own);
  const auto time = [&] {
    const auto start = std::chrono::steady_clock::now();
    ready.step(ready.feeds);
    return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start)
        .count();
  };
  const double first = time();
  std::vector<double> times;
  for (double total = 0; times.empty() || total < 1000 * own.seconds;)
    total += times.emplace_back(time());
  std::ranges::sort(times);
  fmt::print(
      "median {:.4g} ms, best {:.4g} ms, in {} runs on {} threads; the first took {:.1f} ms\n",
      times[times.size() / 2], times[0], times.size(), ready.session.threads(), first);
  fmt::print("peak memory {:.1f} MiB\n",
             static_cast<double>(ready.session.memory().peak) / (1 << 20));
}

void convert(const examples::Flags& flags, const Own& own) {
  ModelFile file(own.model, own.shapes);
  const Tensors constants = file.read_inputs(own.inputs);
  const auto precision = fr::mixed_precision(file.graph, flags.precision);
  fr::Interface model = file.build(constants, [](const fr::Tensor&) { return true; }, own.outputs);
  fr::OnnxExportOptions options;
  std::erase_if(model.inputs, [&](const auto& entry) {
    const fr::Tensor* constant = constants.find(entry.first);
    if (constant != nullptr) options.fixed.push_back({entry.second, *constant});
    return constant != nullptr;
  });
  fr::Session session(file.graph, flags.session_options());
  if (examples::names_onnx_file(own.destination))
    return fr::export_onnx(session, own.destination, model, options);
  if (!options.fixed.empty()) throw fr::Error("a saved graph's inputs can be fixed only for ONNX");
  fr::save_graph(session, own.destination, model);
}

}  // namespace

int main(int argc, char** argv) {
  Own own;
  const examples::ExtraFlag model{"model", "An ONNX file or a saved graph", &own.model};
  const examples::ExtraFlag input{"--input", "NAME=FILE.npy", &own.inputs};
  const examples::ExtraFlag output{
      "--output", "Outputs to keep; of an ONNX model, any of its values", &own.outputs};
  const examples::ExtraFlag shape{"--shape", "NAME=8,3,224,224, to fix an input's sizes",
                                  &own.shapes};
  struct Command {
    std::string name;
    std::string description;
    void (*body)(const examples::Flags&, const Own&);
    std::vector<examples::ExtraFlag> flags;
  };
  const std::vector<Command> commands{
      {"inspect",
       "Lists a model's inputs, outputs, ops and weights.",
       inspect,
       {model, input, shape}},
      {"run",
       "Computes a model's outputs.",
       run,
       {model,
        input,
        output,
        {"--output-dir", "Write each output here, as NAME.npy", &own.destination}}},
      {"bench",
       "Times a model. Inputs that are not given are made up, with 1 for unknown sizes.",
       bench,
       {model,
        input,
        output,
        shape,
        {"--target", "Also run these targets of a saved graph, such as its training step",
         &own.targets},
        {"--seconds", "How long to go on", &own.seconds}}},
      {"convert",
       "Writes a model as ONNX or as a saved graph. Inputs that are given become constants.",
       convert,
       {model,
        {"destination", "ONNX if it ends in .onnx, else a saved graph", &own.destination},
        input,
        output,
        shape}}};
  const std::string asked = argc > 1 ? argv[1] : "";
  for (const Command& command : commands) {
    if (command.name != asked) continue;
    return examples::run_program({.name = "freshet " + asked,
                                  .description = command.description,
                                  .trains = false,
                                  .defaults = {.seed = 0},
                                  .extra = command.flags},
                                 argc - 1, argv + 1,
                                 [&](const examples::Flags& flags) { command.body(flags, own); });
  }
  const bool wants_help = asked == "--help" || asked == "-h";
  FILE* stream = wants_help ? stdout : stderr;
  fmt::print(stream,
             "Usage: freshet COMMAND MODEL [OPTIONS], where freshet COMMAND --help lists those\n");
  for (const Command& command : commands)
    fmt::print(stream, "  {:<8} {}\n", command.name, command.description);
  return wants_help ? 0 : 2;
}
