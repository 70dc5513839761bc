// What the passes with resident keys share: their walk over the queries, loaders and epilogue.
#pragma once

#include "gpu/hopper/pipeline/gathered_sums.cuh"
#include "gpu/hopper/pipeline/gathered_tiles.cuh"
#include "gpu/hopper/pipeline/store.cuh"
#include "gpu/hopper/pipeline/tile_scores.cuh"

namespace foveal::gpu::hopper {

/// lse and delta of a streamed tile's queries. While wgmma runs, a load from shared memory takes
/// hundreds of cycles, so the first groups of columns are loaded into registers ahead of their use.
class TileStatistics {
 public:
  using Values = ColumnValues<float>;
  static constexpr int kBytes = 2 * Values::kBytes;

  FOVEAL_DEVICE explicit TileStatistics(u32 offset)
      : lse2_{offset}, delta_{offset + Values::kBytes} {
    FOVEAL_UNROLL
    for (int group = 0; group < kFirst; ++group) early_lse2_[group] = lse2_.group(group);
  }

  FOVEAL_DEVICE void load_ahead() {
    FOVEAL_UNROLL
    for (int group = kFirst; group < kLse2; ++group) early_lse2_[group] = lse2_.group(group);
    FOVEAL_UNROLL
    for (int group = 0; group < kDelta; ++group) early_delta_[group] = delta_.group(group);
  }

  [[nodiscard]] FOVEAL_DEVICE float lse2(int, int i) const {
    return i / 4 < kLse2 ? early_lse2_[i / 4].x[i % 4] : lse2_.at(i);
  }
  [[nodiscard]] FOVEAL_DEVICE float delta(int, int i) const {
    return i / 4 < kDelta ? early_delta_[i / 4].x[i % 4] : delta_.at(i);
  }

 private:
  // How many groups are loaded early. The first kFirst are loaded before the scores are ready.
  static constexpr bool kEarly = !TileScores::kThroughCap;
  static constexpr int kFirst = kEarly ? lesser(kEarlyGroups, 2) : 0;
  static constexpr int kLse2 =
      kEarly && needs_dp(kPass) && kEarlyGroups <= 2 ? lesser(kFirst + 1, kGroups) : kFirst;
  static constexpr int kDelta = kEarly && needs_dp(kPass) ? 2 : 0;

  Values lse2_;
  Values delta_;
  Values::Four early_lse2_[kGroups];
  Values::Four early_delta_[kGroups];
};

/// Where a streamed tile's rows lie in the statistics and in the dq accumulator.
struct QueryTile {
  u32 first;
  int rows;  ///< At least the tile's, unless its batch row ends sooner.
};

/// Iterates over an item's streamed tiles, one fold of heads after the other. Under a causal mask a
/// document's items share their last tile. For L2 reuse, items that start together begin at that
/// tile, and those that finish together, in the queue's tail, end there. A deterministic call
/// always walks backward, because which items are in the tail depends on the GPU.
class QueryWalk {
 public:
  FOVEAL_DEVICE QueryWalk(const Params& params, const Work& work)
      : params_(params),
        tiles_(uniform(work.tiles)),
        begin_(uniform(work.band_begin)),
        batch_begin_(uniform(work.batch) * params.shape.q_rows),
        direction_(uniform(work.finishes_together && !params.deterministic ? 1 : -1)),
        left_(tiles_ * (params.heads_per_item >> params.fold_log2)),
        tile_(direction_ > 0 ? 0 : tiles_ - 1),
        head_(uniform(work.head)) {
    list_.open(params, work, tile_);
  }

