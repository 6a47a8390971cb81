// dump_import MODEL INPUTS RESULTS: imports a model with its sizes unknown, and writes its first
// output and its variables' gradients. INPUTS may have that output's gradient, as "upstream".
#include <freshet/freshet.h>
#include <freshet/onnx.h>

#include <iostream>

namespace fr = freshet;

int main(int argc, char** argv) try {
  if (argc != 4) throw fr::Error("give a model, its inputs and a file for the results");
  const fr::TensorFile given = fr::read_safetensors(argv[2]);
  fr::Graph g;
  const fr::Interface model = fr::import_onnx(g, argv[1]);
  fr::Feeds feeds;
  for (const auto& [name, input] : model.inputs) feeds.push_back({input, given.tensors.at(name)});
  const fr::Value output = model.outputs[0].second;
  const fr::Variables variables =
      given.tensors.contains("upstream") ? g.trainable_variables() : fr::Variables();
  fr::Values fetches;
  if (!variables.empty())
    fetches = fr::gradients({output}, variables, {g.constant(given.tensors.at("upstream"))});
  fetches.push_back(output);
  const std::vector<fr::Tensor> results = fr::Session(g).run(fetches, feeds);
  fr::TensorFile file{{{"output", results.back()}}};
  for (std::size_t i = 0; i < variables.size(); ++i)
    file.tensors["gradient:" + variables[i].name()] = results[i];
  fr::write_safetensors(argv[3], file);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
