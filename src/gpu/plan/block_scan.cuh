#pragma once

#include "gpu/device/device.cuh"
#include "gpu/plan/plan.h"

namespace foveal::gpu {

/// Returns `total` plus the values of all earlier threads, and adds the whole block's to `total`.
/// Every thread of a planning block must call it.
template <int kThreads = kPlanThreads>
FOVEAL_DEVICE int block_scan(int value, int& total) {
  static_assert(kThreads <= 32 * 32, "one warp scans the warps' sums");
  __shared__ int warp_sums[32];
  const auto scan_warp = [](int x) {
    for (int distance = 1; distance < 32; distance *= 2) {
      const int earlier = __shfl_up_sync(kAllLanes, x, distance);
      if (lane_index() >= distance) x += earlier;
    }
    return x;
  };
  const int warp = static_cast<int>(threadIdx.x / 32);
  const int through_lane = scan_warp(value);
  __syncthreads();
  if (lane_index() == 31) warp_sums[warp] = through_lane;
  __syncthreads();
  const int through_warp = scan_warp(lane_index() < kThreads / 32 ? warp_sums[lane_index()] : 0);
  const int before_warp = __shfl_sync(kAllLanes, through_warp, warp) - warp_sums[warp];
  const int result = total + before_warp + through_lane - value;
  total += __shfl_sync(kAllLanes, through_warp, 31);
  return result;
}

}  // namespace foveal::gpu