  [[nodiscard]] FOVEAL_DEVICE int left() const { return left_; }
  [[nodiscard]] FOVEAL_DEVICE int tile() const { return tile_; }
  [[nodiscard]] FOVEAL_DEVICE int head() const { return head_; }
  /// Those before the latest advance().
  [[nodiscard]] FOVEAL_DEVICE int previous_tile() const {
    return tile_ - direction_ + (starts_head() ? direction_ * tiles_ : 0);
  }
  [[nodiscard]] FOVEAL_DEVICE int previous_head() const {
    return head_ - (int{starts_head()} << params_.fold_log2);
  }
  [[nodiscard]] FOVEAL_DEVICE ListedTile listed() const {
    return kListsTiles ? list_.loaded(tile_, tokens()) : ListedTile{};
  }
  [[nodiscard]] FOVEAL_DEVICE int row() const {
    return kListsTiles ? listed().row() : begin_ + tile_ * tokens();
  }

  [[nodiscard]] FOVEAL_DEVICE QueryTile place() const {
    return {params_.statistics_rows.index(batch_begin_ + row(), head_),
            lesser(params_.shape.q_rows - row(), kTileRows) << params_.fold_log2};
  }

  /// The tiles that a half of the item's keys need not visit: at the walk's start, or at its end.
  [[nodiscard]] FOVEAL_DEVICE int unseen(const Work& work, bool upper, bool at_start) const {
    if ((direction_ > 0) != (upper == at_start)) return 0;
    return uniform(upper ? work.unseen.first_by_upper : work.unseen.last_by_lower);
  }
  FOVEAL_DEVICE void shorten(int tiles) { left_ -= tiles; }

  FOVEAL_DEVICE void advance() {
    --left_;
    tile_ += direction_;
    if (static_cast<u32>(tile_) >= static_cast<u32>(tiles_)) {
      tile_ -= direction_ * tiles_;
      head_ += 1 << params_.fold_log2;
    }
    list_.load(tile_);
  }

 private:
  [[nodiscard]] FOVEAL_DEVICE int tokens() const { return kTileRows >> params_.fold_log2; }
  [[nodiscard]] FOVEAL_DEVICE bool starts_head() const {
    return static_cast<u32>(tile_ - direction_) >= static_cast<u32>(tiles_);
  }

