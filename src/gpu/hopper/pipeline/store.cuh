// Between registers and global memory, row by row, so that any rows can be left out.
#pragma once

#include "gpu/hopper/pipeline/tile.cuh"

namespace foveal::gpu::hopper {

/// Of two lanes `distance` apart, the lower swaps its `high` for the upper one's `low`.
FOVEAL_DEVICE void swap_lanes(u32& low, u32& high, int distance) {
  const bool upper = (threadIdx.x & distance) != 0;
  const u32 received = __shfl_xor_sync(kAllLanes, upper ? low : high, distance);
  low = upper ? received : low;
  high = upper ? high : received;
}

/// Between the four lanes of a row: from a pair of every eight columns each, to eight columns side
/// by side, or back.
FOVEAL_DEVICE void transpose_pairs(u32& x0, u32& x1, u32& x2, u32& x3) {
  swap_lanes(x0, x1, 1);
  swap_lanes(x2, x3, 1);
  swap_lanes(x0, x2, 2);
  swap_lanes(x1, x3, 2);
}

/// Reads the first `columns[half]` of the thread's two rows. The rest become zeros.
template <int kColumns>
FOVEAL_DEVICE void load_rows(Operand<kColumns>& operand, const Element* const (&rows)[2],
                             const int (&columns)[2]) {
  const uint4* pieces[2];
  int limits[2];
  FOVEAL_UNROLL
  for (int half = 0; half < 2; ++half) {
    pieces[half] = reinterpret_cast<const uint4*>(rows[half] + 4 * thread_column());
    limits[half] = columns[half] - 4 * thread_column();
    asm("" : "+l"(pieces[half]), "+r"(limits[half]));  // Or each load gets its own of both.
  }
  const auto each_piece = [&](auto visit) {
    FOVEAL_UNROLL
    for (int i = 0; i < kColumns / 16; ++i) visit(i / 2 * 32, i % 2, &operand.x[i / 2 * 8 + i % 2]);
  };
  each_piece([&](int column, int half, u32* x) {
    const uint4 pairs = column < limits[half] ? __ldcg(pieces[half] + column / 8) : uint4{};
    x[0] = pairs.x, x[2] = pairs.y, x[4] = pairs.z, x[6] = pairs.w;
  });
  operand.pin();
  each_piece([](int, int, u32* x) { transpose_pairs(x[0], x[2], x[4], x[6]); });
  operand.pin();
}

/// Writes the first `columns` of one of the thread's rows, times `factor`, if `wanted`. The four
/// lanes of a row first transpose their pairs, so that each stores 16 bytes.
template <int kColumns>
FOVEAL_DEVICE void store_row(Accumulator<kColumns>& acc, int half, float factor, Element* row,
                             int columns, bool wanted) {
  const int first = 4 * thread_column();
  const int limit = wanted ? columns - first : 0;
  FOVEAL_UNROLL
  for (int column = 0; column < kColumns; column += 32) {
    u32 x[4];
    FOVEAL_UNROLL
    for (int j = 0; j < 4; ++j) {
      const int i = column / 4 + 2 * j;
      x[j] = 4 * i < kColumns ? pack(acc.at(half, i) * factor, acc.at(half, i + 1) * factor) : 0;
    }
    transpose_pairs(x[0], x[1], x[2], x[3]);
    store_if(column < limit, row + first + column, {x[0], x[1], x[2], x[3]});
  }
}

/// Like store_row(), but adds `earlier` times the `carried` row, and stores where `carry` says.
template <int kColumns>
FOVEAL_DEVICE void merge_row(Accumulator<kColumns>& acc, int half, float factor, Element* row,
                             int columns, RowCarry carry, float earlier, float* carried) {
  // As many loads as there are registers for.
  constexpr int kPiece = lesser(kColumns & -kColumns, kTiling.is_split() ? 32 : 64);
  auto* pairs = reinterpret_cast<float2*>(carried + thread_column());
  FOVEAL_UNROLL
  for (int first = 0; first < kColumns; first += kPiece) {
    Accumulator<kPiece> merged;
    float2 old[kPiece / 8];
    FOVEAL_UNROLL
    for (int j = 0; j < kPiece / 8; ++j) {
      const bool wanted = carry.loads && first + 8 * j < columns;
      old[j] = wanted ? __ldcs(pairs + first / 2 + 4 * j) : float2{0, 0};
    }
    FOVEAL_UNROLL
    for (int j = 0; j < kPiece / 8; ++j) {
      const float2 pair{fmaf(old[j].x, earlier, acc.at(half, first / 4 + 2 * j) * factor),
                        fmaf(old[j].y, earlier, acc.at(half, first / 4 + 2 * j + 1) * factor)};
      if (carry.stores && first + 8 * j < columns) __stcs(pairs + first / 2 + 4 * j, pair);
      merged.at(half, 2 * j) = pair.x;
      merged.at(half, 2 * j + 1) = pair.y;
    }
    const int rest = kPiece < 32 ? lesser(columns - first, kPiece) : columns - first;
    store_row(merged, half, 1.0F, row + first, rest, carry.finishes);
  }
}

/// Like store_row(), added to an fp32 row.
template <int kColumns>
FOVEAL_DEVICE void add_row(Accumulator<kColumns>& acc, int half, float factor, float* row,
                           int columns, bool wanted) {
  const int limit = wanted ? columns : 0;
  u64 first = reinterpret_cast<u64>(row + thread_column());
  asm("" : "+l"(first));  // Or the compiler computes every address from the start.
  FOVEAL_UNROLL
  for (int column = 0; column < kColumns; column += 8) {
    asm volatile(
        "{ .reg .pred p; setp.lt.s32 p, %3, %4; @p red.global.add.v2.f32 [%0], {%1, %2}; }" ::"l"(
            first + 4 * column),
        "f"(acc.at(half, column / 4) * factor), "f"(acc.at(half, column / 4 + 1) * factor),
        "r"(column), "r"(limit));
  }
}

}  // namespace foveal::gpu::hopper
