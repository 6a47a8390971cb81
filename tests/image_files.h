// Image files for tests, encoded by libpng and libjpeg.
#pragma once

#include "tests/support.h"

struct PngForm {
  /// As PNG numbers them: 0 grey, 2 RGB, 3 palette, 4 grey and alpha, 6 RGB and alpha.
  int colour = 2;
  int bits = 8;
  bool interlaced = false;
  /// Three bytes for each entry.
  std::string palette{};
};
/// `rows` are packed as the file holds them.
std::string png_file(int height, int width, const std::string& rows, const PngForm& form = {});

struct JpegForm {
  bool progressive = false;
  /// EXIF's; 0 for none.
  int orientation = 0;
};
/// From u8 [height, width, channels]: grey, RGB, or CMYK as Adobe stores it.
std::string jpeg_file(const fr::Tensor& image, const JpegForm& form = {});

fr::Tensor painted(int height, int width, int channels,
                   const std::function<int(int y, int x, int channel)>& pixel);
