// The plan of a backward whose pass over the keys stores dS in 16 bits. dq then takes one GEMM, in
// place of three. All of dS would be too large, so the two passes take turns, on some heads a
// round.
#pragma once

#include "core/mask.h"

namespace foveal::gpu {

/// The dS of up to 64 consecutive keys of a document, for one fold of heads. It is stored in
/// *groups* of 16 rows, from the first query that sees one of the keys to the last.
///
/// A group has a *piece* for each 16 keys, with four registers from each lane of the warp that made
/// it, so it is written in whole lines. Lane 4r + c has keys r and r + 8 of queries 2c and 2c + 1,
/// and then those keys of the queries 8 further on. A register holds one key of two queries.
struct alignas(16) Slab {
  static constexpr int kKeys = 64;
  static constexpr int kGroupRows = 16;
  static constexpr int kGroupBytes = kKeys * kGroupRows * 2;
  static constexpr int kPieceBytes = kGroupBytes / 4;

  u32 offset;  ///< In groups. The planner counts those of a single fold.
  u32 groups;
  int first_query;  ///< A multiple of kGroupRows tokens into the document.
  int keys;

  /// Where the slab lies for one of a round's `folds` folds of heads. The planner's offsets are for
  /// a round of one fold. With more, each slab's copies lie side by side.
  [[nodiscard]] FOVEAL_SHARED Slab of_fold(u32 fold, u32 folds) const {
    return {offset * folds + fold * groups, groups, first_query, keys};
  }

  /// The group that starts at this token. Only those in [0, groups) are stored.
  [[nodiscard]] FOVEAL_SHARED int group_at(int query, int fold_log2) const {
    return (query - first_query) * (1 << fold_log2) >> 4;
  }
};

/// Moves the start of `rows` back to a multiple of `grid` into their document.
FOVEAL_SHARED Interval on_grid(Interval rows, Interval document, int grid) {
  return rows.empty() ? rows
                      : Interval{rows.begin - (rows.begin - document.begin) % grid, rows.end};
}

/// A document's slab with that number, without its offset.
FOVEAL_SHARED Slab cut_slab(const MaskRule& mask, Interval queries, Interval keys, int number,
                            int fold_log2) {
  const int first = keys.begin + number * Slab::kKeys;
  const int count = lesser(keys.end - first, Slab::kKeys);
  const Interval seen = on_grid({mask.queries_seeing(first, queries, keys).begin,
                                 mask.queries_seeing(first + count - 1, queries, keys).end},
                                queries, Slab::kGroupRows);
  return {0, ceil_div<u32>(seen.size() << fold_log2, Slab::kGroupRows), seen.begin, count};
}

/// Of one fold of heads.
struct SlabTotals {
  u32 slabs;
  u32 groups;
  u32 longest;
};

struct DsRound {
  static constexpr int kMostLaunches = 4;  ///< Wide heads take several for dq's columns.

  u32 first_head;
  u32 heads;                 ///< 0 if the call needs fewer rounds than were launched.
  u32 drawn[kMostLaunches];  ///< Each launch's Queue::drawn.
};

struct StoredDs {
  static constexpr int kMostRounds = 16;

  char* data = nullptr;
  Slab* slabs = nullptr;  ///< [batch * k_rows], at each slab's first key.
  DsRound* rounds = nullptr;
  u32 capacity = 0;       ///< In groups.
  int most_rounds = 0;    ///< 0 if the call does not offer this schedule.
  int least_queries = 0;  ///< That must see the mean key.

  // Of the pass over the keys.
  int fold_log2 = 0;
  int heads_per_item = 0;
  int slabs_at_once = 0;  ///< On the whole GPU.

  [[nodiscard]] FOVEAL_SHARED bool given() const { return most_rounds > 0; }

  /// The heads of the largest of these rounds.
  [[nodiscard]] FOVEAL_SHARED int most_heads(int heads, int count) const {
    return ceil_div(heads / heads_per_item, count) * heads_per_item;
  }

  /// How many rounds `heads` take. 0 if the slabs are too short to pay, need too many rounds, or
  /// leave a round too little work to outlast its longest item.
  [[nodiscard]] FOVEAL_SHARED int rounds_for(int heads, SlabTotals totals) const {
    const i64 groups = totals.groups;
    if ((groups * Slab::kGroupRows >> fold_log2) <= i64{totals.slabs} * least_queries) return 0;
    const i64 draws = heads / heads_per_item;
    const i64 fitting = capacity / (groups * (heads_per_item >> fold_log2));
    if (fitting == 0 || ceil_div(draws, fitting) > most_rounds) return 0;
    const auto count = static_cast<int>(ceil_div(draws, fitting));
    const bool even = 10 * groups * (draws / count) >= 9 * i64{totals.longest} * slabs_at_once;
    return count == 1 || even ? count : 0;
  }
};

}  // namespace foveal::gpu
