// The `mask` argument, as one thread applies it to panels: a bit for each lane and key.
#pragma once

#include <array>
#include <vector>

#include "core/call.h"
#include "cpu/plan.h"
#include "cpu/rows.h"

namespace foveal::cpu {

/// Keys are local rows. A panel is named by its first lane in the item.
class VisibleLanes {
 public:
  VisibleLanes(const Call& call, MarkLanes* mark_lanes, int most_lanes, int tile_keys);

  [[nodiscard]] bool on() const { return mask_.given(); }

  /// `places` are those of all the item's lanes, and must outlast it.
  void start(const Block& block, const Place* places);

  /// `keys`, from the first to the last that the item's query spans hold.
  [[nodiscard]] Interval within_spans(Interval keys) const;

  /// For a tile within one piece.
  void load(Interval tile);

  /// The words of lane_bits.h for a panel and `keys`, which lie in the tile.
  const u32* find(int first_lane, int lanes, Interval keys);

 private:
  // Each sets `seen_by`, which has an element for each of `keys`. The last clears bits only.
  void read_booleans(int first_lane, int lanes, Interval keys, u32* seen_by) const;
  void read_query_spans(int first_lane, int lanes, Interval keys, u32* seen_by) const;
  void apply_key_spans(int first_lane, Interval keys, u32* seen_by) const;

  MarkLanes* mark_lanes_;
  UserMask mask_;
  RowMap query_map_, key_map_;
  int all_queries_, all_keys_;  ///< Global rows.
  int group_;

  Block block_;
  const Place* places_ = nullptr;
  std::vector<std::array<Interval, 2>> keys_of_lane_;  ///< Disjoint.
  Interval spanned_;                                   ///< The hull of those.

  Interval tile_;
  GlobalRows global_keys_;
  std::vector<Interval> lanes_of_key_;
  std::vector<u32> seen_by_;  ///< For each key of the tile, and one more.
};

}  // namespace foveal::cpu
