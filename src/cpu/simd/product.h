// The one matrix product behind both passes.
#pragma once

#include <cstddef>

#include "cpu/simd/vector.h"
#include "cpu/steps.h"

namespace foveal::cpu::FOVEAL_ISA {

// A register tile's sums, one row of b and one element of a must all fit in registers.
constexpr int kTileRows = kRegisters == 32 ? 8 : 6;
constexpr int kTileVectors = 2;

template <class Real, int Rows, int Vectors>
void multiply_tile(const Product<Real>& product, std::ptrdiff_t row, int column) {
  const std::ptrdiff_t a_row_stride = product.a_row_stride;
  const Real* a = product.a + row * a_row_stride;
  const Real* b = product.b.data + column;

  // Starting from zero, not from c, keeps the rounding error of long sums small.
  Vector<Real> sums[Rows][Vectors] = {};
  for (int step = product.depth; step > 0; --step) {
    Vector<Real> b_row[Vectors];
    for (int v = 0; v < Vectors; ++v) b_row[v] = load(b + v * kWidth<Real>);
    for (int r = 0; r < Rows; ++r) {
      const Vector<Real> element = splat(a[r * a_row_stride]);
      for (int v = 0; v < Vectors; ++v) sums[r][v] += element * b_row[v];
    }
    a += product.a_depth_stride;
    b += product.b.pitch;
  }

  const std::ptrdiff_t pitch = product.c.pitch;
  Real* const c = product.c.data + row * pitch + column;
  if (product.accumulate) {
    for (int v = 0; v < Vectors; ++v) {
      const int offset = v * kWidth<Real>;
      const Vector<Real> decay =
          product.decay != nullptr ? load(product.decay + column + offset) : splat<Real>(1);
      for (int r = 0; r < Rows; ++r) sums[r][v] += decay * load(c + r * pitch + offset);
    }
  }
  for (int r = 0; r < Rows; ++r) {
    for (int v = 0; v < Vectors; ++v) store(c + r * pitch + v * kWidth<Real>, sums[r][v]);
  }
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
