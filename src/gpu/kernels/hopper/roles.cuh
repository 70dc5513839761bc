// The variant's tiling, and how a block's warpgroups share registers and the tensor cores.
#pragma once

#include "gpu/kernels/hopper/shared_memory.cuh"

namespace foveal::gpu::hopper {

constexpr Tiling kTiling{FOVEAL_TILING};
constexpr Options kOptions{FOVEAL_OPTIONS};
constexpr Pass kPass = kTiling.pass;
constexpr int kDim = kTiling.dim;
constexpr int kDimV = kTiling.dim_v;
constexpr int kWarpgroups = kTiling.warpgroups;
constexpr int kMathWarps = 4 * kWarpgroups;
constexpr int kTileRows = kTiling.tile_rows;
constexpr int kThreads = kTiling.threads();
constexpr bool kFp8Values = kOptions.fp8_values(kTiling);
constexpr int kKeyColumns = kOptions.fp8 ? kDim / 2 : kDim;  ///< Of 16 bits, in a row of Q or K.

// The four warps of warpgroup 0. The math warpgroups follow it.
enum class Loader : int { scheduler, resident, scores, values };

// 512 registers per thread of a warpgroup are there to be shared.
constexpr int kLoaderRegisters = kWarpgroups == 3 ? 32 : 24;
constexpr int kMathRegisters = kWarpgroups == 3 ? 160 : 240;

template <int kRegisters>
FOVEAL_DEVICE void keep_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
FOVEAL_DEVICE void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

FOVEAL_DEVICE int warp_index() { return uniform(static_cast<int>(threadIdx.x / 32)); }

/// Thread 0 sets up the barriers, and then the block meets.
template <class Layout>
FOVEAL_DEVICE void set_up() {
  static_assert(Layout{}.arena.fits(), "the tiling needs too much shared memory");
  if (threadIdx.x == 0) {
    Layout{}.init();
    fence_async_proxy();
  }
  wait_for_earlier_kernels();
  __syncthreads();
}

/// Math warpgroups do the tiling's step in turn, so that one's other work falls into the time in
/// which the rest use the unit for it. Named barrier 1 + w admits warpgroup w.
class Turns {
 public:
  FOVEAL_DEVICE explicit Turns(int warpgroup) : warpgroup_(warpgroup) {
    if (warpgroup == kWarpgroups - 1) pass(kTiling.turn);
  }

  FOVEAL_DEVICE void take(Turn step = Turn::products) const {
    if (applies(step)) asm volatile("bar.sync %0, 256;" ::"r"(1 + warpgroup_) : "memory");
  }

  FOVEAL_DEVICE void pass(Turn step = Turn::products) const {
    const int next = warpgroup_ == kWarpgroups - 1 ? 0 : warpgroup_ + 1;
    if (applies(step)) asm volatile("bar.arrive %0, 256;" ::"r"(1 + next) : "memory");
  }

 private:
  FOVEAL_DEVICE static bool applies(Turn step) {
    return step == kTiling.turn && step != Turn::none;
  }

  int warpgroup_;
};

}  // namespace foveal::gpu::hopper