  const Params& params_;
  ListReader list_;
  int tiles_;
  int begin_;
  int batch_begin_;
  int direction_;
  int left_;
  int tile_;
  int head_;
};

/// Writes the thread's rows of dv if kOfValues, or else of dk, from column `first` on.
template <bool kOfValues, int kColumns>
FOVEAL_DEVICE void store_keys(const Params& params, const Work& work, Accumulator<kColumns>& acc,
                              int first = 0) {
  const View& view = kOfValues ? params.dv : params.dk;
  const int columns = (kOfValues ? params.shape.dim_v : params.shape.dim) - first;
  constexpr bool kScales = !kOfValues && !kTiling.merges_gradients();
  const float factor = kScales ? params.scale : kOptions.dropout ? params.gain : 1.0F;
  // The other kernels that gather lack the registers.
  constexpr bool kByLines = kGathers && !kTiling.merges_gradients() && kTiling.blocks_per_sm() == 1;
  if constexpr (kByLines) {
    if (params.add_key_gradients)
      return add_keys(params, gathered(work), acc, factor, view, first, columns);
  }
  FOVEAL_UNROLL
  for (int half = 0; half < 2; ++half) {
    const int index = thread_row(half);
    const u32 row = kGathers ? gathered(work).resident_key(params, index) : work.row + index;
    const bool real = kGathers ? row != kNoRow : index < work.rows;
    if (kTiling.merges_gradients() || (!kByLines && params.add_key_gradients)) {
      add_row(acc, half, factor, view.at<float>(work.batch, row, work.key_accumulator) + first,
              columns, real);
    } else {
      store_row(acc, half, factor, view.at<Element>(work.batch, row, work.kv_head) + first, columns,
                real);
    }
  }
}

/// Starts the copy of one column's statistics, or of zeros unless it is `real`.
FOVEAL_DEVICE void copy_statistics(u32 target, int column, const RowStatistics* source, bool real) {
  asm volatile(
      "cp.async.ca.shared.global [%0], [%1], 4, %2;"
      "cp.async.ca.shared.global [%0 + %3], [%1 + 4], 4, %2;" ::"r"(
          shared_address(ColumnValues<float>{target}.place(column))),
      "l"(source), "r"(real ? 4 : 0), "n"(4 * kTileRows)
      : "memory");
}

/// Rows past the end become zeros.
FOVEAL_DEVICE void load_statistics(const Params& params, QueryTile tile, u32 target) {
  const RowStatistics* first = params.statistics + tile.first;
#pragma unroll 1
  for (int column = lane_index(); column < kTileRows; column += 32) {
    const bool inside = column < tile.rows;
    copy_statistics(target, column, first + (inside ? column : 0), inside);
  }
}

/// As stream_queries(). An empty slot needs no mask, since its zeros add nothing to dk and dv.
template <bool kLeads, class Layout, class Pipeline>
FOVEAL_DEVICE void gather_queries(const Params& params, const Pipeline& pipe) {
  constexpr Layout shared{};
  const int fold = params.fold_log2;
  const Gatherer<Pipeline> gatherer(pipe, source_of<true, kLeads>(params), fold, params.box_log2);
  u32 step = 0;
  each_item(shared.queue, [&](u32, const Work& work) {
    const Slots slots = gathered(work).slots.of_warp();
    const int own_row = uniform(work.row);
    const int own_rows = uniform(work.rows);
    const int batch = uniform(work.batch);
    QueryWalk walk(params, work);
    const int total = walk.left();
#pragma unroll 1
    for (; walk.left() > 0; walk.advance(), ++step) {
      const u32 first = walk.tile() * (kTileRows >> fold);
      const auto row_of = [&](int n) {
        return scatters(params) ? row_among(own_row, own_rows, n) : slots.row(params, first + n);
      };
      if constexpr (kLeads) shared.queue.report_progress(walk.left(), total);
      if (!kLeads && !scatters(params)) warm_gather(params, slots, first);
#pragma unroll 1
      for (int column = lane_index(); column < kTileRows && kLeads; column += 32) {
        const int row = row_of(column >> fold);
        const u32 index = params.statistics_rows.index(
            batch * params.shape.q_rows + (row != kNoRow ? row : 0), walk.head());
        copy_statistics(shared.statistics(step), column,
                        params.statistics + index + (column & ((1 << fold) - 1)), row != kNoRow);
      }
      gatherer.fill(step, {batch, 0, walk.head()}, row_of);
    }
  });
  finish_copies();
}

/// A loader warp's main loop. Q's loader (kLeads) also loads the statistics, and reports its
/// progress to the scheduler warp. With kBoth, it loads dO too.
template <bool kLeads, class Layout, bool kBoth = false, class Pipeline>
FOVEAL_DEVICE void stream_queries(const Params& params, const Pipeline& pipe,
                                  const TensorMap& map) {
  if constexpr (kGathers) return gather_queries<kLeads, Layout>(params, pipe);
  constexpr Layout shared{};
  prefetch_map(map);
  if constexpr (kBoth) prefetch_map(params.dout);
  u32 step = 0;
  each_item(shared.queue, [&](u32, const Work& work) {
    QueryWalk walk(params, work);
    const int total = walk.left();
#pragma unroll 1
    for (; walk.left() > 0; walk.advance(), ++step) {
      if constexpr (kLeads) shared.queue.report_progress(walk.left(), total);
      const int real_rows = lesser(work.streamed_padding - walk.row(), kTileRows)
                            << params.fold_log2;
      if constexpr (kLeads) load_statistics(params, walk.place(), shared.statistics(step));
      if constexpr (kLeads) shared.options.fill(params, work, step, walk.row(), walk.head());
      pipe.wait_empty(step);
      const Origin origin{work.batch, walk.row(), walk.head()};
      pipe.fill(step, map, origin, real_rows);
      if constexpr (kLeads) arrive_with_copies(pipe.full(step));
      if constexpr (kBoth) {
        shared.dout.wait_empty(step);
        shared.dout.fill(step, params.dout, origin, real_rows);
      }
    }
  });
  if constexpr (kLeads) finish_copies();
}

}  // namespace foveal::gpu::hopper
