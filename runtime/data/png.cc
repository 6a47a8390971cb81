// PNG files, through libpng.
#include <freshet/graph.h>
#include <png.h>

#include <algorithm>
#include <array>
#include <cstdio>

#include "core/message.h"
#include "core/storage.h"
#include "runtime/data/decoders.h"

namespace freshet::internal {
namespace {

struct Source {
  std::string_view rest;
  std::array<char, 200> reason{};
};

void leave(png_structp png, png_const_charp text) {
  auto& reason = static_cast<Source*>(png_get_error_ptr(png))->reason;
  std::snprintf(reason.data(), reason.size(), "%s", text);
  png_longjmp(png, 1);
}

void supply(png_structp png, png_bytep to, std::size_t count) {
  std::string_view& rest = static_cast<Source*>(png_get_io_ptr(png))->rest;
  if (count > rest.size()) png_error(png, "it is cut short");
  std::ranges::copy(rest.substr(0, count), to);
  rest.remove_prefix(count);
}

/// `calls` must hold nothing that has a destructor, since libpng jumps out of them on an error.
template <class F>
void run(png_structp png, const Source& source, const F& calls) {
  if (setjmp(png_jmpbuf(png)) != 0) fail("the PNG data is damaged: {}", source.reason.data());
  calls();
}

Tensor on_white(const Tensor& layered) {
  Tensor image = new_image(layered.shape()[0], layered.shape()[1], 3);
  const auto* in = raw<std::uint8_t>(layered);
  for (std::int64_t i = 0, count = image.size(); i < count; i += 3, in += 4) {
    for (int channel = 0; channel < 3; ++channel)
      raw<std::uint8_t>(image)[i + channel] =
          static_cast<std::uint8_t>(255 - ((((255 - in[channel]) * in[3]) + 127) / 255));
  }
  return image;
}

}  // namespace

Decoded decode_png(std::string_view bytes) {
  Source source{bytes};
  png_structp png = png_create_read_struct(PNG_LIBPNG_VER_STRING, &source, leave,
                                           [](png_structp, png_const_charp) {});
  png_infop info = png_create_info_struct(png);
  const ScopeGuard destroy([&] { png_destroy_read_struct(&png, &info, nullptr); });
  require(info != nullptr, "libpng could not start");
  int passes = 1;
  run(png, source, [&] {
    png_set_read_fn(png, &source, supply);
    png_read_info(png, info);
    png_set_expand(png);  // palettes, fewer than 8 bits, and a transparent colour
    png_set_scale_16(png);
    png_set_gray_to_rgb(png);
    passes = png_set_interlace_handling(png);
    png_read_update_info(png, info);
  });
  Decoded result{new_image(png_get_image_height(png, info), png_get_image_width(png, info),
                           png_get_channels(png, info))};
  const Shape shape = result.pixels.shape();
  run(png, source, [&] {
    for (std::int64_t row = 0; row < passes * shape[0]; ++row)
      png_read_row(png, raw<png_byte>(result.pixels) + (row % shape[0] * shape[1] * shape[2]),
                   nullptr);
    png_read_end(png, info);
  });
  png_uint_32 size = 0;
  png_bytep exif = nullptr;
  if (png_get_eXIf_1(png, info, &size, &exif) != 0) result.exif.assign(exif, exif + size);
  if (shape[2] == 4) result.pixels = on_white(result.pixels);
  return result;
}

}  // namespace freshet::internal
