// Moving rows between tensors and scratch memory. Plain loops without branches, which compilers
// vectorise.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cpu/steps.h"

namespace foveal::cpu::FOVEAL_ISA {

inline std::uint32_t to_bits(float value) { return __builtin_bit_cast(std::uint32_t, value); }
inline float from_bits(std::uint32_t bits) { return __builtin_bit_cast(float, bits); }

/// Drops the lowest `count` bits, rounding to the nearest value and ties to even.
inline std::uint32_t round_off(std::uint32_t bits, int count) {
  return (bits + (1U << (count - 1)) - 1 + ((bits >> count) & 1)) >> count;
}

template <class Wide, class Narrow = Wide>
struct Native {
  using Real = Wide;
  using Stored = Narrow;
  static Real widen(Stored value) { return value; }
  static Stored narrow(Real value) { return static_cast<Stored>(value); }
};

struct BFloat16 {
  using Real = float;
  using Stored = std::uint16_t;

  static float widen(Stored value) { return from_bits(std::uint32_t{value} << 16); }

  static Stored narrow(float value) {
    const bool nan = (to_bits(value) & 0x7fffffff) > 0x7f800000;
    return static_cast<Stored>(nan ? 0x7fc0 : round_off(to_bits(value), 16));
  }
};

/// Subnormal halves pass through normal floats only, since the kernels flush subnormal ones.
struct Float16 {
  using Real = float;
  using Stored = std::uint16_t;
  static constexpr std::uint32_t kBiasGap = (127 - 15) << 23;

  static float widen(Stored value) {
    const std::uint32_t magnitude = value & 0x7fffU;
    const std::uint32_t normal = (magnitude << 13) + (magnitude < 0x7c00 ? kBiasGap : 2 * kBiasGap);
    const std::uint32_t small = to_bits(static_cast<float>(static_cast<int>(magnitude)) * 0x1p-24F);
    return from_bits((magnitude < 0x400 ? small : normal) | (value & 0x8000U) << 16);
  }

  static Stored narrow(float value) {
    const std::uint32_t magnitude = to_bits(value) & 0x7fffffff;
    // Floats near 0.5 are 2^-24 apart, as subnormal halves are, so the addition does the rounding.
    const std::uint32_t small = to_bits(from_bits(magnitude) + 0.5F) - to_bits(0.5F);
    std::uint32_t half =
        magnitude < to_bits(0x1p-14F) ? small : round_off(magnitude - kBiasGap, 13);
    half = half < 0x7c00 ? half : 0x7c00;
    half = magnitude > 0x7f800000 ? 0x7e00 : half;
    return static_cast<Stored>(half | (to_bits(value) >> 16 & 0x8000));
  }
};

template <class Type, class Real = typename Type::Real>
void load_row(const void* from, std::int64_t stride, int count, Real factor, Real* __restrict to) {
  const auto* row = static_cast<const typename Type::Stored*>(from);
  if (stride == 1) {
    for (int i = 0; i < count; ++i) to[i] = Type::widen(row[i]) * factor;
  } else {
    for (int i = 0; i < count; ++i) to[i] = Type::widen(row[i * stride]) * factor;
  }
}

template <class Type, class Real = typename Type::Real>
void store_row(const Real* __restrict from, int count, Real factor, void* to, std::int64_t stride) {
  auto* row = static_cast<typename Type::Stored*>(to);
  if (stride == 1) {
    for (int i = 0; i < count; ++i) row[i] = Type::narrow(from[i] * factor);
  } else {
    for (int i = 0; i < count; ++i) row[i * stride] = Type::narrow(from[i] * factor);
  }
}

template <class Type>
constexpr RowCodec<typename Type::Real> kCodec{sizeof(typename Type::Stored), load_row<Type>,
                                               store_row<Type>};

template <class Real>
void add_row(const Real* __restrict from, int count, Real* to, std::int64_t stride) {
  if (stride == 1) {
    for (int i = 0; i < count; ++i) to[i] += from[i];
  } else {
    for (int i = 0; i < count; ++i) to[i * stride] += from[i];
  }
}

template <class Real>
void transpose(Matrix<Real> from, int rows, int columns, Matrix<Real> to) {
  using Quad [[gnu::vector_size(4 * sizeof(Real))]] = Real;
  for (std::ptrdiff_t row = 0; row < rows; row += 4) {
    for (std::ptrdiff_t column = 0; column < columns; column += 4) {
      Quad in[4];
      for (int i = 0; i < 4; ++i) {
        __builtin_memcpy(&in[i], from.data + (row + i) * from.pitch + column, sizeof(Quad));
      }
      // Interleaving the two halves twice is a transposition.
      for (int round = 0; round < 2; ++round) {
        const Quad a = in[0], b = in[1], c = in[2], d = in[3];
        in[0] = Quad{a[0], c[0], a[1], c[1]};
        in[1] = Quad{a[2], c[2], a[3], c[3]};
        in[2] = Quad{b[0], d[0], b[1], d[1]};
        in[3] = Quad{b[2], d[2], b[3], d[3]};
      }
      for (int i = 0; i < 4; ++i) {
        __builtin_memcpy(to.data + (column + i) * to.pitch + row, &in[i], sizeof(Quad));
      }
    }
  }
}

}  // namespace foveal::cpu::FOVEAL_ISA
