// The order in which blocks draw work items, on both back ends.
#pragma once

#include "gpu/common/pass.h"
#include "gpu/mask/read.cuh"

namespace foveal::gpu {

/// What a number from the queue stands for, in a list of `items`.
struct Turn {
  bool exists;
  bool in_tail;
  u32 index;  ///< In storage order, or in the tail's.
  u32 heads;  ///< Which group of them.

  FOVEAL_DEVICE Turn(u32 items, u32 tail_heads, u32 all_heads, u32 number, u32 streak = 1) {
    const u32 early_heads = all_heads - tail_heads;
    exists = number < items * all_heads;
    in_tail = number >= early_heads * items;
    if (in_tail) number -= early_heads * items;
    const Interleaved place(items, in_tail ? tail_heads : early_heads, in_tail ? streak : items,
                            number);
    index = place.entry;
    heads = (in_tail ? early_heads : 0) + place.copy;
  }
};

struct Drawn {
  const Item* item;        ///< Null past the end of the list.
  u32 heads;               ///< Which group of them.
  bool finishes_together;  ///< As in Work.
};

/// Where each item is drawn for this many groups of heads.
FOVEAL_DEVICE Drawn find_item(const WorkList& list, u32 heads, u32 number) {
  const Queue* queue = list.queue;
  const Turn turn(__ldg(&queue->items), lesser(__ldg(&queue->tail_heads), heads), heads, number);
  if (!turn.exists) return {};
  return {(turn.in_tail ? list.heaviest_first : list.in_storage_order) + turn.index, turn.heads,
          turn.in_tail};
}

FOVEAL_DEVICE Drawn find_item(const WorkList& list, u32 number) {
  return find_item(list, list.heads, number);
}

/// An item, with the heads that it was drawn for. One without tiles ends the block's work.
struct Work : Item {
  int head;  ///< The first query head.
  int kv_head;
  int key_accumulator;  ///< The head of dk and dv that it adds to, where those are fp32.
  /// Whether it is drawn heaviest first, and so ends about when its document's other items do.
  bool finishes_together;
  unsigned char granule_log2;  ///< Of its tile list, if it has one.

  FOVEAL_DEVICE void assign_heads(const PassParams& params, Drawn drawn) {
    head = static_cast<int>(drawn.heads) * params.heads_per_item;
    kv_head = head / params.shape.group();
    key_accumulator = params.own_key_accumulators ? static_cast<int>(drawn.heads) : kv_head;
    finishes_together = drawn.finishes_together;
  }

  /// With a UserMask, after assign_heads().
  FOVEAL_DEVICE void assign_list(const PassParams& params) {
    const u32* words = tile_list(params).words;
    tiles = static_cast<int>(__ldg(words + TileLists::kTiles));
    granule_log2 = __ldg(words + TileLists::kGranuleLog2);
  }

  [[nodiscard]] FOVEAL_DEVICE TileList tile_list(const PassParams& params) const {
    return {list_of(params.work, params.shape, *this, head), granule_log2};
  }

  /// Without a tile list: the first row of a streamed tile of `rows` rows.
  [[nodiscard]] FOVEAL_DEVICE int tile_begin(int tile, int rows) const {
    return tile < kept_tiles ? kept_begin + tile * rows : band_begin + (tile - kept_tiles) * rows;
  }
};

}  // namespace foveal::gpu
