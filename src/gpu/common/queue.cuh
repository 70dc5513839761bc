// The order in which blocks draw work items, on both back ends.
#pragma once

#include "gpu/common/pass.h"
#include "gpu/mask/read.cuh"

namespace foveal::gpu {

/// What a number from the queue stands for.
struct Drawn {
  const Item* item;  ///< Null past the end of the list.
  u32 heads;         ///< Which group of them.
  bool in_tail;
};

FOVEAL_DEVICE Drawn find_item(const WorkList& list, u32 number) {
  const u32 items = __ldg(&list.queue->items);
  const u32 tail_heads = __ldg(&list.queue->tail_heads);
  if (number >= items * list.heads) return {};
  const u32 early_heads = list.heads - tail_heads;
  if (number < early_heads * items) {
    return {list.in_storage_order + number % items, number / items, false};
  }
  number -= early_heads * items;
  return {list.heaviest_first + number / tail_heads, early_heads + number % tail_heads, true};
}

/// An item, with the heads that it was drawn for. One without tiles ends the block's work.
struct Work : Item {
  int head;  ///< The first query head.
  int kv_head;
  int key_accumulator;         ///< The head of dk and dv that it adds to, where those are fp32.
  bool in_tail;                ///< Among the items that are drawn heaviest first.
  unsigned char granule_log2;  ///< Of its tile list, if it has one.

  FOVEAL_DEVICE void assign_heads(const PassParams& params, Drawn drawn) {
    head = static_cast<int>(drawn.heads) * params.heads_per_item;
    kv_head = head / params.shape.group();
    key_accumulator = params.own_key_accumulators ? static_cast<int>(drawn.heads) : kv_head;
    in_tail = drawn.in_tail;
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
