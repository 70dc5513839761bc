// Applies a selection to a tile of scores, with the intervals that documents and windows leave.
#pragma once

#include "gpu/hopper/pipeline/masks.cuh"

namespace foveal::gpu::hopper {

/// Takes the place of ItemMask.
class GatherMask {
 public:
  FOVEAL_DEVICE void open(const Params& params, const Work& item) {
    const GatheredWork& work = gathered(item);
    const Gathers& gathers = params.gathers;
    const Slots slots = work.slots.of_warp();
    last_chunk_ = ((greater(slots.count, 1U) - 1) >> gathers.block_shift) / Gather::kChunk;
    bits_ = slots.bits;
    if (!scatters(params)) opened_ = visible_slots(params, work, lane_index() % 2);
    // An empty gather has no bits, and its one tile is hidden as lying past the edges.
    const int last_row = work.row + (slots.count > 0 ? work.rows - 1 : 0);
    has_members_ = uniform(gathers.member_of(last_row, work.row)) > 0;
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      if (scatters(params)) {
        own_[half] = naming_queries(params, work, work.first_slot + thread_row(half));
        continue;
      }
      own_[half] = gathers.member_of(work.row + own_row(params, work, half), work.row);
    }
  }

  /// After the item's first GEMM has started, which hides open()'s loads.
  FOVEAL_DEVICE void started(const Params& params, const Work&) {
    const int fold = streamed_fold(params);
    const u32 begin = __reduce_max_sync(kAllLanes, static_cast<u32>(opened_.begin));
    const u32 end = __reduce_min_sync(kAllLanes, static_cast<u32>(opened_.end));
    clear_begin_ = ceil_div<u32>(begin << fold, kTileRows);
    clear_count_ = greater((end << fold) / kTileRows, clear_begin_) - clear_begin_;
  }

  [[nodiscard]] FOVEAL_DEVICE static bool hides_in(int) { return true; }

  [[nodiscard]] FOVEAL_DEVICE TileMask of_tile(const Params& params, const Work& work,
                                               int tile) const {
    if (scatters(params)) return {true, {own_[0], own_[1]}};
    const bool has_edges = tile - clear_begin_ >= clear_count_;
    TileMask mask{has_members_ || has_edges};
    if (!mask.needed) return mask;
    if (has_members_) {
      const int shift = params.gathers.block_shift + streamed_fold(params);
      const u32 first = static_cast<u32>(tile) * kTileRows;
      shift == 0 ? find_columns(params, first, mask.visible)
                 : find_runs(params, first, shift, mask.visible);
    }
    FOVEAL_UNROLL
    for (int half = 0; half < 2 && has_edges; ++half) {
      const Interval columns = own_columns(params, visible_slots(params, gathered(work), half), 0);
      mask.visible[half] &= column_bits(columns, tile * kPerRow);
    }
    const u32 hidden = ~(mask.visible[0] & mask.visible[1]) << (32 - kPerRow);
    mask.needed = __any_sync(kAllLanes, hidden != 0);
    return mask;
  }

 private:
  static constexpr int kPerRow = Accumulator<kTileRows>::kPerRow;

  /// Rows past the item's end borrow its last one.
  FOVEAL_DEVICE static int own_row(const Params& params, const Work& work, int half) {
    const int fold = kTiling.queries_resident() ? params.fold_log2 : 0;
    return lesser(thread_row(half) >> fold, work.rows - 1);
  }

  FOVEAL_DEVICE static Interval visible_slots(const Params& params, const GatheredWork& work,
                                              int half) {
    return load_interval(work.visible_slots + own_row(params, work, half) * params.groups);
  }

  /// The thread's columns whose queries name and see the key in `slot`.
  FOVEAL_DEVICE static u32 naming_queries(const Params& params, const GatheredWork& work,
                                          u32 slot) {
    const int key = work.slots.row(params, slot);
    if (key == kNoRow) return 0;
    const Gathers& gathers = params.gathers;
    const u32 block = slot >> gathers.block_shift;
    const u32* words = work.slots.bits + u64{block / Gather::kChunk} * gathers.members;
    const Interval queries =
        load_interval(params.visible_queries + (work.batch * params.shape.k_rows + key));
    u32 named = 0;
    FOVEAL_UNROLL
    for (int i = 0; i < kPerRow; ++i) {
      const int token = (thread_column() + column_step(i)) >> params.fold_log2;
      const int member = gathers.member_of(work.row + lesser(token, work.rows - 1), work.row);
      named |= (__ldg(words + member) >> block % Gather::kChunk & 1) << i;
    }
    const Interval own = common(queries, {work.row, work.row + work.rows});
    return named & column_bits(own_columns(params, own, work.row), 0);
  }

  /// Past the gather's end it repeats the last one, for columns that are hidden anyway.
  [[nodiscard]] FOVEAL_DEVICE u32 word(const Params& params, int half, u32 chunk) const {
    return __ldg(
        bits_ +
        (u64{lesser(chunk, last_chunk_)} * static_cast<u32>(params.gathers.members) + own_[half]));
  }

  /// Where each column of the tile from `first` on has a bit of its own.
  FOVEAL_DEVICE void find_columns(const Params& params, u32 first, u32 (&named)[2]) const {
    constexpr int kWords = ceil_div(kTileRows, 32);
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      u32 words[kWords + 1] = {};
      FOVEAL_UNROLL
      for (int i = 0; i < kWords; ++i) words[i] = word(params, half, first / 32 + i);
      named[half] = 0;
      FOVEAL_UNROLL
      for (int i = 0; i < kWords; ++i)
        named[half] |= own_bits(__funnelshift_r(words[i], words[i + 1], first % 32)) << 8 * i;
    }
  }

  /// Where a bit stands for 2^shift columns. Each overwrites all from its first column on.
  FOVEAL_DEVICE void find_runs(const Params& params, u32 first, int shift, u32 (&named)[2]) const {
    static_assert(!kGathers || kTileRows <= 96 || kTileRows == 128,
                  "two words must hold a tile's bits");
    const u32 chunk = (first >> shift) / Gather::kChunk;
    u64 bits[2];
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half)
      bits[half] = word(params, half, chunk) | u64{word(params, half, chunk + 1)} << 32;
    const int step = greater(1 << shift, 8);
#pragma unroll 1
    for (int column = -static_cast<int>(first & (step - 1)); column < kTileRows; column += step) {
      const u32 bit = ((first + column + thread_column()) >> shift) - chunk * Gather::kChunk;
      const u32 rest = ~0U << greater(column, 0) / 4;
      FOVEAL_UNROLL
      for (int half = 0; half < 2; ++half)
        named[half] = (bits[half] >> bit & 1) != 0 ? named[half] | rest : named[half] & ~rest;
    }
  }

  const u32* bits_ = nullptr;
  u32 last_chunk_ = 0;
  bool has_members_ = false;  // More than one.
  Interval opened_;           // The visible slots of one of the thread's rows, until started().
  u32 clear_begin_ = 0;       // The tiles that lie within those of all the warp's rows.
  u32 clear_count_ = 0;
  u32 own_[2] = {};  // Each row's member. If the pass scatters, its mask in every tile.
};

}  // namespace foveal::gpu::hopper
