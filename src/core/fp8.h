// What quantising to e4m3 means, on every back end.
//
// Each head of each batch row of q, k and v has a scale, which is a power of two. So a quantised
// value is exact in the operand's own dtype, and kernels without FP8 can run on those values.
#pragma once

#include "core/boundaries.h"
#include "core/ring_step.h"
#include "core/view.h"

namespace foveal {

/// A float for each head of each batch row, by which its e4m3 values are multiplied.
struct HeadScales {
  const float* data = nullptr;
  i64 batch_stride = 0;
  i64 head_stride = 0;

  /// A negative scale would turn a row's maximum into its minimum, and counts as NaN.
  [[nodiscard]] FOVEAL_SHARED float at(i64 batch, i64 head) const {
    const float scale = data[batch * batch_stride + head * head_stride];
    return scale < 0 ? __builtin_bit_cast(float, 0x7fffffffU) : scale;
  }

  /// In [1, 2): what a scale has beyond a power of two.
  [[nodiscard]] FOVEAL_SHARED float mantissa(i64 batch, i64 head) const {
    const u32 bits = __builtin_bit_cast(u32, data[batch * batch_stride + head * head_stride]);
    return __builtin_bit_cast(float, (bits & 0x7fffffU) | 0x3f800000U);
  }
};

/// MX: a power of two for each 32 columns of a row. Value times scale is exact in bf16.
struct BlockScales {
  static constexpr int kColumns = 32;

  View codes{};  ///< e8m0.

  [[nodiscard]] FOVEAL_SHARED float at(u32 batch, u32 row, u32 head, u32 column) const {
    const u32 code =
        codes.at<const unsigned char>(batch, row, head)[column / kColumns * codes.column_stride];
    return __builtin_bit_cast(float, code == 255 ? 0x7fffffffU : code << 23);
  }
};

struct Fp8 {
  bool on = false;
  bool encoded = false;  ///< q, k and v hold e4m3 already.
  /// Their scales, if encoded. Otherwise null, except in a ring step, where they hold each head's
  /// largest magnitude over all ranks, so that every step rounds a token alike.
  HeadScales q{}, k{}, v{};
  /// They were e4m3 and are now 16-bit. To stay exact, q and k were scaled by a power of two only:
  /// the kernels apply the mantissas of their scales.
  bool decoded = false;
  bool blocks = false;  ///< They are encoded with BlockScales, and have no HeadScales.
};

/// Which of one side's local rows are tokens. Only those count toward a scale.
struct RealRows {
  Boundaries boundaries;
  RowMap map;

  /// Reads nothing out of bounds, even from bad boundaries.
  [[nodiscard]] FOVEAL_SHARED bool holds(int batch, int local_row) const {
    if (!map.takes_part(local_row)) return false;
    const int row = map.global(local_row);
    if (row >= boundaries.rows) return false;
    if (boundaries.segment_ids.given) return boundaries.segment_ids.at(row, batch) != 0;
    if (boundaries.slots == 0) return false;
    const Interval rows = boundaries.slot(boundaries.cu_seqlens.given ? slot_of(row) : batch).rows;
    return row >= rows.begin && row < rows.end;
  }

 private:
  /// The last slot that starts at or before the row, or else the first.
  [[nodiscard]] FOVEAL_SHARED int slot_of(int row) const {
    int low = 0;
    for (int high = boundaries.slots; high - low > 1;) {
      const int middle = low + (high - low) / 2;
      (boundaries.cu_seqlens.at(middle) <= row ? low : high) = middle;
    }
    return low;
  }
};

/// One of q, k and v.
struct Fp8Operand {
  View view;
  HeadScales scales;  ///< As in Fp8.
  RealRows real;
  int rows = 0;
  int heads = 0;
  int columns = 0;
  BlockScales blocks{};

  /// A copy at `data`, with `pitch` elements for each head of a row.
  [[nodiscard]] FOVEAL_SHARED View dense(void* data, i64 pitch) const {
    return {data, pitch * heads * rows, pitch * heads, pitch};
  }
};

namespace e4m3 {

FOVEAL_SHARED u32 bits_of(float value) { return __builtin_bit_cast(u32, value); }
FOVEAL_SHARED float from_bits(u32 bits) { return __builtin_bit_cast(float, bits); }

/// Bits that order as magnitudes do. An infinity or a NaN sets no scale, and gives 0.
FOVEAL_SHARED u32 magnitude(float value) {
  const u32 bits = bits_of(value) & 0x7fffffffU;
  return bits < 0x7f800000U ? bits : 0;
}

FOVEAL_SHARED float decode(u32 code) {
  const u32 size = code & 0x7fU;
  const float normal = from_bits(size == 0x7f ? 0x7fffffffU : (size << 20) + (120U << 23));
  const float value = size < 8 ? static_cast<float>(size) * 0x1p-9F : normal;
  return (code & 0x80U) != 0 ? -value : value;
}

/// The scale of one head.
class Grid {
 public:
  /// The least power of two, from 2^-100, that brings the largest magnitude() to 448 or below.
  FOVEAL_SHARED Grid(u32 largest, bool float16)
      : exponent_(greater((largest + 0x1fffffU) >> 23, 35U) - 8),
        limit_(lesser((float16 ? 0x1.ep15F : 0x1.ep127F) * inverse(), 448.0F)) {}

  [[nodiscard]] FOVEAL_SHARED float scale() const { return from_bits(exponent_ << 23); }

  /// In units of the scale, and not yet rounded. e4m3 has no infinity, so that becomes NaN.
  [[nodiscard]] FOVEAL_SHARED float scaled(float value) const {
    return clamped(value * inverse(), -limit_, limit_) + value * 0.0F;
  }

  /// The nearest e4m3 value, ties to even, in true units.
  [[nodiscard]] FOVEAL_SHARED float rounded(float value) const {
    const float x = scaled(value);
    // Adding `big` rounds x as e4m3 does: to four significant bits, and to a multiple of 2^-9.
    const float big = from_bits(greater(bits_of(x) & 0x7f800000U, 121U << 23) + (20U << 23)) * 1.5F;
    return ((x + big) - big) * scale();
  }

 private:
  [[nodiscard]] FOVEAL_SHARED float inverse() const { return from_bits((254 - exponent_) << 23); }

  u32 exponent_;  // With float's bias.
  float limit_;   // e4m3's largest, or less where that would be its dtype's infinity.
};

}  // namespace e4m3
}  // namespace foveal
