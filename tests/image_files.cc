// Image files for tests.
#include "tests/image_files.h"

#include <cstdio>
#include <cstdlib>

// clang-format off: it needs <cstdio> first
#include <jpeglib.h>
#include <png.h>
// clang-format on

std::string png_file(int height, int width, const std::string& rows, const PngForm& form) {
  std::string file;
  png_structp png = png_create_write_struct(PNG_LIBPNG_VER_STRING, nullptr, nullptr, nullptr);
  png_infop info = png_create_info_struct(png);
  const auto append = [](png_structp self, png_bytep bytes, std::size_t count) {
    static_cast<std::string*>(png_get_io_ptr(self))->append(bytes, bytes + count);
  };
  png_set_write_fn(png, &file, append, [](png_structp) {});
  png_set_IHDR(png, info, width, height, form.bits, form.colour, form.interlaced ? 1 : 0, 0, 0);
  if (!form.palette.empty())
    png_set_PLTE(png, info, reinterpret_cast<png_const_colorp>(form.palette.data()),
                 static_cast<int>(form.palette.size() / 3));
  png_write_info(png, info);
  for (int row = 0, count = png_set_interlace_handling(png) * height; row < count; ++row)
    png_write_row(png, reinterpret_cast<png_const_bytep>(rows.data()) +
                           (row % height * rows.size() / height));
  png_write_end(png, nullptr);
  png_destroy_write_struct(&png, &info);
  return file;
}

std::string jpeg_file(const fr::Tensor& image, const JpegForm& form) {
  jpeg_compress_struct info{};
  jpeg_error_mgr errors{};
  info.err = jpeg_std_error(&errors);
  jpeg_create_compress(&info);
  unsigned char* bytes = nullptr;
  unsigned long size = 0;
  jpeg_mem_dest(&info, &bytes, &size);
  info.image_height = image.shape()[0];
  info.image_width = image.shape()[1];
  info.input_components = static_cast<int>(image.shape()[2]);
  info.in_color_space =
      std::array{JCS_GRAYSCALE, JCS_UNKNOWN, JCS_RGB, JCS_CMYK}.at(image.shape()[2] - 1);
  jpeg_set_defaults(&info);
  jpeg_set_quality(&info, 100, TRUE);
  if (form.progressive) jpeg_simple_progression(&info);
  jpeg_start_compress(&info, TRUE);
  std::string exif("Exif\0\0MM\0*\0\0\0\x08\0\1\1\x12\0\3\0\0\0\1\0?\0\0\0\0\0\0", 32);
  exif[25] = static_cast<char>(form.orientation);
  if (form.orientation > 0)
    jpeg_write_marker(&info, JPEG_APP0 + 1, reinterpret_cast<const JOCTET*>(exif.data()),
                      exif.size());
  for (std::int64_t y = 0; y < image.shape()[0]; ++y) {
    std::vector<std::uint8_t> pixels = image.rows(y, y + 1).to_vector<std::uint8_t>();
    JSAMPROW row = pixels.data();
    jpeg_write_scanlines(&info, &row, 1);
  }
  jpeg_finish_compress(&info);
  jpeg_destroy_compress(&info);
  std::string file(bytes, bytes + size);
  std::free(bytes);
  return file;
}

fr::Tensor painted(int height, int width, int channels,
                   const std::function<int(int, int, int)>& pixel) {
  std::vector<std::uint8_t> values(static_cast<std::size_t>(height) * width * channels);
  for (int i = 0; i < std::ssize(values); ++i)
    values[i] = pixel(i / channels / width, i / channels % width, i % channels);
  return {values, {height, width, channels}};
}
