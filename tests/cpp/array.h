// Tensors that own their memory, in any dtype and layout.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/view.h"
#include "foveal/tensor.h"

namespace foveal::test {

enum class Layout : std::uint8_t {
  contiguous,
  heads_first,  ///< [batch, head, row, column].
  scattered,    ///< Columns two apart, gaps between heads, and rows in descending order.
  broadcast,    ///< One element, every stride 0.
};

struct Index {
  int batch = 0;
  int row = 0;
  int head = 0;
  int column = 0;
};

/// Rounds to the nearest value of a 16-bit dtype, by arithmetic rather than by the library's bits.
std::uint16_t encode_half(double value, DType dtype);
double decode_half(std::uint16_t bits, DType dtype);

/// [batch, row, head, column], at first all NaN.
class Array {
 public:
  Array(DType dtype, Index extent, Layout layout = Layout::contiguous);

  [[nodiscard]] double get(Index index) const;
  void set(Index index, double value);

  template <class Visit>
  void for_each(const Visit& visit) const {
    for (int batch = 0; batch < extent_.batch; ++batch) {
      for (int row = 0; row < extent_.row; ++row) {
        for (int head = 0; head < extent_.head; ++head) {
          for (int column = 0; column < extent_.column; ++column) {
            visit(Index{batch, row, head, column});
          }
        }
      }
    }
  }

  [[nodiscard]] View view();
  /// The axes [first, end) of the four.
  [[nodiscard]] Tensor tensor(int first, int end);

  [[nodiscard]] DType dtype() const { return dtype_; }
  [[nodiscard]] Index extent() const { return extent_; }
  [[nodiscard]] const std::vector<std::byte>& bytes() const { return bytes_; }

 private:
  [[nodiscard]] i64 byte_offset(Index index) const;

  DType dtype_;
  Index extent_;
  View strides_;
  i64 origin_ = 0;
  std::vector<std::byte> bytes_;
};

/// A contiguous tensor over `values`, which stay the caller's.
template <class T>
Tensor dense_view(std::vector<T>& values, DType dtype, const std::vector<i64>& shape) {
  Tensor tensor{.data = values.data(), .dtype = dtype, .rank = static_cast<int>(shape.size())};
  i64 stride = 1;
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    tensor.shape[axis] = shape[axis];
    tensor.strides[axis] = stride;
    stride *= shape[axis];
  }
  return tensor;
}

}  // namespace foveal::test
