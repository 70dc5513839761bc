// Lists the streamed tiles in which the mask shows an item anything, and classes them.
//
// Extents settle most tiles at once. Only a tile on an edge of the mask is compared with single
// rows, so unordered spans cost no tile that merely lies between them.
#pragma once

#include "gpu/mask/lower.cuh"
#include "gpu/plan/rows.cuh"

namespace foveal::gpu {

/// What one part of the mask shows of a tile.
enum class Shown : int { none, some, all };

/// `some` can be too much.
FOVEAL_DEVICE Shown shown_by(Extent extent, Interval rows) {
  if (extent.core.begin <= rows.begin && rows.end <= extent.core.end) return Shown::all;
  return common(extent.hull, rows).empty() ? Shown::none : Shown::some;
}

/// The intervals that some consecutive rows have, one or two each. Without any, a row sees all.
struct RowIntervals {
  const Interval* first;
  int count;

  /// With one interval for each row, both are that one.
  [[nodiscard]] FOVEAL_DEVICE Interval at(int row, int n) const {
    if (count == 0) return {0, kNoRow};
    return load_interval(first + i64{row} * count + lesser(n, count - 1));
  }
};

/// An item's resident rows: the intervals that the MaskRule gives them, and their own spans.
class ResidentSide {
 public:
  /// By a whole warp.
  FOVEAL_DEVICE ResidentSide(const PlanParams& params, bool of_queries, const Item& item)
      : rows_(item.rows) {
    const Spans& spans = of_queries ? params.user_mask.queries : params.user_mask.keys;
    const i64 row = i64{item.batch} * (of_queries ? params.queries : params.keys).rows + item.row;
    rule_ = of_queries ? RowIntervals{&params.visible_keys[row].kept, 2}
                       : RowIntervals{params.visible_queries + row, 1};
    spans_ = {spans.rows + row * spans.count, spans.count};
    Extents extents[kParts];
    for (int index = lane_index(); index < rows_; index += 32) {
      FOVEAL_UNROLL
      for (int n = 0; n < kParts; ++n) extents[n].add(part(index, n));
    }
    FOVEAL_UNROLL
    for (int n = 0; n < kParts; ++n) extents_[n] = extents[n].over(32);
  }

  [[nodiscard]] FOVEAL_DEVICE Interval hull() const {
    Extents all;
    FOVEAL_UNROLL
    for (const Extent& extent : extents_) all.add(extent);
    return all.own().hull;
  }

  [[nodiscard]] FOVEAL_DEVICE Shown shows(Interval streamed) const {
    Shown most = Shown::none;
    FOVEAL_UNROLL
    for (const Extent& extent : extents_) most = greater(most, shown_by(extent, streamed));
    return most;
  }

  /// No resident row sees an earlier one of `streamed`.
  [[nodiscard]] FOVEAL_DEVICE int first_seen(Interval streamed) const {
    int first = streamed.end;
    FOVEAL_UNROLL
    for (const Extent& extent : extents_) {
      const Interval seen = common(extent.hull, streamed);
      if (!seen.empty()) first = lesser(first, seen.begin);
    }
    return first;
  }

  [[nodiscard]] FOVEAL_DEVICE bool any_row_sees(Interval streamed) const {
    bool seen = false;
    for (int first = 0; first < rows_ && !seen; first += 4) {
      FOVEAL_UNROLL
      for (int i = 0; i < 4 * kParts; ++i) {
        seen |= !common(part(lesser(first + i / kParts, rows_ - 1), i % kParts), streamed).empty();
      }
    }
    return seen;
  }

 private:
  static constexpr int kParts = 4;

  /// A row sees the union of its parts.
  [[nodiscard]] FOVEAL_DEVICE Interval part(int row, int n) const {
    return common(rule_.at(row, n / 2), spans_.at(row, n % 2));
  }

