// Telling IDX files from photos, and batching either.
#include "examples/support/image_sets.h"

#include <algorithm>
#include <filesystem>

namespace examples {

namespace fr = freshet;
namespace fs = std::filesystem;
using fr::data::Dataset;
using fr::data::ImageFolder;

namespace {

constexpr double kHeldOut = 0.1;

/// What is missing or empty is taken for IDX files, whose errors then say what is expected.
bool has_photos(const fs::path& folder) {
  return fs::is_directory(folder) && !fs::is_empty(folder) &&
         std::ranges::none_of(fs::directory_iterator(folder), [](const fs::directory_entry& entry) {
           return entry.path().filename().string().find("-ubyte") != std::string::npos;
         });
}

std::pair<ImageFolder, ImageFolder> scan(const fs::path& root) {
  for (const char* other : {"val", "valid", "validation", "test"}) {
    if (!fs::is_directory(root / "train") || !fs::is_directory(root / other)) continue;
    const ImageFolder train = ImageFolder::scan(root / "train");
    return {train, ImageFolder::scan(root / other, train.classes)};
  }
  // "train" may also be the name of a class.
  const bool is_alone = fs::is_directory(root / "train") &&
                        std::ranges::count_if(fs::directory_iterator(root), [](const auto& entry) {
                          return entry.is_directory();
                        }) == 1;
  return ImageFolder::scan(is_alone ? root / "train" : root).split(kHeldOut);
}

/// Evenly spaced, since the files are in the order of their classes.
ImageFolder at_most(const ImageFolder& all, std::int64_t most) {
  ImageFolder some{all.classes, {}, {}};
  const std::int64_t count = std::min(most, std::ssize(all.paths));
  for (std::int64_t i = 0; i < count; ++i) {
    some.paths.push_back(all.paths[i * all.paths.size() / count]);
    some.labels.push_back(all.labels[i * all.paths.size() / count]);
  }
  return some;
}

}  // namespace

ImageSets read_image_sets(const Flags& flags, std::int64_t most_tests, bool pretrained,
                          ImageModel& model) {
  if (!has_photos(flags.data.front())) {
    const ImageData data = read_image_data(flags.data.front());
    model.fit_to(data, pretrained);
    const auto rows = [](const LabelledImages& part) {
      return Dataset::from_tensors({part.images, part.labels.to(fr::i32)});
    };
    const Dataset tests = rows(data.test).take(most_tests);
    return {rows(data.train).shuffle(flags.seed).batch(flags.batch_size).prefetch(),
            tests.batch(flags.batch_size).prefetch(), data.train.labels.size(), *tests.size()};
  }
  const auto [train, all_tests] = scan(flags.data.front());
  if (train.classes.size() < 2)
    throw fr::Error("cannot use \"" + flags.data.front() + "\": it has only the class \"" +
                    train.classes[0] + "\"");
  const ImageFolder tests = at_most(all_tests, most_tests);
  model.fit_to_photos(train.classes);
  const fr::data::ImageOptions plain{
      .height = model.image[0], .width = model.image[1], .threads = flags.threads};
  fr::data::ImageOptions varied = plain;
  varied.augment = varied.shuffle = true;
  varied.seed = flags.seed;
  return {train.batches(flags.batch_size, varied), tests.batches(flags.batch_size, plain),
          std::ssize(train.paths), std::ssize(tests.paths)};
}

}  // namespace examples
