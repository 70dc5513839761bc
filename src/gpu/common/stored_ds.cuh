#pragma once

#include "gpu/device/device.cuh"
#include "gpu/plan/stored_ds.h"

namespace foveal::gpu {

/// `flat_key` is its first key, counted over all batch rows.
FOVEAL_DEVICE Slab load_slab(const StoredDs& stored, u32 flat_key) {
  const int4 fields = __ldg(reinterpret_cast<const int4*>(stored.slabs + flat_key));
  return {static_cast<u32>(fields.x), static_cast<u32>(fields.y), fields.z, fields.w};
}

}  // namespace foveal::gpu
