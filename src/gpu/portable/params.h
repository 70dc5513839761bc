// What the host and the portable kernels agree on.
#pragma once

#include "gpu/common/pass.h"

namespace foveal::gpu::portable {

/// Everything that shapes one kernel. The tables of them are in gpu/portable/tilings.cpp.
struct Tiling {
  Pass pass;
  int dim;
  int dim_v;
  int waves;      ///< Of a block: NVIDIA's warps, or AMD's wavefronts.
  int parts;      ///< This many waves share resident rows, and split a tile's steps.
  int wave_rows;  ///< The resident rows of a wave.
  int tile_rows;  ///< Streamed rows between two barriers,
  int step_rows;  ///< and those whose scores are in registers at a time.
  int stages;     ///< With 2, a tile is copied while the one before it is used.
  bool score_operand_in_registers;  ///< The resident one of Q and K,
  bool value_operand_in_registers;  ///< and the resident one of V and dO.
  int blocks;                       ///< How many an SM's registers must hold.
  int slices = 1;                   ///< This many waves share resident rows, and split the columns.

  [[nodiscard]] FOVEAL_SHARED constexpr int block_rows() const {
    return waves / (parts * slices) * wave_rows;
  }
};

/// What the score options need of one row, resident or streamed.
struct alignas(16) RowTerms {
  i64 bias_offset;  ///< A query's and a key's add up to their score's.
  int position;     ///< A query's is that of the key on its diagonal.
  u32 word;         ///< For dropout.
};

/// Eight rows of a tile in shared memory must cover all banks. Where a row is whole lines of 128
/// bytes, its 16-byte pieces are permuted, which suits asynchronous copies better than padding.
FOVEAL_SHARED constexpr bool is_swizzled(int columns) { return columns % 64 == 0; }
FOVEAL_SHARED constexpr int pitch_bytes(int columns) {
  return 2 * columns + (is_swizzled(columns) ? 0 : 16);
}

/// Gathering wide heads is bound by L2. So with v=None these kernels load only K, and their tiles
/// of V have K's columns.
FOVEAL_SHARED constexpr bool reads_values_in_keys(const Tiling& tiling, Options options) {
  return options.select && tiling.dim > 256 && queries_resident(tiling.pass) &&
         tiling.pass != Pass::dbias;
}

FOVEAL_SHARED constexpr int streamed_value_columns(const Tiling& tiling, Options options) {
  return reads_values_in_keys(tiling, options) ? tiling.dim : tiling.dim_v;
}

/// The size of a resident row's mask intervals.
FOVEAL_SHARED constexpr int interval_bytes(Pass pass) {
  return queries_resident(pass) ? sizeof(VisibleKeys) : sizeof(Interval);
}

/// Offsets in a block's shared memory. Those of streamed buffers refer to the first stage.
struct Layout {
  static constexpr int kWorkBytes = 128;

  int work = 0;
  int intervals = 0;
  int resident_terms = 0;
  int resident_scores = 0;  ///< Q or K.
  int resident_values = 0;  ///< dO or V.
  int ds = 0;               ///< A tile's dS^T in the fused pass,
  int weights = 0;          ///< and its P^T.
  int partial_sums = 0;     ///< Each wave's share of a step's dot products, with several slices.
  int resident_keys = 0;    ///< With `select`: their rows,
  int contents = 0;         ///< and three tiles' Contents.
  int contents_bytes = 0;
  int streamed_scores = 0;
  int streamed_values = 0;
  int streamed_terms = 0;
  int statistics = 0;
  int stage_bytes = 0;
  int bytes = 0;

  FOVEAL_SHARED constexpr Layout(const Tiling& tiling, Options options) {
    const Pass pass = tiling.pass;
    const int rows = tiling.block_rows();
    const int terms_bytes = options.reads_rows() ? sizeof(RowTerms) : 0;
    const bool stores_scores = !tiling.score_operand_in_registers;
    const bool stores_values = !tiling.value_operand_in_registers && needs_dp(pass);
    work = take(kWorkBytes);
    intervals = take(rows * interval_bytes(pass));
    resident_terms = take(rows * terms_bytes);
    resident_scores = take(stores_scores ? rows * pitch_bytes(tiling.dim) : 0);
    resident_values = take(stores_values ? rows * pitch_bytes(tiling.dim_v) : 0);
    ds = take(is_fused(pass) ? rows * pitch_bytes(tiling.tile_rows) : 0);
    weights = take(is_fused(pass) ? rows * pitch_bytes(tiling.tile_rows) : 0);
    const int products = tiling.slices == 1 ? 0 : needs_dp(pass) ? 2 : 1;
    partial_sums =
        take(sizeof(float) * products * tiling.waves * tiling.wave_rows * tiling.step_rows);
    resident_keys = take(options.select && !queries_resident(pass) ? rows * sizeof(int) : 0);
    contents_bytes = options.select ? 8 * (tiling.tile_rows + rows) : 0;
    contents = take(u64{3} * contents_bytes);
    streamed_scores = take(tiling.tile_rows * pitch_bytes(tiling.dim));
    streamed_values = take(tiling.tile_rows * pitch_bytes(streamed_value_columns(tiling, options)));
    streamed_terms = take(tiling.tile_rows * terms_bytes);
    statistics = take(queries_resident(pass) ? 0 : tiling.tile_rows * sizeof(RowStatistics));
    stage_bytes = bytes - streamed_scores;
    take((tiling.stages - 1) * stage_bytes);
  }

 private:
  FOVEAL_SHARED constexpr int take(u64 count) {
    const int offset = bytes;
    bytes += ceil_div(static_cast<int>(count), 128) * 128;
    return offset;
  }
};

struct Params : PassParams {
  View q, k, v, dout;
  int first_reserved_sm;
  /// The most blocks that may exit from reserved SMs. Without a limit all would, whenever other
  /// kernels fill the remaining SMs.
  int most_leaving;

  // With `select`.
  KeySelection selection;
  Gathers gathers;
  bool values_in_keys;
  const Interval* documents;  ///< These two are for dbias.
  RowMap key_map;
};

}  // namespace foveal::gpu::portable
