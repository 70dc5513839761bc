// Matrices in a wave's registers and in shared memory, and their GEMMs. Nothing from here on
// depends on the vendor.
#pragma once

#ifdef FOVEAL_AMD
#include "gpu/portable/wave/amd.cuh"
#else
#include "gpu/portable/wave/nvidia.cuh"
#endif

namespace foveal::gpu::portable {

constexpr int kThreads = kTiling.waves * kLanes;
static_assert(kSlices == 1 ||
              ((kSlices == 2 || kSlices == 4) && kTiling.parts == 1 && kStepRows == kTileRows));
/// The resident rows of which a thread holds columns.
constexpr int kOwnRows = kWaveRows / 16 * kLaneRows;

FOVEAL_DEVICE int wave_index() { return thread_index() / kLanes; }
/// The first of the wave's resident rows.
FOVEAL_DEVICE int wave_origin() {
  constexpr int kAcross = kTiling.waves / kTiling.parts;
  return (kTiling.parts > 1 ? wave_index() % kAcross : wave_index() / kSlices) * kWaveRows;
}
/// Where a column of the wave's slice lies in the head. Slices take turns by 16 columns, so that a
/// wave has the same place in every swizzled line.
FOVEAL_DEVICE int head_column(int own) {
  if constexpr (kSlices == 1) return own;
  return own / 16 * 16 * kSlices + own % 16 + (wave_index() & (kSlices - 1)) * 16;
}
/// From the lane's first row of a matrix to its r-th.
FOVEAL_DEVICE constexpr int row_step(int r) { return r * (16 / kLaneRows); }
/// The thread's r-th of the block's resident rows.
FOVEAL_DEVICE int block_row(int r) { return wave_origin() + lane_row() + row_step(r); }

/// Over the lanes that differ only in `bits`.
FOVEAL_DEVICE float sum_over(int bits, float x) {
  FOVEAL_UNROLL
  for (int bit = 1; bit < kLanes; bit *= 2)
    x += (bits & bit) != 0 ? from_other_lane(x, bit) : -0.0F;
  return x;
}

FOVEAL_DEVICE float max_over(int bits, float x) {
  FOVEAL_UNROLL
  for (int bit = 1; bit < kLanes; bit *= 2) {
    if ((bits & bit) != 0) x = fmaxf(x, from_other_lane(x, bit));
  }
  return x;
}

/// fp32, at first zeros. A thread has kPerRow columns of each of its kRowCount rows.
template <int kRows, int kColumns>
struct Accumulator {
  static constexpr int kRowCount = kRows / 16 * kLaneRows;
  static constexpr int kPerRow = kColumns / 4;

  float blocks[kRows / 16][kColumns / 16][kLaneRows][4] = {};

  FOVEAL_DEVICE float& at(int r, int i) {
    return blocks[r / kLaneRows][i / 4][r % kLaneRows][i % 4];
  }

  template <class Action>
  FOVEAL_DEVICE void each(Action act) {
    FOVEAL_UNROLL
    for (int i = 0; i < kPerRow; ++i) {
      FOVEAL_UNROLL
      for (int r = 0; r < kRowCount; ++r) act(at(r, i), r, i);
    }
  }
};

/// 16-bit columns of the wave's resident rows, in registers, as a left operand.
template <int kColumns>
struct Rounded {
  Fragment blocks[kWaveRows / 16][kColumns / 16];

  /// Columns i and i + 1 of a row, for even i.
  FOVEAL_DEVICE u32& pair(int r, int i) {
    return blocks[r / kLaneRows][i / 4].words[i % 4 / 2 * kLaneRows + r % kLaneRows];
  }

  template <class Action>
  FOVEAL_DEVICE void each_pair(Action act) {
    FOVEAL_UNROLL
    for (int i = 0; i < kColumns / 4; i += 2) {
      FOVEAL_UNROLL
      for (int r = 0; r < kOwnRows; ++r) act(pair(r, i), r, i);
    }
  }

  [[nodiscard]] FOVEAL_DEVICE Fragment left(int row, int column) const {
    return blocks[row / 16][column / 16];
  }
};

template <int kColumns>
FOVEAL_DEVICE Rounded<kColumns> rounded(Accumulator<kWaveRows, kColumns>& acc) {
  Rounded<kColumns> result;
  result.each_pair([&](u32& pair, int r, int i) { pair = pack(acc.at(r, i), acc.at(r, i + 1)); });
  return result;
}

/// Where a row of a tile comes from. One that is not real becomes zeros.
struct RowSource {
  const Element* data;
  bool real;
};

/// 16-bit rows in shared memory, or their transpose. As an operand, it is the wave's slice.
template <int kColumns, bool kTransposed = false>
struct Tile {
  Corner<kColumns> corner;

  [[nodiscard]] FOVEAL_DEVICE Tile<kColumns, !kTransposed> transposed() const { return {corner}; }

  /// The part from this row and column on.
  [[nodiscard]] FOVEAL_DEVICE Tile from(int row, int column = 0) const {
    return {kTransposed ? corner.from(column, row) : corner.from(row, column)};
  }

