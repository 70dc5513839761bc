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
                    : kOptions.select || !holds(work.clear_tiles, cursor.tile)) {
    if constexpr (kGathers) {
      apply_gather(params, work, cursor, first_row);
    } else {
      apply_intervals(params, work, cursor, first_row);
    }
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

  FOVEAL_DEVICE void apply_intervals(const Params& params, const Work& work, Cursor cursor,
                                     int first_row) {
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
    if constexpr (kOptions.select) apply_selection(params, work, cursor, first_row);
    u32 any = 0;
    FOVEAL_UNROLL
    for (const u32 row : visible_) any |= row;
    hides_all_ = !any_lane(any != 0);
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

  FOVEAL_DEVICE void apply_selection(const Params& params, const Work& work, Cursor cursor,
                                     int slot) {
    const Contents contents = cursor.contents(params);
    FOVEAL_UNROLL
    for (int r = 0; r < kOwnRows; ++r) {
      const Place place(params, work, block_row(r));
      const u32 selected = contents.selected(work, block_row(r), static_cast<int>(place.row), slot);
      visible_[r] &= place.real ? selected : 0;
    }
  }

  /// Gathered rows ascend, so the step's first and last tell whether an edge crosses it.
  FOVEAL_DEVICE void apply_gather(const Params& params, const Work& work, Cursor cursor, int slot) {
    constexpr u32 kAll = (1U << Scores::kPerRow) - 1;
    FOVEAL_UNROLL
    for (u32& row : visible_) row = kAll;
    apply_selection(params, work, cursor, slot);
    const Contents contents = cursor.contents(params);
    [[maybe_unused]] const Interval ends{contents.row(slot), contents.row(slot + kStepRows - 1)};
    const bool unsure = kOptions.mask || !contents.is_compact();
    u32 any = 0;
    u32 all = kAll;
    FOVEAL_UNROLL
    for (int r = 0; r < kOwnRows; ++r) {
      const Interval band = intervals(r).band;
      if (visible_[r] != 0 && (unsure || ends.begin < band.begin || ends.end >= band.end))
        visible_[r] &= visible_slots(params, work, cursor, slot, r);
      any |= visible_[r];
      all &= visible_[r];
    }
    hides_all_ = !any_lane(any != 0);
    needed_ = any_lane(all != kAll);
  }

  FOVEAL_DEVICE static VisibleKeys intervals(int r) {
    if constexpr (kByQueries) return shared_at<VisibleKeys>(kLayout.intervals)[block_row(r)];
    return {{}, shared_at<Interval>(kLayout.intervals)[block_row(r)]};
  }

  /// All but the selection, score by score.
  FOVEAL_DEVICE static u32 visible_slots(const Params& params, const Work& work, Cursor cursor,
                                         int slot, int r) {
    const VisibleKeys own = intervals(r);
    const Place place(params, work, block_row(r));
    [[maybe_unused]] const auto resident = static_cast<int>(place.row);
    u32 visible = 0;
#pragma unroll 2
    for (int i = 0; i < Scores::kPerRow; ++i) {
      const int column = slot + lane_column() + column_step(i);
      const int row = cursor.contents(params).row(column);
      bool shown = holds(own.band, row) || holds(own.kept, row);
      if (kOptions.mask && shown) {
        const u32 head = kByQueries ? place.head : cursor.head + Cursor::head_step(params, column);
        shown = lets_see(params.user_mask, params.shape, work.batch, head,
                         kByQueries ? resident : row, kByQueries ? row : resident);
      }
      visible |= (shown ? 1U : 0U) << i;
    }
    return visible;
  }

  bool needed_;
  bool hides_all_ = false;
  u32 visible_[kOwnRows];
};

}  // namespace foveal::gpu::portable
