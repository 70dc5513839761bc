// Calls without tensors, for tests of the schedules that the host chooses.
#pragma once

#include "gpu/hopper/family.h"
#include "gpu/schedule/schedule.h"

namespace foveal::gpu {

inline const Platform& on_hopper() {
  static const Platform platform{hopper::family(), hopper::family().typical_targets.front()};
  return platform;
}

inline std::vector<Schedule> schedules_of(const Call& call) {
  return backward_schedules(call, on_hopper());
}

inline Call batch_of(const Shape& shape, bool causal = true) {
  Call call;
  call.dtype = DType::bfloat16;
  call.shape = shape;
  call.queries.rows = shape.q_rows;
  call.keys.rows = shape.k_rows;
  call.queries.slots = call.keys.slots = shape.batch;
  call.mask.causal = causal;
  return call;
}

inline Call batch_of(int batch, int rows, int heads, int kv_heads, int dim, bool causal = true) {
  return batch_of({batch, rows, rows, heads, kv_heads, dim, dim}, causal);
}

}  // namespace foveal::gpu
