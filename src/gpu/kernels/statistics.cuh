#pragma once

#include "gpu/kernels/device.cuh"
#include "gpu/kernels/plan.h"

namespace foveal::gpu {

/// `dot` is rowsum(dout * out).
FOVEAL_DEVICE RowStatistics row_statistics(float lse, float dot, float dlse) {
  if (lse == -infinity()) return {infinity(), 0.0F};
  return {lse * kLog2E, dot - dlse};
}

}  // namespace foveal::gpu
