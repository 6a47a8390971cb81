// JPEG files, through libjpeg.
#include <freshet/graph.h>

#include <array>
#include <csetjmp>
#include <cstdio>

// clang-format off: it needs <cstdio> first, and its messages come after it
#include <jpeglib.h>
#include <jerror.h>
// clang-format on

#include "core/message.h"
#include "core/storage.h"
#include "runtime/data/decoders.h"

namespace freshet::internal {
namespace {

/// libjpeg reports an error by a call that must not return.
class Decoder {
 public:
  Decoder() {
    info.err = jpeg_std_error(&errors_);
    info.client_data = this;
    errors_.error_exit = leave;
    errors_.emit_message = [](j_common_ptr common, int level) {
      // Other warnings mean that it would make up pixels.
      const int code = common->err->msg_code;
      if (level < 0 && code != JWRN_EXTRANEOUS_DATA && code != JWRN_JFIF_MAJOR &&
          code != JWRN_NOT_SEQUENTIAL)
        leave(common);
    };
  }

  /// `calls` must hold nothing that has a destructor.
  template <class F>
  void run(const F& calls) {
    if (setjmp(back_) != 0) fail("the JPEG data is damaged or unsupported: {}", reason_.data());
    calls();
  }

  jpeg_decompress_struct info{};

 private:
  static void leave(j_common_ptr common) {
    auto& self = *static_cast<Decoder*>(common->client_data);
    common->err->format_message(common, self.reason_.data());
    std::longjmp(self.back_, 1);
  }

  jpeg_error_mgr errors_{};
  std::jmp_buf back_{};
  std::array<char, JMSG_LENGTH_MAX> reason_{};
};

std::string exif_of(const jpeg_decompress_struct& info) {
  constexpr std::string_view kSignature("Exif\0\0", 6);
  for (const jpeg_marker_struct* marker = info.marker_list; marker != nullptr;
       marker = marker->next) {
    const std::string_view data(reinterpret_cast<const char*>(marker->data), marker->data_length);
    if (data.starts_with(kSignature)) return std::string(data.substr(kSignature.size()));
  }
  return {};
}

/// Adobe's files hold the inverse of each ink.
Tensor from_inks(const Tensor& inks, bool inverted) {
  Tensor image = new_image(inks.shape()[0], inks.shape()[1], 3);
  const auto* in = raw<std::uint8_t>(inks);
  const auto light = [&](int channel) { return inverted ? in[channel] : 255 - in[channel]; };
  for (std::int64_t i = 0, count = image.size(); i < count; i += 3, in += 4) {
    for (int channel = 0; channel < 3; ++channel)
      raw<std::uint8_t>(image)[i + channel] =
          static_cast<std::uint8_t>(((light(channel) * light(3)) + 127) / 255);
  }
  return image;
}

}  // namespace

Decoded decode_jpeg(std::string_view bytes, std::int64_t least_side) {
  Decoder decoder;
  jpeg_decompress_struct& info = decoder.info;
  const ScopeGuard destroy([&] { jpeg_destroy_decompress(&info); });
  decoder.run([&] {
    jpeg_create_decompress(&info);
    jpeg_mem_src(&info, reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size());
    jpeg_save_markers(&info, JPEG_APP0 + 1, 0xffff);
    jpeg_read_header(&info, TRUE);
  });
  const bool has_inks = info.out_color_space == JCS_CMYK;
  if (!has_inks) info.out_color_space = JCS_RGB;
  require_pixels(info.image_height, info.image_width);
  const std::int64_t side = std::min(info.image_height, info.image_width);
  while (least_side > 0 && info.scale_denom < 8 && side >= 2 * least_side * info.scale_denom)
    info.scale_denom *= 2;
  Decoded result{{}, exif_of(info)};
  decoder.run([&] { jpeg_start_decompress(&info); });
  result.pixels = new_image(info.output_height, info.output_width, info.output_components);
  const std::int64_t pitch = result.pixels.shape().with(0, 1).elements();
  decoder.run([&] {
    while (info.output_scanline < info.output_height) {
      JSAMPROW row = raw<JSAMPLE>(result.pixels) + (info.output_scanline * pitch);
      jpeg_read_scanlines(&info, &row, 1);
    }
  });
  if (has_inks) result.pixels = from_inks(result.pixels, info.saw_Adobe_marker != FALSE);
  return result;
}

}  // namespace freshet::internal
