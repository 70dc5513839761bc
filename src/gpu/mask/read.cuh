// Reads a lowered mask, in the planner and in the attention kernels.
#pragma once

#include "gpu/device/device.cuh"
#include "gpu/plan/plan.h"

namespace foveal::gpu {

FOVEAL_DEVICE Interval load_interval(const Interval* source) {
  const uint2 ends = __ldg(reinterpret_cast<const uint2*>(source));
  return {static_cast<int>(ends.x), static_cast<int>(ends.y)};
}

FOVEAL_DEVICE bool holds(Interval rows, int row) { return rows.begin <= row && row < rows.end; }

FOVEAL_DEVICE Interval common(Interval a, Interval b) {
  const int begin = greater(a.begin, b.begin);
  return {begin, greater(begin, lesser(a.end, b.end))};
}

/// The 32 bits of a row of MaskBits from `key` on. Those past the last key are arbitrary.
FOVEAL_DEVICE u32 bits_from(const MaskBits& bits, const u32* row, int key, int words_on = 0) {
  const auto word = [&](int n) { return __ldg(row + lesser(key / 32 + n, bits.last_word)); };
  return static_cast<u32>((u64{word(words_on + 1)} << 32 | word(words_on)) >> (key & 31));
}

/// Whether the mask shows a key to a query.
FOVEAL_DEVICE bool lets_see(const MaskPlan& mask, const Shape& shape, u32 batch, u32 head,
                            int query, int key) {
  if (mask.bits.words != nullptr)
    return (bits_from(mask.bits, mask.bits.row(batch, head, query), key) & 1) != 0;
  const auto spans_hold = [&](const Spans& spans, int rows, int own, int other) {
    const Interval* first = spans.rows + (i64{batch} * rows + own) * spans.count;
    return spans.count == 0 || holds(load_interval(first), other) ||
           holds(load_interval(first + spans.count - 1), other);
  };
  return spans_hold(mask.queries, shape.q_rows, query, key) &&
         spans_hold(mask.keys, shape.k_rows, key, query);
}

/// The row that owns the start of an item's tile list. Each key split has rows of its own.
FOVEAL_DEVICE int list_row(const WorkList& work, const Shape& shape, const Item& item) {
  return (work.of_queries ? item.result_batch * shape.q_rows : item.batch * shape.k_rows) +
         item.row;
}

FOVEAL_DEVICE u32* list_of(const WorkList& work, const Shape& shape, const Item& item, int head) {
  return work.tile_lists.of(list_row(work, shape, item), head);
}

/// An item's tile list.
struct TileList {
  const u32* words = nullptr;
  int granule_log2 = 0;

  /// Loads the word of a tile, or of the one after the last.
  [[nodiscard]] FOVEAL_DEVICE u32 word(int tile) const {
    return __ldg(words + TileLists::kFirst + (tile >> granule_log2));
  }

  /// For tiles of `rows` rows. It is apart from word(), so that the load can start well ahead.
  [[nodiscard]] FOVEAL_DEVICE ListedTile at(int tile, int rows, u32 word) const {
    const u32 within = tile & ((1 << granule_log2) - 1);
    return {word + (within * rows << ListedTile::kRowShift)};
  }

  [[nodiscard]] FOVEAL_DEVICE ListedTile at(int tile, int rows) const {
    return at(tile, rows, word(tile));
  }
};

}  // namespace foveal::gpu
