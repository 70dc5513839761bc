// Applies the mask, given as each resident row's visible intervals, to a tile of scores.
#pragma once

#include "gpu/hopper/pipeline/tile.cuh"
#include "gpu/hopper/pipeline/work_queue.cuh"

namespace foveal::gpu::hopper {

/// One bit for each score that the thread holds.
struct TileMask {
  bool needed;
  u32 visible[2] = {~0U, ~0U};

  /// Row by row, as ptxas then tests seven bits with one instruction.
  FOVEAL_DEVICE void fill_hidden(Accumulator<kTileRows>& tile, float value) const {
    if (!needed) return;
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      FOVEAL_UNROLL
      for (int i = 0; i < Accumulator<kTileRows>::kPerRow; ++i) {
        if (!shows(half, i)) tile.at(half, i) = value;
      }
    }
  }

  [[nodiscard]] FOVEAL_DEVICE bool shows(int half, int i) const {
    return (visible[half] & (1U << i)) != 0;
  }
};

/// Rows past the item's end are never stored. Unless their scores are summed with other rows',
/// they borrow the last row's intervals and cost nothing extra.
constexpr bool kHidesSpareRows = kPass == Pass::dq_dk_dv || kPass == Pass::dbias;

/// Converts streamed rows to a range of this thread's columns, counted from streamed row `first`.
FOVEAL_DEVICE Interval own_columns(const Params& params, Interval rows, int first) {
  const auto before = [&](int row) {
    const u32 column = static_cast<u32>(greater(row - first, 0))
                       << (kTiling.queries_resident() ? 0 : params.fold_log2);
    const int rest = static_cast<int>(column % 8) - thread_column();
    return static_cast<int>(column / 8 * 2) + clamped(rest, 0, 2);
  };
  return {before(rows.begin), before(rows.end)};
}

/// Bit i is set if the range holds first + i.
FOVEAL_DEVICE u32 column_bits(Interval columns, int first) {
  const auto from = [&](int i) { return __funnelshift_lc(0, ~0U, greater(i - first, 0)); };
  return from(columns.begin) & ~from(columns.end);
}

/// From a bit for each of 32 columns, to the eight of this thread's.
FOVEAL_DEVICE u32 own_bits(u32 columns) {
  const u32 pairs = columns >> thread_column() & 0x03030303U;
  return pairs * 0x01041040U >> 24;  // The product puts them side by side.
}

/// Where a thread keeps its rows' intervals during an item: the nearest place that has room.
enum class Keeping : int { registers, shared_memory, nowhere };
constexpr Keeping kKeeping = [] {
  if (kPass == Pass::dq_dk_dv || kFp8Values)
    return kDim <= 64 && !kOptions.any() ? Keeping::registers : Keeping::nowhere;
  if (kPass == Pass::dv && kDim > 512) return Keeping::nowhere;
  const bool crowded = kPass == Pass::forward
                           ? kWarpgroups == 4 || (kWarpgroups == 3 && kDim == 80)
                           : kPass == Pass::dk_dv && kDim == 128 && kTileRows == 80;
  return crowded && !kOptions.mask ? Keeping::shared_memory : Keeping::registers;
}();

/// The intervals of the thread's two resident rows. While wgmma runs a load takes hundreds of
/// cycles, so unmasked tiles load nothing.
class ItemMask {
  struct alignas(16) OwnRows {
    Interval halves[2];
  };

 public:
  static constexpr int kBytes =
      kKeeping == Keeping::shared_memory ? 32 * kMathWarps * sizeof(OwnRows) : 0;

  /// `parking` has kBytes of shared memory.
  FOVEAL_DEVICE explicit ItemMask(u32 parking) : parking_(parking) {}

  FOVEAL_DEVICE void open(const Params& params, const Work& work) {
    if constexpr (kKeeping != Keeping::nowhere) load(params, work, rows_.halves);
    clear_begin_ = uniform(work.clear_tiles.begin);
    clear_count_ = uniform(work.clear_tiles.size());
    if constexpr (kTiling.masks_kept_keys()) has_kept_ = uniform(work.kept_tiles) > 0;
  }

  /// After the item's first GEMM has started, which hides open()'s loads.
  FOVEAL_DEVICE void started(const Params& params, const Work& work) {
    if constexpr (kKeeping != Keeping::nowhere) {
      for (Interval& row : rows_.halves) row = own_columns(params, row, work.band_begin);
    }
    if constexpr (kKeeping == Keeping::shared_memory) parked() = rows_;
  }

  [[nodiscard]] FOVEAL_DEVICE bool hides_in(int tile) const {
    return static_cast<u32>(tile - clear_begin_) >= static_cast<u32>(clear_count_);
  }

  [[nodiscard]] FOVEAL_DEVICE TileMask of_tile(const Params& params, const Work& work,
                                               int tile) const {
    TileMask mask{hides_in(tile)};
    if (!mask.needed) return mask;
    if (kKeeping != Keeping::nowhere && !has_kept_) {
      const OwnRows rows = kKeeping == Keeping::registers ? rows_ : parked();
      FOVEAL_UNROLL
      for (int half = 0; half < 2; ++half) {
        mask.visible[half] = column_bits(rows.halves[half], tile * Accumulator<kTileRows>::kPerRow);
      }
      return mask;
    }
    const int first = kByQueries ? work.tile_begin(tile, kTileRows)
                                 : work.band_begin + tile * (kTileRows >> params.fold_log2);
    const auto add = [&](bool kept) {
      Interval rows[2];
      load(params, work, rows, kept);
      FOVEAL_UNROLL
      for (int half = 0; half < 2; ++half) {
        const u32 more = column_bits(own_columns(params, rows[half], first), 0);
        mask.visible[half] = kept ? mask.visible[half] | more : more;
      }
    };
    add(false);
    if (has_kept_) add(true);
    return mask;
  }

 private:
  static constexpr bool kByQueries = kTiling.queries_resident();

  [[nodiscard]] FOVEAL_DEVICE OwnRows& parked() const {
    return (&shared_at<OwnRows>(parking_))[threadIdx.x - 128];
  }

  FOVEAL_DEVICE static void load(const Params& params, const Work& work, Interval (&rows)[2],
                                 bool kept = false) {
    const u32 first =
        work.batch * (kByQueries ? params.shape.q_rows : params.shape.k_rows) + work.row;
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = thread_row(half) >> (kByQueries ? params.fold_log2 : 0);
      const u32 index = first + lesser(row, work.rows - 1);
      [[maybe_unused]] const VisibleKeys* keys = params.visible_keys + index;
      const Interval* source = !kByQueries ? params.visible_queries + index
                               : kept      ? &keys->kept
                                           : &keys->band;
      int2 ends{0, 0};
      if (!kHidesSpareRows || row < work.rows) {
        if (is_dense(params)) {
          const Interval band = params.dense.seen_by(work.row + lesser(row, work.rows - 1));
          ends = {band.begin, band.end};
        } else {
          ends = __ldg(reinterpret_cast<const int2*>(source));
        }
      }
      rows[half] = {ends.x, ends.y};
    }
  }

  u32 parking_;
  OwnRows rows_;
  int clear_begin_ = 0;
  int clear_count_ = 0;
  bool has_kept_ = false;
};

}  // namespace foveal::gpu::hopper
