// Runs a network with imported weights on the images in an NPY file, for same_logits.py.
#include <cstdio>
#include <map>

#include "examples/models/inception.h"

namespace fr = freshet;

int main(int argc, char** argv) try {
  const std::map<std::string, examples::Classifier*> models{
      {"inception_v3", examples::inception_v3},
      {"inception_v4", examples::inception_v4},
      {"resnet18", examples::resnet18}};
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  if (arguments.size() != 4 || !models.contains(arguments[0]))
    throw fr::Error(
        "it takes a model's name in timm, its weights, NHWC images, and a file to write");
  fr::Graph g;
  const fr::Value logits =
      models.at(arguments[0])(g.constant(fr::data::read_npy(arguments[2])), 1000, false, 0);
  fr::Session session(g);
  std::puts(fr::import_weights(session, arguments[1], {.strict = true}).text().c_str());
  fr::write_safetensors(arguments[3], {{{"logits", session.run({logits})[0]}}});
  fr::export_weights(session, arguments[3] + ".weights");
  return 0;
} catch (const fr::Error& error) {
  std::fprintf(stderr, "dump_logits: %s\n", error.what());
  return 1;
}
