// The one matrix product behind both passes.
#pragma once

#include <cstddef>

#include "cpu/simd/vector.h"
#include "cpu/steps.h"

namespace foveal::cpu::FOVEAL_ISA {

// A register tile's sums, one row of b and one element of a must all fit in registers.
constexpr int kTileRows = kRegisters == 32 ? 8 : 6;
constexpr int kTileVectors = 2;

/// GCC keeps the sums in registers only if it unrolls the loops over them early, as the pragmas
/// ask.
template <class Real, int Rows, int Vectors>
[[gnu::always_inline]] inline void multiply_tile(const Product<Real>& product, std::ptrdiff_t row,
                                                 int column) {
  constexpr int kSums = Rows * Vectors;
  const std::ptrdiff_t a_row_stride = product.a_row_stride;
  const Real* a = product.a + row * a_row_stride;
  const Real* b = product.b.data + column;

  // Starting from zero, not from c, keeps the rounding error of long sums small.
  Vector<Real> sums[kSums];
#pragma GCC unroll 16
  for (int i = 0; i < kSums; ++i) sums[i] = Vector<Real>{};

  for (int step = product.depth; step > 0; --step) {
#pragma GCC unroll 16
    for (int i = 0; i < kSums; ++i) {
      sums[i] += splat(a[i / Vectors * a_row_stride]) * load(b + i % Vectors * kWidth<Real>);
    }
    a += product.a_depth_stride;
    b += product.b.pitch;
  }

  const std::ptrdiff_t pitch = product.c.pitch;
  Real* const corner = product.c.data + row * pitch + column;
  const auto c = [&](int i) { return corner + i / Vectors * pitch + i % Vectors * kWidth<Real>; };
  if (product.decay != nullptr) {
#pragma GCC unroll 16
    for (int i = 0; i < kSums; ++i) {
      sums[i] += load(product.decay + column + i % Vectors * kWidth<Real>) * load(c(i));
    }
  } else if (product.accumulate) {
#pragma GCC unroll 16
    for (int i = 0; i < kSums; ++i) sums[i] += load(c(i));
  }
#pragma GCC unroll 16
  for (int i = 0; i < kSums; ++i) store(c(i), sums[i]);
}

/// All columns of `rows` rows, for 0 < rows <= Rows.
template <class Real, int Rows = kTileRows>
void multiply_rows(const Product<Real>& product, int row, int rows) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return multiply_rows<Real, Rows - 1>(product, row, rows);
  }
  static_assert(kTileVectors == 2, "at most one vector may be left over");
  int column = 0;
  for (; column + kWidth<Real> < product.columns; column += kTileVectors * kWidth<Real>) {
    multiply_tile<Real, Rows, kTileVectors>(product, row, column);
  }
  if (column < product.columns) multiply_tile<Real, Rows, 1>(product, row, column);
}

template <class Real>
void multiply(const Product<Real>& product) {
  for (int row = 0; row < product.rows;) {
    // The last two tiles share their rows: a thin one has too few sums to hide their latency.
    const int left = product.rows - row;
    int rows = kTileRows;
    if (left < 2 * kTileRows) rows = left > kTileRows ? left / 2 : left;
    multiply_rows(product, row, rows);
    row += rows;
  }
}

}  // namespace foveal::cpu::FOVEAL_ISA
