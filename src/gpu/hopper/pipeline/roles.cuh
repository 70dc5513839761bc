// The variant's tiling, warp specialisation, and ping-pong scheduling (as in FlashAttention-3).
#pragma once

#include "gpu/hopper/ptx/shared_memory.cuh"

namespace foveal::gpu::hopper {

constexpr Tiling kTiling{FOVEAL_TILING};
constexpr Options kOptions{FOVEAL_OPTIONS};
constexpr Pass kPass = kTiling.pass;
constexpr bool kPrecise = kPass == Pass::precise_dq;
constexpr Split kSplit = kTiling.split;
constexpr bool kPaired = kSplit.blocks == 2;
constexpr int kDim = kTiling.dim;
constexpr int kDimV = kTiling.dim_v;
constexpr int kWarpgroups = kTiling.warpgroups;
constexpr int kMathWarps = 4 * kWarpgroups;
constexpr int kTileRows = kTiling.tile_rows;
constexpr int kThreads = kTiling.threads();
constexpr bool kFp8Values = kOptions.fp8_values(kTiling);
constexpr bool kListsTiles = kOptions.mask && kPass != Pass::dbias;
constexpr bool kStartsEarly = kTiling.starts_early(kOptions);
constexpr bool kGathers = kOptions.select;
constexpr int kKeyColumns = kOptions.fp8 ? kDim / 2 : kDim;  ///< Of 16 bits, in a row of Q or K.

/// At the full barrier of a tile that may be gathered, from each loader warp.
constexpr int kLoaderArrivals = kGathers ? 1 + 32 : 1;

// A block's warpgroups share 512 registers per thread index. setmaxnreg gives most to the math.
constexpr int kLoaderRegisters = kTiling.loader_registers(kGathers);
constexpr int kMathRegisters = kTiling.math_registers(kGathers);

template <int kRegisters>
FOVEAL_DEVICE void lower_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
FOVEAL_DEVICE void raise_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

/// From the 128 that each of four warpgroups starts with.
template <int kRegisters>
FOVEAL_DEVICE void set_registers() {
  if constexpr (kRegisters > 128) raise_registers<kRegisters>();
  if constexpr (kRegisters < 128) lower_registers<kRegisters>();
}

/// Which block of a pair this is.
FOVEAL_DEVICE int pair_rank() { return kPaired ? static_cast<int>(blockIdx.x % 2) : 0; }

FOVEAL_DEVICE int warp_index() { return uniform(static_cast<int>(threadIdx.x / 32)); }

/// A kernel's body. Warpgroup 0 holds the producers: the scheduler warp, and three loader warps for
/// the resident rows, the streamed Q or K, and the streamed V or dO. math(n) runs math warpgroup n.
template <class Layout>
FOVEAL_DEVICE void run_roles(const Params& params, auto schedule, auto load_residents,
                             auto stream_scores, auto stream_values, auto math) {
  static_assert(Layout{}.arena.fits(), "the tiling needs too much shared memory");
  if (threadIdx.x == 0) {
    Layout{}.init();
    fence_async_proxy();
  }
  if (kStartsEarly && params.late_heads > 0) {
    __threadfence();  // Drops what L1 holds of earlier kernels. The scheduler warp waits later.
    admit_next_kernel();
  } else {
    wait_for_earlier_kernels();
  }
  if constexpr (kPaired) {
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  } else {
    __syncthreads();
  }
  const int warp = warp_index();
  if (warp < 4) {
    lower_registers<kLoaderRegisters>();
    // In the sliding pass the last two have the same job, and share its code in the cache.
    const int job = kTiling.slides() ? lesser(warp, 2) : warp;
    switch (job) {  // NOLINT(bugprone-switch-missing-default-case)
      case 0:
        return schedule();
      case 1:
        return load_residents();
      case 2:
        return stream_scores();
      case 3:
        if constexpr (!kTiling.slides()) stream_values();
    }
  } else {
    if constexpr (!kTiling.is_split() && !kTiling.slides() && !kTiling.reads_weights())
      raise_registers<kMathRegisters>();
    math(warp / 4 - 1);
  }
}

/// Math warpgroups take turns at one section of their loop, usually the GEMMs, so that the softmax
/// of one overlaps the GEMMs of another. Named barrier 1 + w admits warpgroup w.
class PingPong {
 public:
  FOVEAL_DEVICE explicit PingPong(int warpgroup) : warpgroup_(warpgroup) {
    if (warpgroup == kWarpgroups - 1) signal(kTiling.ping_pong);
  }

  FOVEAL_DEVICE void wait(Section section = Section::gemms) const {
    if (applies(section)) asm volatile("bar.sync %0, 256;" ::"r"(1 + warpgroup_) : "memory");
  }

  FOVEAL_DEVICE void signal(Section section = Section::gemms) const {
    const int next = warpgroup_ == kWarpgroups - 1 ? 0 : warpgroup_ + 1;
    if (applies(section)) asm volatile("bar.arrive %0, 256;" ::"r"(1 + next) : "memory");
  }

  /// A turn in which the warpgroup has nothing to issue.
  FOVEAL_DEVICE void pass() const {
    wait();
    signal();
  }

 private:
  FOVEAL_DEVICE static bool applies(Section section) {
    return section == kTiling.ping_pong && section != Section::none;
  }

  int warpgroup_;
};

}  // namespace foveal::gpu::hopper
