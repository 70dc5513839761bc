// The fp32 accumulators that a backward schedule needs.
#pragma once

#include "gpu/schedule/schedule.h"

namespace foveal::gpu {

/// In floats.
struct Accumulators {
  int key_parts = 0;  ///< For each key head. A deterministic call adds several in a fixed order.
  i64 dq = 0, dk = 0, dv = 0;

  /// `keys` is the schedule's last launch.
  Accumulators(const Call& call, const Launch& keys) {
    const Shape& shape = call.shape;
    if (is_fused(keys.variant->pass)) {
      const i64 rows = i64{shape.batch} * shape.q_rows * shape.heads;
      dq = ceil_div<i64>(rows, 8) * 8 * keys.variant->dq_layout.columns;
    }
    // In a ring step, dk and dv are fp32 accumulators already. Where dv is added to dk, only sums
    // that start from zero are the same in either order.
    const bool needed =
        call.ring_step.given()
            ? call.dv_in_dk && call.deterministic
            : call.dv_in_dk || keys.heads_per_item != shape.group() || keys.item_queries > 0;
    if (!needed) return;
    key_parts = call.deterministic ? shape.group() / keys.heads_per_item : 1;
    const i64 rows = i64{shape.batch} * shape.k_rows * shape.kv_heads * key_parts;
    dk = rows * shape.dim;
    if (!call.dv_in_dk) dv = rows * shape.dim_v;
  }

  [[nodiscard]] i64 total() const { return dq + dk + dv; }

  [[nodiscard]] View key_view(const Shape& shape, float* data, i64 columns) const {
    const i64 row = columns * shape.kv_heads * key_parts;
    return {data, shape.k_rows * row, row, columns};
  }
};

}  // namespace foveal::gpu
