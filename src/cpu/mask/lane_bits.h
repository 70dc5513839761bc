// Which queries of a panel see which keys: a word for each key, with a bit for each lane.
#pragma once

#include <algorithm>

#include "core/mask.h"
#include "cpu/plan.h"
#include "cpu/steps.h"

namespace foveal::cpu {

static_assert(kLanes == 32, "a u32 has a bit for each lane");

/// The bits of the lanes below `end`, which may lie outside the panel.
inline u32 lanes_below(int end) {
  return static_cast<u32>((u64{1} << std::clamp(end, 0, kLanes)) - 1);
}

/// The bits of `lanes`, in the panel that starts at lane `first`.
inline u32 bits_of(Interval lanes, int first = 0) {
  return lanes_below(lanes.end - first) & ~lanes_below(lanes.begin - first);
}

/// The block's lanes that hold these query rows, where each row has `group` lanes.
inline Interval lanes_of(const Block& block, int group, Interval rows) {
  const auto lane = [&](i64 row) {
    return static_cast<int>(clamped<i64>(row * group - block.first_lane, 0, block.lanes));
  };
  return {lane(rows.begin), lane(rows.end)};
}

inline Interval cut(Interval rows, Interval to) {
  return {std::clamp(rows.begin, to.begin, to.end), std::clamp(rows.end, to.begin, to.end)};
}

class LaneBits {
 public:
  /// Takes the words of `keys`, which must last until hide(). Returns those keys from the first to
  /// the last that any lane sees.
  Interval narrow(Interval keys, const u32* seen_by, int lanes) {
    const Interval seen = trimmed(keys, seen_by, 0);
    hides_ = trimmed(seen, seen_by + (seen.begin - keys.begin), lanes_below(lanes));
    seen_by_ = seen_by + (hides_.begin - keys.begin);
    return seen;
  }

  /// Sets the hidden scores to -inf. The panel's rows are the keys that narrow() returned.
  template <class Real>
  void hide(const Steps<Real>& steps, Interval keys, Real* scores) const {
    if (hides_.empty()) return;
    steps.hide_lanes(scores + i64{hides_.begin - keys.begin} * kLanes, hides_.size(), seen_by_);
  }

 private:
  /// `keys`, without those at either end that are seen by exactly `lanes`.
  static Interval trimmed(Interval keys, const u32* seen_by, u32 lanes) {
    int begin = 0;
    int end = keys.size();
    while (begin < end && seen_by[begin] == lanes) ++begin;
    while (begin < end && seen_by[end - 1] == lanes) --end;
    return {keys.begin + begin, keys.begin + end};
  }

  Interval hides_;  ///< The hull of the keys that some lane does not see.
  const u32* seen_by_ = nullptr;
};

}  // namespace foveal::cpu
