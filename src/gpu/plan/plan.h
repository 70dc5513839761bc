// The plan: what the planning kernels write into the workspace and the attention kernels read. A
// *side* is the queries or the keys. A thread block keeps some rows of one side on the SM
// (*resident*), while tiles of the other side pass through shared memory (*streamed*).
#pragma once

#include "core/boundaries.h"
#include "core/mask.h"
#include "core/ring_step.h"
#include "core/view.h"
#include "gpu/plan/mask_plan.h"
#include "gpu/plan/selection_plan.h"
#include "gpu/plan/stored_ds.h"

namespace foveal::gpu {

constexpr int kPlanThreads = 1024;
constexpr int kMaxWorkLists = 8;
constexpr int kNoRow = 0x7fffffff;

/// A *run* is one document's rows on one side, without padding. Runs are in storage order. In a
/// ring step they count global rows; all else in the plan counts local ones.
struct alignas(16) Run {
  Interval rows;
  int batch;
  int partner;  ///< The same document's run on the other side, or -1.
};

/// An item of keys has a lower and an upper half. These count the tiles in which one half sees
/// nothing, and which its warpgroup may skip. Each half keeps at least one tile.
struct UnseenTiles {
  unsigned short first_by_upper;
  unsigned short last_by_lower;
};

/// A work *item*: resident rows of one document, or of several tiny ones, and the streamed tiles
/// that they can see.
struct alignas(16) Item {
  int batch;
  int row;
  int rows;
  int tiles;  ///< First `kept_tiles` from `kept_begin`, then the rest from `band_begin`.
  union {
    int kept_begin;      ///< Where queries are resident.
    UnseenTiles unseen;  ///< Where keys are.
  };
  int kept_tiles;
  int band_begin;
  int diagonal;          ///< MaskRule::diagonal of the document.
  Interval clear_tiles;  ///< Those that need no mask.
  union {
    int resident_padding;  ///< Resident keys from here on may hold padding; kNoRow if none do.
    int result_batch;      ///< Where resident queries write: `batch`, or a row of KeySplits.
  };
  int streamed_padding;  ///< As resident_padding, for streamed rows.
};

/// The global work queue: persistent blocks draw (item, head) pairs by number. Early heads come one
/// by one with items in storage order, which keeps a document in L2. The *tail*, the last
/// `tail_heads`, comes heaviest item first, so that all blocks finish at the same time.
struct Queue {
  u32 drawn;
  u32 items;
  u32 tail_heads;
  u32 left;  ///< Blocks that have asked to leave a reserved SM.
};

/// An order for several copies of a list: the first `streak` entries of each copy in turn, then the
/// next `streak` of each, and so on.
struct Interleaved {
  u32 entry;
  u32 copy;

  FOVEAL_SHARED Interleaved(u32 entries, u32 copies, u32 streak, u32 number) {
    const u32 first = number / (streak * copies) * streak;
    const u32 length = clamped(entries - first, 1U, streak);  // `number` can be past the end.
    number -= first * copies;
    copy = number / length;
    entry = first + number - copy * length;
  }
};

/// A backward call can launch several schedules, and let the planner choose one.
struct Choice {
  // A schedule's number is kStoredDs, or a sum of the other two.
  static constexpr int kFused = 1;       ///< The fused pass, in place of two passes.
  static constexpr int kSplitHeads = 2;  ///< Items of resident keys have one query head each.
  static constexpr int kStoredDs = 4;    ///< See stored_ds.h.
  static constexpr int kSchedules = 5;

  const int* chosen;  ///< Null if the host has chosen.
  int schedule;       ///< The one that this launch is part of.

  [[nodiscard]] FOVEAL_SHARED bool taken() const {
    return chosen == nullptr || *chosen == schedule;
  }
};

/// Split-KV, for a forward with too few queries to fill the GPU: each item's tiles are dealt to
/// `count` items. Their results form a batch that many times larger, which a last kernel merges.
struct KeySplits {
  int count = 1;
  View out{}, lse{};  ///< Dense. The lse is -inf for a split without tiles.
};

struct WorkList {
  Queue* queue;  ///< Null where a dense call has so few items that each block's are fixed.
  Item* in_storage_order;
  Item* heaviest_first;
  int* first_item;  ///< Scratch, one per run.
  int block_rows;
  int tile_rows;
  int heads;        ///< How many times each item is drawn.
  int blocks;       ///< How many blocks draw.
  bool of_queries;  ///< Which side is resident.
  /// If not 0, tiles start a multiple of this into their document, and documents share no items.
  int grid;
  int shortening_step;  ///< For first_block_lacks(): 0, or a factor of block_rows and tile_rows.
  Choice choice;
  TileLists tile_lists;  ///< With a UserMask. They replace the items' own ranges of tiles.

