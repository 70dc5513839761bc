// The work items of a *dense* call: a batch without boundaries, in which every row sees a band of
// the other side. They follow from a few numbers, so the attention kernel computes each as it draws
// it, and no planner runs.
#pragma once

#include "gpu/plan/plan.h"

namespace foveal::gpu {

struct DenseWork {
  u32 items;       ///< For each head. 0 in a call that has a plan.
  u32 tail_heads;  ///< As in a Queue.
  u32 streak;      ///< The tail hands out this many neighbouring items of a head at a time.
  u32 batch;
  u32 blocks;   ///< In a batch row.
  u32 splits;   ///< KeySplits::count. No item has fewer tiles.
  int lacking;  ///< The rows that the first block lacks. See WorkList.
  int resident_rows;
  int streamed_rows;
  int first_seen;  ///< By resident row 0, before the band is cut to the streamed rows.
  int end_seen;
  int diagonal;
  bool alike;  ///< Its items weigh the same, so the tail keeps them in storage order, for L2.

  [[nodiscard]] FOVEAL_SHARED bool given() const { return items > 0; }

  [[nodiscard]] FOVEAL_SHARED Interval seen_by(int row) const {
    return {clamped(row + first_seen, 0, streamed_rows), clamped(row + end_seen, 0, streamed_rows)};
  }

  /// As the planner would make it. Under a causal mask, block 0 is the heaviest.
  [[nodiscard]] FOVEAL_SHARED Item item(const WorkList& list, u32 batch_row, u32 block,
                                        u32 split) const {
    const u32 tile_rows = list.tile_rows;
    Item item{};
    item.batch = static_cast<int>(batch_row);
    const int begin =
        static_cast<int>(list.of_queries ? blocks - 1 - block : block) * list.block_rows - lacking;
    item.row = greater(begin, 0);
    item.rows = lesser(begin + list.block_rows, resident_rows) - item.row;
    const Interval first = seen_by(item.row);
    const Interval last = seen_by(item.row + item.rows - 1);
    u32 tiles = (last.end - first.begin + tile_rows - 1) / tile_rows;
    item.band_begin = first.begin;
    if (splits > 1) {
      const u32 longer = tiles % splits;
      tiles /= splits;
      item.band_begin += static_cast<int>((split * tiles + lesser(split, longer)) * tile_rows);
      tiles += split < longer ? 1 : 0;
    }
    item.tiles = static_cast<int>(tiles);
    if (list.of_queries || item.rows == list.block_rows) {  // Keys past the end must not reach dq.
      const u32 from = (greater(last.begin - item.band_begin, 0) + tile_rows - 1) / tile_rows;
      const u32 to = greater(first.end - item.band_begin, 0) / tile_rows;
      item.clear_tiles = {static_cast<int>(from), static_cast<int>(greater(from, to))};
    }
    item.diagonal = diagonal;
    if (list.of_queries) {
      item.result_batch = static_cast<int>(batch_row * splits + split);
    } else {
      item.resident_padding = kNoRow;
      const int middle = item.row + list.block_rows / 2;
      item.unseen = unseen_tiles(list, item, seen_by(middle).begin, seen_by(middle - 1).end);
    }
    item.streamed_padding = kNoRow;
    return item;
  }

  /// Item `index` in storage order, or in the order of the queue's tail.
  [[nodiscard]] FOVEAL_SHARED Item item(const WorkList& list, u32 index, bool in_tail) const {
    u32 split = 0;
    if (splits > 1) {
      split = index % splits;
      index /= splits;
    }
    const Interleaved place(blocks, batch, in_tail && !alike ? streak : blocks, index);
    return item(list, place.copy, place.entry, split);
  }
};

/// What a dense call's kernels count with, and must find at its starting value.
struct ResetParams {
  u32* zeros;
  int zero_count;
  float* max_logit;  ///< Optional.
  int heads;
};

}  // namespace foveal::gpu
