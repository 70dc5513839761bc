// Intervals, applied to a tile of scores.
#pragma once

#include "gpu/kernels/hopper/scheduler.cuh"
#include "gpu/kernels/hopper/tile.cuh"

namespace foveal::gpu::hopper {

/// Row by row, as the assembler then tests seven bits with one instruction.
FOVEAL_DEVICE void fill_unless(const u32 (&bits)[2], Sums<kTileRows>& tile, float value) {
  FOVEAL_UNROLL
  for (int half = 0; half < 2; ++half) {
    FOVEAL_UNROLL
    for (int i = 0; i < Sums<kTileRows>::kPerRow; ++i) {
      if ((bits[half] & (1U << i)) == 0) tile.at(half, i) = value;
    }
  }
}

/// One bit for each score that the thread holds. Building it needs no scores, so it is done while
/// the tensor cores compute them.
class TileMask {
 public:
  /// Resident queries against the keys from `first_key`.
  FOVEAL_DEVICE static TileMask of_keys(const Params& params, const Work& work, int first_key) {
    TileMask mask(work.hides_some(first_key, first_key + kTileRows));
    if (!mask.needed_) return mask;
    const auto* rows = reinterpret_cast<const int4*>(params.visible_keys);
    const u32 first_row = work.batch * params.shape.q_rows + work.row;
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = thread_row(half) >> params.fold_log2;
      const int4 keys = row < work.rows ? __ldg(&rows[first_row + row]) : int4{0, 0, 0, 0};
      mask.visible_[half] = columns(keys.z - first_key, keys.w - first_key);
      if (work.kept_tiles > 0)
        mask.visible_[half] |= columns(keys.x - first_key, keys.y - first_key);
    }
    return mask;
  }

  /// Resident keys against the queries from `first_query`.
  FOVEAL_DEVICE static TileMask of_queries(const Params& params, const Work& work,
                                           int first_query) {
    TileMask mask(work.hides_some(first_query, first_query + (kTileRows >> params.fold_log2)));
    if (!mask.needed_) return mask;
    const auto* rows = reinterpret_cast<const int2*>(params.visible_queries);
    const u32 first_row = work.batch * params.shape.k_rows + work.row;
    const auto column = [&](int query) {
      return clamped(query - first_query, 0, kTileRows) << params.fold_log2;
    };
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = thread_row(half);
      const int2 queries = row < work.rows ? __ldg(&rows[first_row + row]) : int2{0, 0};
      mask.visible_[half] = columns(column(queries.x), column(queries.y));
    }
    return mask;
  }

  FOVEAL_DEVICE void apply(Sums<kTileRows>& scores) const {
    if (needed_) fill_unless(visible_, scores, -infinity());
  }

  [[nodiscard]] FOVEAL_DEVICE bool shows(int half, int i) const {
    return (visible_[half] & (1U << i)) != 0;
  }

 private:
  static_assert(Sums<kTileRows>::kPerRow <= 32);

  FOVEAL_DEVICE explicit TileMask(bool needed) : needed_(uniform(needed ? 1 : 0) != 0) {}

  /// The bits of the thread's columns in [begin, end).
  FOVEAL_DEVICE static u32 columns(int begin, int end) { return from(begin) & ~from(end); }

  FOVEAL_DEVICE static u32 from(int column) {
    const u32 distance = greater(column - thread_column(), 0);
    const u32 before = distance / 8 * 2 + lesser(distance % 8, 2U);
    return __funnelshift_lc(0, 0xffffffffU, before);
  }

  bool needed_;
  u32 visible_[2] = {~0U, ~0U};
};

}  // namespace foveal::gpu::hopper
