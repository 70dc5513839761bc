// Applies the mask to one step's scores.
#pragma once

#include "gpu/portable/pipeline/rows.cuh"

namespace foveal::gpu::portable {

using Scores = Accumulator<kWaveRows, kStepRows>;

/// One bit for each score that the thread holds.
class Mask {
 public:
  FOVEAL_DEVICE Mask(const Params& params, const Work& work, Cursor cursor, int first_row)
      : needed_(kOptions.mask
                    ? cursor.listed(work).has(ListedTile::kOwnEdge | ListedTile::kOtherEdge)
                    : !holds(work.clear_tiles, cursor.tile)) {
    FOVEAL_UNROLL
    for (u32& row : visible_) row = ~0U;
    if (!needed_) return;
    const int first = cursor.first(work) + first_row;
    FOVEAL_UNROLL
    for (int r = 0; r < kOwnRows; ++r) {
      if constexpr (kByQueries) {
        const VisibleKeys& keys = shared_at<VisibleKeys>(kLayout.intervals)[block_row(r)];
        visible_[r] = bits(keys.band, first) |
                      (kOptions.mask || work.kept_tiles > 0 ? bits(keys.kept, first) : 0);
      } else {
        visible_[r] = bits(shared_at<Interval>(kLayout.intervals)[block_row(r)], first);
      }
    }
    if constexpr (kOptions.mask) {
      apply_resident_spans(params, work, first);
      if (cursor.listed(work).has(ListedTile::kOtherEdge))
        apply_others(params, work, cursor.head, first);
    }
    u32 any = 0;
    FOVEAL_UNROLL
    for (const u32 row : visible_) any |= row;
    hides_all_ = !any_lane(any != 0);
  }

  /// Of the whole wave's scores.
  [[nodiscard]] FOVEAL_DEVICE bool hides_all() const { return hides_all_; }

  [[nodiscard]] FOVEAL_DEVICE bool shows(int r, int i) const {
    return (visible_[r] & (1U << i)) != 0;
  }

  FOVEAL_DEVICE void fill_hidden(Scores& scores, float value) const {
    if (needed_) scores.each([&](float& x, int r, int i) { x = shows(r, i) ? x : value; });
  }

 private:
  static_assert(Scores::kPerRow < 32);

  FOVEAL_DEVICE static u32 bits(Interval rows, int first) {
    const auto below = [&](int row) {
      return 1U << columns_below(clamped(row - first, 0, kStepRows));
    };
    return below(rows.end) - below(rows.begin);
  }

  FOVEAL_DEVICE void apply_resident_spans(const Params& params, const Work& work, int first) {
    const Spans& spans = kByQueries ? params.user_mask.queries : params.user_mask.keys;
    if (spans.count == 0) return;
    FOVEAL_UNROLL
    for (int r = 0; r < kOwnRows; ++r) {
      const Interval* own =
          spans.rows + u64{Place(params, work, block_row(r)).flat_row(params)} * spans.count;
      visible_[r] &=
          bits(load_interval(own), first) | bits(load_interval(own + spans.count - 1), first);
    }
  }

  /// The booleans, or the streamed rows' spans, score by score.
  FOVEAL_DEVICE void apply_others(const Params& params, const Work& work, int head, int first) {
    const MaskBits& booleans = params.user_mask.bits;
    const Spans& spans = kByQueries ? params.user_mask.keys : params.user_mask.queries;
    const int rows = kByQueries ? params.shape.k_rows : params.shape.q_rows;
    const auto shows_pair = [&](int resident, int streamed) {
      if (booleans.words != nullptr) {
        const int key = kByQueries ? streamed : resident;
        const u32* row = booleans.row(work.batch, head, kByQueries ? resident : streamed);
        return (__ldg(row + lesser(key / 32, booleans.last_word)) >> key % 32 & 1) != 0;
      }
      const Interval* own = spans.rows + (i64{work.batch} * rows + streamed) * spans.count;
      return holds(load_interval(own), resident) ||
             holds(load_interval(own + spans.count - 1), resident);
    };
    if (booleans.words == nullptr && spans.count == 0) return;
#pragma unroll 2
    for (int i = 0; i < Scores::kPerRow; ++i) {
      const int streamed = lesser(first + lane_column() + column_step(i), rows - 1);
      FOVEAL_UNROLL
      for (int r = 0; r < kOwnRows; ++r) {
        const auto resident = static_cast<int>(Place(params, work, block_row(r)).row);
        if (!shows_pair(resident, streamed)) visible_[r] &= ~(1U << i);
      }
    }
  }

  bool needed_;
  bool hides_all_ = false;
  u32 visible_[kOwnRows];
};

}  // namespace foveal::gpu::portable
