#pragma once

#include "gpu/device/device.cuh"
#include "gpu/plan/plan.h"

namespace foveal::gpu {

/// `dot` is rowsum(dout * out). A row that a huge negative bias hides counts as empty: its rounded
/// lse would give weights far above 1, and their overflow would reach the gradients of real keys.
FOVEAL_DEVICE RowStatistics row_statistics(float lse, float dot, float dlse) {
  if (lse < -0x1p24F) return {infinity(), 0.0F};
  return {lse * kLog2E, dot - dlse};
}

/// The ends of a row's two intervals. A dense call has none, since all its rows see something.
FOVEAL_DEVICE int4 visible_ends(const VisibleKeys* rows, i64 row) {
  return rows == nullptr ? int4{0, 0, 0, 1} : __ldg(reinterpret_cast<const int4*>(rows + row));
}

FOVEAL_DEVICE bool sees_nothing(int4 ends) { return ends.x == ends.y && ends.z == ends.w; }

FOVEAL_DEVICE bool sees_nothing(const VisibleKeys* rows, i64 row) {
  return sees_nothing(visible_ends(rows, row));
}

}  // namespace foveal::gpu
