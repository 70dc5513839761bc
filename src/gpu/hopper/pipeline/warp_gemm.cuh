// A GEMM by one warp alone. wgmma needs all four warps of a warpgroup, so a rare path that only one
// of them takes uses mma.sync. On Hopper the two round alike, and give the same bits.
#pragma once

#include "gpu/hopper/pipeline/tile.cuh"

namespace foveal::gpu::hopper {

/// d (16 x 8) += a (16 x 16) * b (16 x 8).
FOVEAL_DEVICE void add_product(float* d, const u32 (&a)[4], u32 b_low, u32 b_high) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." FOVEAL_ELEMENT "." FOVEAL_ELEMENT
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high));
}

/// The warp's rows of acc = a * b^T, where `a` is an item's Resident.
template <int kRows, int kColumns>
FOVEAL_DEVICE void multiply_in_warp(Accumulator<kRows>& acc, const auto& a, u32 item,
                                    Tile<kRows, kColumns> b) {
  // Without the shuffle, ptxas would compute the addresses outside the rare path.
  const u32 thread = (__shfl_xor_sync(kAllLanes, threadIdx.x, 1) ^ 1) % 128;
  acc.clear();
#pragma unroll 1
  for (int step = 0; step < kColumns / 16; ++step) {
    u32 left[4];
    a.read(item, step, left, thread);
    FOVEAL_UNROLL
    for (int row = 0; row < kRows; row += 16) {
      u32 x[4];
      Tile<kRows, kColumns>{b.offset + row * 128}.read(step, x, thread % 32);
      add_product(&acc.x[row / 2], left, x[0], x[2]);
      add_product(&acc.x[row / 2 + 4], left, x[1], x[3]);
    }
  }
}

}  // namespace foveal::gpu::hopper