  int rows_;
  RowIntervals rule_{};
  RowIntervals spans_{};
  Extent extents_[kParts];
};

/// What the spans of the streamed rows of one batch row, which has `rows`, show of `resident`.
/// Raises `streamed.begin` past rows that show nothing.
FOVEAL_DEVICE Shown shown_by_spans(const Spans& spans, i64 batch, int rows, Interval& streamed,
                                   Interval resident) {
  if (spans.count == 0) return Shown::all;
  constexpr int kGroupRows = Spans::kGroupRows;
  const Extent* groups = spans.groups + batch * ceil_div(rows, kGroupRows) * spans.count;
  const auto shown_by_group = [&](int group) {
    const Extent* first = groups + i64{group} * spans.count;
    return greater(shown_by(first[0], resident), shown_by(first[spans.count - 1], resident));
  };
  const Interval touched{streamed.begin / kGroupRows, ceil_div(streamed.end, kGroupRows)};
  Shown least = Shown::all;
  Shown most = Shown::none;
#pragma unroll 4
  for (int group = touched.begin; group < touched.end; ++group) {
    const Shown shown = shown_by_group(group);
    least = lesser(least, shown);
    most = greater(most, shown);
  }
  if (least == Shown::all || most == Shown::none) return most;

  const RowIntervals own{spans.rows + batch * rows * spans.count, spans.count};
  int first = kNoRow;
  for (int group = touched.begin; group < touched.end && first == kNoRow; ++group) {
    if (shown_by_group(group) == Shown::none) continue;
#pragma unroll 8
    for (int i = 0; i < 2 * kGroupRows; ++i) {
      const int row = clamped(group * kGroupRows + i / 2, streamed.begin, streamed.end - 1);
      if (!common(own.at(row, i % 2), resident).empty()) first = lesser(first, row);
    }
  }
  if (first == kNoRow) return Shown::none;
  streamed.begin = first;
  return Shown::some;
}

FOVEAL_DEVICE Shown shown_by_bits(const MaskBits& bits, int batch, Interval heads, Interval queries,
                                  Interval keys) {
  if (bits.row_stride == 0) queries.end = queries.begin + 1;
  u32 shown = 0;
  u32 hidden = 0;
  constexpr int kWords = 5;  // Read together, as they share a sector. They cover 128 keys.
  for (int head = heads.begin; head < heads.end; ++head) {
    for (int first = keys.begin & -32; first < keys.end; first += 32 * kWords) {
      const u32* row = bits.row(batch, head, queries.begin);
#pragma unroll 4
      for (int left = queries.size(); left > 0; --left, row += bits.row_stride) {
        FOVEAL_UNROLL
        for (int n = 0; n < kWords; ++n) {
          const int key = first + 32 * n;
          const auto below = [&](int end) { return (u64{1} << clamped(end - key, 0, 32)) - 1; };
          const auto wanted = static_cast<u32>(below(keys.end) - below(keys.begin));
          const u32 word = wanted != 0 ? __ldg(row + lesser(key / 32, bits.last_word)) : 0;
          shown |= word & wanted;
          hidden |= ~word & wanted;
        }
      }
      if (shown != 0 && hidden != 0) return Shown::some;
    }
  }
  return shown == 0 ? Shown::none : Shown::all;
}

/// Writes one item's list, for the query heads that it is drawn with. A block calls it.
class Lister {
 public:
  FOVEAL_DEVICE Lister(const PlanParams& params, const WorkList& work, const Item& item,
                       Interval heads)
      : params_(params),
        work_(work),
        item_(item),
        heads_(heads),
        residents_(params, work.of_queries, item) {}

  FOVEAL_DEVICE void write() const {
    u32* list = list_of(work_, params_.shape, item_, heads_.begin);
    const Interval range = streamed_range();
    const int tiles = ceil_div(range.size(), work_.tile_rows);
    const i64 room = i64{work_.tile_lists.per_row} * item_.rows - TileLists::kSpareWords;
    int log2 = 0;
    while (ceil_div(tiles, 1 << log2) > room) ++log2;

    __shared__ int short_by;  // Only the last granule can lack tiles.
    __syncthreads();
    if (threadIdx.x == 0) short_by = 0;
    int listed = 0;
    int stretches = 0;
    for (int first = 0; first < tiles; first += kListingThreads << log2) {
      const i64 tile = first + (i64{thread_index()} << log2);
      const int own = static_cast<int>(clamped<i64>(tiles - tile, 0, 1 << log2));
      const int rows = own * work_.tile_rows;
      int begin = own > 0 ? range.begin + static_cast<int>(tile) * work_.tile_rows : 0;
      auto [edges, unseen] = classify({begin, begin + rows});
      if (anchored()) {
        // A softmax may round its first tile differently, so that must be the same for any block.
        if (tile == 0 && edges == kHidden) edges = ListedTile::with_edges(0).bits;
      } else if (log2 == 0 && params_.splits.count == 1 && !params_.invariant) {
        // The whole call's shape decides log2, so an invariant call must not shift by it.
        const int shift =
            shift_of_stretch(edges != kHidden, unseen & -alignment(), first, stretches);
        begin += shift;
        if (shift > 0) edges = classify({begin, begin + rows}).edges;
      }
      const int place = block_scan<kListingThreads>(edges != kHidden ? 1 : 0, listed);
      if (edges == kHidden) continue;
      list[TileLists::kFirst + place] = ListedTile::with_edges(begin, edges).bits;
      if (own < 1 << log2) short_by = (1 << log2) - own;
    }
    __syncthreads();
    const bool lacks_tiles = listed == 0 && item_.tiles > 0;
    if (lacks_tiles && !work_.of_queries) zero_key_gradients();
    if (threadIdx.x != 0) return;
    list[TileLists::kTiles] = (listed << log2) - short_by;
    list[TileLists::kGranuleLog2] = log2;
    list[TileLists::kFirst + listed] = 0;
    if (!lacks_tiles || !work_.of_queries) return;
    // One masked tile gives these queries their results, and their part in a ring step's merges.
    list[TileLists::kTiles] = 1;
    list[TileLists::kFirst] = ListedTile::with_edges(item_.band_begin).bits;
    list[TileLists::kFirst + 1] = 0;
  }

 private:
  static constexpr u32 kHidden = ~0U;

  struct Class {
    u32 edges = kHidden;  ///< ListedTile's, or kHidden.
    int unseen = 0;       ///< So many of the first rows are hidden.
  };

