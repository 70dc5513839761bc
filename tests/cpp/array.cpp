#include "array.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace foveal::test {
namespace {

int element_bytes(DType dtype) {
  if (dtype == DType::float64) return 8;
  return dtype == DType::float32 ? 4 : 2;
}

struct HalfFormat {
  explicit HalfFormat(DType dtype)
      : fraction(dtype == DType::float16 ? 10 : 7),
        lowest_exponent(dtype == DType::float16 ? -14 : -126),
        infinity(0x7fff >> fraction << fraction) {}

  int fraction;
  int lowest_exponent;
  int infinity;
};

template <class T>
T read(const std::byte* from) {
  T value;
  std::memcpy(&value, from, sizeof(T));
  return value;
}

template <class T>
void write(std::byte* to, T value) {
  std::memcpy(to, &value, sizeof(T));
}

}  // namespace

std::uint16_t encode_half(double value, DType dtype) {
  const HalfFormat format(dtype);
  if (std::isnan(value)) return 0x7fff;
  int magnitude = format.infinity;
  if (std::isfinite(value)) {
    const int exponent = std::max(std::ilogb(value), format.lowest_exponent);
    const double units = std::nearbyint(std::ldexp(std::abs(value), format.fraction - exponent));
    magnitude = std::min(magnitude, ((exponent - format.lowest_exponent) << format.fraction) +
                                        static_cast<int>(units));
  }
  return static_cast<std::uint16_t>(magnitude | (std::signbit(value) ? 0x8000 : 0));
}

double decode_half(std::uint16_t bits, DType dtype) {
  const HalfFormat format(dtype);
  const int magnitude = bits & 0x7fff;
  if (magnitude > format.infinity) return NAN;
  const int steps = std::max((magnitude >> format.fraction) - 1, 0);
  const double value = magnitude == format.infinity
                           ? INFINITY
                           : std::ldexp(magnitude - (steps << format.fraction),
                                        format.lowest_exponent + steps - format.fraction);
  return bits == magnitude ? value : -value;
}

Array::Array(DType dtype, Index extent, Layout layout) : dtype_(dtype), extent_(extent) {
  const i64 rows = extent.row;
  const i64 heads = extent.head;
  const i64 columns = extent.column;
  switch (layout) {
    case Layout::contiguous:
      strides_ = {nullptr, rows * heads * columns, heads * columns, columns, 1};
      break;
    case Layout::heads_first:
      strides_ = {nullptr, rows * heads * columns, columns, rows * columns, 1};
      break;
    case Layout::scattered: {
      const i64 head = 2 * columns + 3;
      strides_ = {nullptr, rows * heads * head, -heads * head, head, 2};
      origin_ = extent.batch > 0 && rows > 0 ? (rows - 1) * heads * head : 0;
      break;
    }
    case Layout::broadcast:
      strides_ = {nullptr, 0, 0, 0, 0};
      break;
  }
  const i64 elements = layout == Layout::broadcast ? 1 : extent.batch * strides_.batch_stride;
  bytes_.assign(elements * element_bytes(dtype), std::byte{0xff});
}

i64 Array::byte_offset(Index index) const {
  return (origin_ + index.batch * strides_.batch_stride + index.row * strides_.row_stride +
          index.head * strides_.head_stride + index.column * strides_.column_stride) *
         element_bytes(dtype_);
}

double Array::get(Index index) const {
  const std::byte* from = &bytes_[byte_offset(index)];
  if (dtype_ == DType::float64) return read<double>(from);
  if (dtype_ == DType::float32) return read<float>(from);
  return decode_half(read<std::uint16_t>(from), dtype_);
}

void Array::set(Index index, double value) {
  std::byte* to = &bytes_[byte_offset(index)];
  if (dtype_ == DType::float64) return write(to, value);
  if (dtype_ == DType::float32) return write(to, static_cast<float>(value));
  write(to, encode_half(value, dtype_));
}

View Array::view() {
  View view = strides_;
  view.data = bytes_.data() + byte_offset({});
  return view;
}

Tensor Array::tensor(int first, int end) {
  const std::array shape{extent_.batch, extent_.row, extent_.head, extent_.column};
  const std::array strides{strides_.batch_stride, strides_.row_stride, strides_.head_stride,
                           strides_.column_stride};
  Tensor tensor{.data = view().data, .dtype = dtype_, .rank = end - first};
  std::copy(shape.begin() + first, shape.begin() + end, tensor.shape.begin());
  std::copy(strides.begin() + first, strides.begin() + end, tensor.strides.begin());
  return tensor;
}

}  // namespace foveal::test
