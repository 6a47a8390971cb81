// Classifies the rows of a table in f16 and reports F1, on every GPU or on the devices named.
// Usage: tabular [FILE.csv [CLASS_COLUMN]] [DEVICE...]. The class is the last column by default,
// and the others must be numbers. Without a file, it makes a table up.
#include <freshet/freshet.h>

#include <algorithm>
#include <iostream>
#include <random>

namespace fr = freshet;

namespace {

struct Rows {
  fr::Tensor features;
  fr::data::Classes classes;
};

Rows made_up(int count) {
  std::mt19937_64 random(1);
  std::vector<float> features(std::size_t{8} * count);
  std::vector<int> labels;
  for (float& feature : features) feature = std::normal_distribution<float>()(random);
  for (auto row = features.begin(); row != features.end(); row += 8)
    labels.push_back(row[0] + (row[1] * row[2]) > 0.5F ? 1 : 0);
  return {{features, {count, 8}}, {{"no", "yes"}, labels}};
}

Rows read(const std::vector<std::string>& arguments) {
  if (arguments.size() > 2) throw fr::Error("usage: tabular [FILE.csv [CLASS_COLUMN]] [DEVICE...]");
  const fr::data::Table table(arguments[0]);
  std::vector<std::string> columns = table.columns();
  const std::string target = arguments.size() > 1 ? arguments[1] : columns.back();
  columns.erase(columns.begin() + static_cast<std::ptrdiff_t>(table.index_of(target)));
  std::erase(columns, "");  // the index that pandas writes
  Rows rows{{}, table.classes(target)};
  rows.features = table.numbers(columns);
  std::cout << table.rows() << " rows, " << columns.size() << " features, "
            << rows.classes.names.size() << " classes\n";
  return rows;
}

}  // namespace

int main(int argc, char** argv) try {
  std::vector<std::string> arguments(argv + 1, argv + argc);
  const auto devices = std::ranges::stable_partition(arguments, [](const std::string& word) {
    return !word.starts_with("cpu:") && !word.starts_with("gpu:") && word != "cpu" && word != "gpu";
  });
  const auto [features, classes] = devices.size() == arguments.size()
                                       ? made_up(2000)
                                       : read({arguments.begin(), devices.begin()});
  const auto [train, validation] =
      fr::data::Dataset::from_tensors({features, classes.labels}).shuffle(0).split(0.1);

  fr::Graph g;
  const auto precision = fr::mixed_precision(g, fr::f16);
  const fr::Value x = g.input("x", fr::f32, features.shape().with(0, -1));
  const fr::Value y = g.input("y", fr::i32, {-1});
  const fr::Value mean = fr::mean(g.constant(features), 0);
  const fr::Value spread = fr::sqrt(fr::mean(fr::square(g.constant(features) - mean), 0));
  const fr::Variable centre = g.variable("centre", mean.shape(), mean, {.trainable = false});
  const fr::Variable scale =
      g.variable("scale", mean.shape(), fr::divide_no_nan(1, spread), {.trainable = false});
  const fr::Value logits =
      fr::nn::dense(fr::relu(fr::nn::dense((x - centre) * scale, 64)), std::ssize(classes.names));
  const fr::Value loss = fr::mean(fr::nn::softmax_cross_entropy(logits, y));
  const fr::Op step = fr::Adam({.learning_rate = 0.01}).minimize(loss);
  const fr::Metric f1 = fr::metrics::f1(y, logits, {.average = fr::metrics::Average::macro});

  fr::Session session(g, {.strategy = fr::mirrored({devices.begin(), devices.end()})});
  fr::Trainer trainer(session, {.inputs = {x, y}, .loss = loss, .train = step, .metrics = {f1}});
  trainer.fit(train.shuffle(1).batch(32),
              {.epochs = 20,
               .validation = validation.batch(200),
               .callbacks = {fr::progress_bar(), fr::early_stopping({.patience = 3})}});
  const double score = trainer.evaluate(validation.batch(200)).at("f1");
  if (fr::process_rank() == 0) std::cout << "validation F1: " << score << "\n";
} catch (const std::exception& error) {
  std::cerr << "tabular: " << error.what() << "\n";
  return 1;
}