  /// Whether the tiles keep the start that the planner gave them, which no other query can change.
  [[nodiscard]] FOVEAL_DEVICE bool anchored() const {
    return params_.invariant && work_.of_queries;
  }

  [[nodiscard]] FOVEAL_DEVICE int alignment() const {
    return work_.of_queries && params_.aligns_keys ? 8 : 1;
  }

  /// A *stretch* of tiles between hidden ones moves up to its first visible row, which often frees
  /// its last tile. The whole block calls this, for the tiles from `first` on.
  FOVEAL_DEVICE static int shift_of_stretch(bool shown, int unseen, int first, int& stretches) {
    __shared__ bool shown_tiles[2 * kListingThreads];
    __shared__ int shifts[kListingThreads];
    const u32 tile = first + threadIdx.x;
    shown_tiles[tile % (2 * kListingThreads)] = shown;
    __syncthreads();
    const int starts =
        shown && (tile == 0 || !shown_tiles[(tile - 1) % (2 * kListingThreads)]) ? 1 : 0;
    int& shift =
        shifts[(block_scan<kListingThreads>(starts, stretches) + starts) % kListingThreads];
    if (starts != 0) shift = unseen;
    __syncthreads();
    return shown ? shift : 0;
  }

  /// No attention kernel will visit these keys. A ring step only adds to their gradients.
  FOVEAL_DEVICE void zero_key_gradients() const {
    if (params_.ring_step.given()) return;
    for (RowFill fill : params_.keys.fills) {
      if (fill.view.data == nullptr) continue;
      if (work_.tile_lists.head_stride != 0) {
        fill.view.data = fill.view.at<unsigned short>(0, 0, heads_.begin / params_.shape.group());
        fill.heads = 1;
      }
      for (int row = thread_index() / 32; row < item_.rows; row += kListingThreads / 32) {
        fill_row(fill, item_.batch, item_.row + row, false);
      }
    }
  }

  /// Tiles start at the first row that the item sees. Key splits must keep their common grid.
  [[nodiscard]] FOVEAL_DEVICE Interval streamed_range() const {
    const int first = item_.band_begin;
    const Interval seen = common({first, first + item_.tiles * work_.tile_rows}, residents_.hull());
    if (seen.empty()) return {};
    if (anchored()) return {first, seen.end};
    const int step = params_.splits.count > 1 ? work_.tile_rows : alignment();
    return {seen.begin - (seen.begin - first) % step, seen.end};
  }

  [[nodiscard]] FOVEAL_DEVICE Class classify(Interval streamed) const {
    if (streamed.empty()) return {};
    const Shown own = residents_.shows(streamed);
    if (own == Shown::none) return {};
    Interval rest = streamed;
    const Shown other = shown_by_other_parts(rest);
    if (other == Shown::none) return {};
    if (own == Shown::some && !residents_.any_row_sees(rest)) return {};
    // Keys past the item's end must not reach dq.
    const bool has_spare_keys = !work_.of_queries && item_.rows < work_.block_rows;
    return {(own == Shown::some || has_spare_keys ? ListedTile::kOwnEdge : 0) |
                (other == Shown::some ? ListedTile::kOtherEdge : 0),
            residents_.first_seen(rest) - streamed.begin};
  }

  [[nodiscard]] FOVEAL_DEVICE Shown shown_by_other_parts(Interval& streamed) const {
    const MaskPlan& mask = params_.user_mask;
    const bool of_queries = work_.of_queries;
    const int rows = (of_queries ? params_.keys : params_.queries).rows;
    const Interval resident{item_.row, item_.row + item_.rows};
    streamed.end = lesser(streamed.end, rows);
    if (mask.bits.words == nullptr) {
      return shown_by_spans(of_queries ? mask.keys : mask.queries, item_.batch, rows, streamed,
                            resident);
    }
    return shown_by_bits(mask.bits, item_.batch, heads_, of_queries ? resident : streamed,
                         of_queries ? streamed : resident);
  }

  const PlanParams& params_;
  const WorkList& work_;
  const Item item_;
  const Interval heads_;
  const ResidentSide residents_;
};

/// How many lists each item has, and how many query heads one of them serves.
struct ListsOfItem {
  int count;
  int heads;

  FOVEAL_DEVICE ListsOfItem(const PlanParams& params, const WorkList& work)
      : count(work.tile_lists.head_stride != 0 ? work.heads : 1),
        heads(work.tile_lists.head_stride != 0 ? params.shape.heads / work.heads : 1) {}
};

FOVEAL_DEVICE void list_tiles(const PlanParams& params) {
  u32 number = blockIdx.x;  // Counts on from one work list into the next.
  for (int index = 0; index < params.list_count; ++index) {
    const WorkList& work = params.lists[index];
    const ListsOfItem lists(params, work);
    const u32 all = work.queue->items * lists.count;
    for (; number < all; number += gridDim.x) {
      const int head = static_cast<int>(number % lists.count) * lists.heads;
      Lister(params, work, work.in_storage_order[number / lists.count], {head, head + lists.heads})
          .write();
    }
    number -= all;
  }
}

}  // namespace foveal::gpu
