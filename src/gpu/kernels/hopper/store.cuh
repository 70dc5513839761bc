// From accumulators straight to global memory, row by row, so that any rows can be left out.
#pragma once

#include "gpu/kernels/hopper/tile.cuh"

namespace foveal::gpu::hopper {

/// Of two lanes `distance` apart, the lower trades its `high` for the upper one's `low`.
FOVEAL_DEVICE void trade(u32& low, u32& high, int distance) {
  const bool upper = (threadIdx.x & distance) != 0;
  const u32 received = __shfl_xor_sync(kAllLanes, upper ? low : high, distance);
  low = upper ? received : low;
  high = upper ? high : received;
}

/// Writes the first `columns` of one of the thread's rows, times `factor`, if `wanted`. The four
/// lanes of a row first transpose their pairs, so that each stores 16 bytes.
template <int kColumns>
FOVEAL_DEVICE void store_row(Sums<kColumns>& sums, int half, float factor, Element* row,
                             int columns, bool wanted) {
  const int first = 4 * thread_column();
  const int limit = wanted ? columns - first : 0;
  FOVEAL_UNROLL
  for (int column = 0; column < kColumns; column += 32) {
    u32 x[4];
    FOVEAL_UNROLL
    for (int j = 0; j < 4; ++j) {
      const int i = column / 4 + 2 * j;
      x[j] = pack(sums.at(half, i) * factor, sums.at(half, i + 1) * factor);
    }
    trade(x[0], x[1], 1);
    trade(x[2], x[3], 1);
    trade(x[0], x[2], 2);
    trade(x[1], x[3], 2);
    store_if(column < limit, row + first + column, {x[0], x[1], x[2], x[3]});
  }
}

/// The same, added to an fp32 row.
template <int kColumns>
FOVEAL_DEVICE void add_row(Sums<kColumns>& sums, int half, float factor, float* row, int columns,
                           bool wanted) {
  const int limit = wanted ? columns : 0;
  u64 first = reinterpret_cast<u64>(row + thread_column());
  asm("" : "+l"(first));  // Or the compiler computes every address from the start.
  FOVEAL_UNROLL
  for (int column = 0; column < kColumns; column += 8) {
    asm volatile(
        "{ .reg .pred p; setp.lt.s32 p, %3, %4; @p red.global.add.v2.f32 [%0], {%1, %2}; }" ::"l"(
            first + 4 * column),
        "f"(sums.at(half, column / 4) * factor), "f"(sums.at(half, column / 4 + 1) * factor),
        "r"(column), "r"(limit));
  }
}

}  // namespace foveal::gpu::hopper
