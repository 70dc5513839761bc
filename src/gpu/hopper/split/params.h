// The shared memory of a split kernel. The host derives its tilings from this, and SplitLayout does
// not compile if it takes any other amount.
#pragma once

#include "gpu/hopper/params.h"

namespace foveal::gpu::hopper {

/// Of all but the queue and the barriers.
FOVEAL_SHARED constexpr int split_buffer_bytes(const Tiling& t, Options options) {
  const int words = 4 * t.tile_rows * (t.score_stages + 2);
  int bytes = tile_bytes(kWarpgroupRows, t.weight_columns()) +
              tile_bytes(kWarpgroupRows, t.dim - t.split.held_columns) +
              t.score_stages * tile_bytes(t.tile_rows, t.dim);
  if (t.keeps_values()) bytes += tile_bytes(kWarpgroupRows, t.dim_v);
  if (t.streams_values()) bytes += t.value_stages * tile_bytes(t.tile_rows, t.dim_v);
  if (t.stores_weights(options)) bytes += tile_bytes(t.tile_rows, kWarpgroupRows);
  if (t.sends_factors()) bytes += 16 * kWarpgroupRows;
  if (!t.queries_resident()) bytes += 8 * t.tile_rows * t.statistics_stages();
  if (options.dropout) bytes += words;
  if (options.alibi && options.ring) bytes += words;
  if (options.bias_bytes() > 0) {
    bytes += kWarpgroupRows * t.tile_rows * options.bias_bytes() +
             16 * (t.queries_resident() ? kWarpgroupRows : 4 * t.tile_rows);
  }
  return bytes;
}

/// With the most that those can take.
FOVEAL_SHARED constexpr int split_shared_bytes(const Tiling& t, Options options) {
  return split_buffer_bytes(t, options) + (options.select || t.stores_ds(options) ? 1024 : 768);
}

}  // namespace foveal::gpu::hopper
