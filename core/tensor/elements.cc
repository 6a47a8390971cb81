// Dtype facts and element conversion.
#include "core/tensor/elements.h"

#include <array>

namespace freshet {

std::size_t size_of(DType dtype) {
  static constexpr std::array<std::size_t, 10> kSizes{4, 8, 2, 2, 4, 8, 1, 1, 1, 0};
  return kSizes.at(static_cast<std::size_t>(dtype));
}

std::string_view to_string(DType dtype) {
  static constexpr std::array kNames{"f32", "f64", "f16", "bf16", "i32",
                                     "i64", "u8",  "i8",  "bool", "none"};
  return kNames.at(static_cast<std::size_t>(dtype));
}

namespace internal {

Converter converter(DType from, DType to) {
  return visit_any(from, [to]<class From>(From) {
    return visit_any(to, []<class To>(To) -> Converter {
      return [](const void* source, void* target, std::int64_t count) {
        for (std::int64_t i = 0; i < count; ++i) {
          static_cast<To*>(target)[i] = convert<To>(static_cast<const From*>(source)[i]);
        }
      };
    });
  });
}

}  // namespace internal
}  // namespace freshet