  [[nodiscard]] FOVEAL_DEVICE Corner<kColumns> block(int row, int column) const {
    return kTransposed ? corner.from(column, head_column(row))
                       : corner.from(row, head_column(column));
  }

  [[nodiscard]] FOVEAL_DEVICE Fragment left(int row, int column) const {
    return load_fragment<Operand::left, kTransposed>(block(row, column));
  }

  [[nodiscard]] FOVEAL_DEVICE Fragment right(int row, int column) const {
    return load_fragment<Operand::right, kTransposed>(block(row, column));
  }

  /// By one wave.
  template <int kWidth>
  FOVEAL_DEVICE void store(Rounded<kWidth> values) const {
    values.each_pair([&](u32& pair, int r, int i) {
      const Corner<kColumns> block = corner.from(row_step(r), i / 4 * 16);
      *shared_at<u32>(block.at(lane_row(), lane_column() + column_step(i % 4))) = pair;
    });
  }

  /// By the whole block. Columns from `columns` on become zeros.
  template <int kRows, class Source>
  FOVEAL_DEVICE void start_filling(int columns, Source source_of) const {
    constexpr int kRowsAtOnce = kThreads / 8;
    const int own_column = thread_index() % 8 * 8;
    FOVEAL_UNROLL
    for (int first = 0; first < kRows; first += kRowsAtOnce) {
      const int row = first + thread_index() / 8;
      if (kRows % kRowsAtOnce != 0 && row >= kRows) break;
      const RowSource source = source_of(row);
      FOVEAL_UNROLL
      for (int panel = 0; panel < kColumns; panel += 64) {
        start_copy(corner.from(first, panel).at(thread_index() / 8, own_column),
                   reinterpret_cast<const uint4*>(source.data + own_column + panel),
                   source.real && own_column + panel < columns);
      }
    }
  }
};

/// acc += left * transpose(right), where both have kInner columns.
template <int kInner, int kRows, int kColumns, class Left, class Right>
FOVEAL_DEVICE void gemm_add(Accumulator<kRows, kColumns>& acc, const Left& left,
                            const Right& right) {
  FOVEAL_UNROLL
  for (int k = 0; k < kInner; k += 16) {
    Fragment lefts[kRows / 16];
    FOVEAL_UNROLL
    for (int m = 0; m < kRows / 16; ++m) lefts[m] = left.left(16 * m, k);
    FOVEAL_UNROLL
    for (int n = 0; n < kColumns / 16; ++n) {
      const Fragment fragment = right.right(16 * n, k);
      FOVEAL_UNROLL
      for (int m = 0; m < kRows / 16; ++m) multiply_add(acc.blocks[m][n], lefts[m], fragment);
    }
  }
}

/// Adds up the slices' shares of some products. Every slice gets the same bits. The whole block
/// calls this, at most once for a tile.
template <class... Products>
FOVEAL_DEVICE void sum_slices(Products&... products) {
  const auto each_quad = [&](auto act) {
    auto* place = shared_at<float4>(kLayout.partial_sums);
    const auto of = [&](auto& acc) {
      acc.each([&](float& x, int, int i) {
        if (i % 4 != 0) return;
        act(&x, place);
        place += kThreads;
      });
    };
    (of(products), ...);
  };
  each_quad([](float* x, float4* shares) { shares[thread_index()] = {x[0], x[1], x[2], x[3]}; });
  __syncthreads();
  // As a tree, whose additions differ between slices only in the order of their two terms.
  each_quad([](float* x, const float4* shares) {
    const auto other = [&](int bits) { return shares[thread_index() ^ bits * kLanes]; };
    const auto plus = [](float4 a, float4 b) {
      return float4{a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
    };
    float4 sum = plus({x[0], x[1], x[2], x[3]}, other(1));
    if constexpr (kSlices == 4) sum = plus(sum, plus(other(2), other(3)));
    x[0] = sum.x;
    x[1] = sum.y;
    x[2] = sum.z;
    x[3] = sum.w;
  });
}

/// Writes the first `columns` of the thread's r-th row, times `factor`. The whole wave calls this.
template <int kRows, int kColumns>
FOVEAL_DEVICE void store_row(Accumulator<kRows, kColumns>& acc, int r, float factor, Element* row,
                             int columns) {
  FOVEAL_UNROLL
  for (int i = 0; i < kColumns / 4; i += 4) {
    uint2 pairs{pack(acc.at(r, i) * factor, acc.at(r, i + 1) * factor),
                pack(acc.at(r, i + 2) * factor, acc.at(r, i + 3) * factor)};
    const int column = head_column(4 * i) + make_adjacent(pairs);
    if (column < columns) *reinterpret_cast<uint2*>(row + column) = pairs;
  }
}

/// Calls act(first, second, column_step) for the thread's pairs in the first `columns` of a row.
template <int kRows, int kColumns, class Action>
FOVEAL_DEVICE void each_pair_of(Accumulator<kRows, kColumns>& acc, int r, int columns, Action act) {
  FOVEAL_UNROLL
  for (int i = 0; i < kColumns / 4; i += 2) {
    const int step = head_column(column_step(i));
    if (step >= columns - lane_column()) return;
    act(acc.at(r, i), acc.at(r, i + 1), step);
  }
}

}  // namespace foveal::gpu::portable
