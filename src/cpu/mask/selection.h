// The `select` argument: an item gathers the keys that any of its queries sees, and walks only
// those.
#pragma once

#include <cstdint>
#include <vector>

#include "core/call.h"
#include "cpu/mask/user_mask.h"
#include "cpu/plan.h"

namespace foveal::cpu {

/// Throws std::invalid_argument if a query of the plan names a key twice.
void check_lists(const Call& call, const Plan& plan, int threads);

/// One thread's gathered keys, which are numbered from 0 in the order of their rows.
class GatheredKeys {
 public:
  GatheredKeys(const Call& call, const Plan& plan, int tile_keys);

  [[nodiscard]] bool on() const { return selection_.given(); }

  /// Gathers what an item's lists name and its MaskRule shows. `mask` has started on the item.
  void start(const Block& block, int kv_head, VisibleLanes& mask);

  [[nodiscard]] int size() const { return size_; }
  /// A key's local row.
  [[nodiscard]] int row(int key) const { return rows_[key]; }
  /// The first key whose row is at least this one.
  [[nodiscard]] int first_from(int row) const;
  /// The words of lane_bits.h from this key on, for the panel with this first lane.
  [[nodiscard]] const u32* seen_by(int first_lane, int key) const {
    return &seen_by_[offset(first_lane, key)];
  }

  /// Cuts `keys` into parts with consecutive rows, and calls `visit(part, its global rows)`.
  template <class Visitor>
  void for_each_run(Interval keys, const Visitor& visit) const {
    for (int begin = keys.begin, end = begin; begin < keys.end; begin = end) {
      ++end;
      const int limit = key_map_.piece_end(rows_[begin]);
      while (end < keys.end && rows_[end] == rows_[end - 1] + 1 && rows_[end] < limit) ++end;
      visit(Interval{begin, end}, key_map_.global(Interval{rows_[begin], rows_[end - 1] + 1}));
    }
  }

 private:
  [[nodiscard]] i64 offset(int first_lane, int key) const {
    return i64{first_lane / kLanes} * plan_.most_keys + key;
  }

  /// These lanes see these of the document's local keys, which count from its first.
  void mark(Interval lanes, Interval keys);
  /// Moves the marked keys among `keys` to the front. The document's first has this local row.
  void compact(Interval keys, int first_row);
  void apply(VisibleLanes& mask);

  const Plan& plan_;
  KeySelection selection_;
  RowMap key_map_;
  int group_;
  int tile_keys_;

  int lanes_ = 0;
  int size_ = 0;
  std::vector<int> rows_;
  std::vector<std::uint8_t> marked_;  ///< All 0 outside start().
  std::vector<u32> seen_by_;          ///< [panel, key]. All 0 from key size_ on.
};

}  // namespace foveal::cpu