  /// A block costs the same however few rows it has. Under a causal mask a document's first block
  /// of queries costs least, so that one lacks the rows which would not fill the last. It lacks
  /// whole steps only: a finer shift would save no tile, and put the mask's edge in more of them.
  [[nodiscard]] FOVEAL_SHARED int first_block_lacks(int rows) const {
    if (shortening_step == 0) return 0;
    const int spare = block_rows - 1 - (rows + block_rows - 1) % block_rows;
    return spare - spare % shortening_step;
  }
};

/// The upper half sees queries from `upper_begin` on, and the lower half up to `lower_end`.
FOVEAL_SHARED UnseenTiles unseen_tiles(const WorkList& work, const Item& item, int upper_begin,
                                       int lower_end) {
  const auto cut = [&](int tiles) {
    return static_cast<unsigned short>(greater(lesser(tiles, lesser(item.tiles - 1, 0xffff)), 0));
  };
  int before = upper_begin - item.band_begin;
  if (work.grid > 0) before -= before % work.grid;  // Its slab starts there, and must be written.
  return {cut(2 * item.rows > work.block_rows ? before / work.tile_rows : item.tiles),
          cut(item.tiles - ceil_div(greater(lower_end - item.band_begin, 0), work.tile_rows))};
}

/// Queue::tail_heads, from the weights of one head's items. The tail must outlast the heaviest item
/// that a block can have drawn just before it. A longer one only crowds L2.
FOVEAL_SHARED u32 tail_heads(const WorkList& work, int heaviest, float total_weight) {
  constexpr float kMargin = 1.1F;
  const float wanted = kMargin * static_cast<float>(work.blocks) * static_cast<float>(heaviest) /
                       greater(total_weight, 1.0F);
  return clamped(static_cast<int>(wanted) + 1, 1, work.heads);
}

/// What the backward needs of a query row besides its tensors.
struct alignas(8) RowStatistics {
  float lse2;   ///< lse in base 2, or +inf for a row without keys, so that its weights are 0.
  float delta;  ///< rowsum(dout * out) - dlse.
};

/// A *fold* is 2^fold_log2 query heads of a GQA group that share a tile. This numbers (row, head)
/// as [head / fold][batch * rows + row][head % fold], so that such a tile's rows are consecutive.
struct FoldedRows {
  u32 rows;  ///< Over all batch rows.
  int fold_log2;

  [[nodiscard]] FOVEAL_SHARED u32 index(u32 row, u32 head) const {
    return (((head >> fold_log2) * rows + row) << fold_log2) + (head & ((1U << fold_log2) - 1));
  }
};

/// What the planner needs to choose a schedule.
struct Offer {
  int* chosen;            ///< Null if the host has chosen.
  int fusion_break_even;  ///< It fuses if the mean query sees more keys than this.
  /// If not 0, it may split heads. These are the rows and heads of an item of keys if it does not.
  int whole_heads;
  int block_rows;
  FoldedRows statistics_rows[Choice::kSchedules];
};

/// What a ring step does with a query's row of out or dq.
struct alignas(4) RowCarry {
  bool loads;   ///< It merges with the accumulator that earlier steps left.
  bool stores;  ///< It stores the accumulator, since the query has more keys to meet,
  /// or else the rounded result. Neither, if the query sees no key here. Under a UserMask, keys
  /// that it hides may never come, so every step stores the rounded result.
  bool finishes;
};

/// The part of the plan that is specific to a ring step. All null in other calls.
struct RingStepPlan {
  View accumulator;
  View corrections;
  RowCarry* carries;  ///< [batch * q_rows]
  /// The global row of each local one, or kNoRow if it has none. Only for a bias, ALiBi or dropout.
  int* query_rows;
  int* key_rows;

  [[nodiscard]] FOVEAL_SHARED bool given() const { return kMayRing && carries != nullptr; }
};

/// A 16-bit result. The planner fills its rows that no attention kernel writes, with 0 or NaN.
struct RowFill {
  View view;
  int heads;
  int columns;
};

/// The queries, or the keys.
struct Side {
  Boundaries boundaries;
  RowMap map;
  int rows;  ///< Local ones, per batch row.
  Run* runs;
  int* run_count;
  int* id_table;  ///< Scratch for segment ids, two per run.
  RowFill fills[2];
};

struct PlanParams {
  Shape shape;
  MaskRule mask;
  bool dense;  ///< No planner runs, and there are no runs, items or intervals. See dense_work.h.
  bool hides_more;  ///< Than `mask` does: the call has a UserMask or a selection.
  MaskPlan user_mask;
  bool invariant;    ///< A query's tiles follow from its position alone. See Blocks.
  bool aligns_keys;  ///< Start tiles of keys at multiples of 8, where a bias is quickest to read.
  int key_group =
      1;  ///< Tiles of keys must start at multiples of this, even before their document.
  Side queries;
  Side keys;          ///< Shares the queries' runs where the boundaries are the same.
  bool shares_items;  ///< Whether tiny documents that lie side by side may.
  KeySplits splits;
  Offer offer;
  RingStepPlan ring_step;
  int* keys_met;    ///< RingStep::keys_met
  int* runs_found;  ///< If not null, whether an earlier ring step has left both sides' runs.
  WorkList lists[kMaxWorkLists];
  int list_count;
  int list_blocks_log2;  ///< Of the blocks that make and order each list's items.
  int* faulty;
  VisibleKeys* visible_keys;   ///< [batch * q_rows]
  Interval* visible_queries;   ///< [batch * k_rows]; backward only.
  int* diagonals;              ///< [batch * q_rows]: of each row's document. Optional.
  View lse;                    ///< Forward only.
  float* max_logit;            ///< Forward only, optional.
  RowStatistics* statistics;   ///< Backward only.
  FoldedRows statistics_rows;  ///< Unless the planner chooses the schedule.
  u32* sink_blocks_done;       ///< Backward only.
  SelectPlan select;
  StoredDs stored_ds;
};

}  // namespace foveal::gpu
