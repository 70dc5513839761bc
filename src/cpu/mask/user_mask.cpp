#include "cpu/mask/user_mask.h"

#include <algorithm>
#include <cstdint>

#include "cpu/mask/lane_bits.h"

namespace foveal::cpu {
namespace {

Interval hull(Interval a, Interval b) {
  if (a.empty() || b.empty()) return a.empty() ? b : a;
  return {std::min(a.begin, b.begin), std::max(a.end, b.end)};
}

}  // namespace

VisibleLanes::VisibleLanes(const Call& call, MarkLanes* mark_lanes, int most_lanes, int tile_keys)
    : mark_lanes_(mark_lanes),
      mask_(call.user_mask),
      query_map_(call.ring_step.queries),
      key_map_(call.ring_step.keys),
      all_queries_(call.queries.rows),
      all_keys_(call.keys.rows),
      group_(call.shape.group()),
      keys_of_lane_(mask_.query.count > 0 ? most_lanes : 0),
      lanes_of_key_(mask_.key.count > 0 ? tile_keys : 0),
      seen_by_(on() ? tile_keys + 1 : 0) {}

void VisibleLanes::start(const Block& block, const Place* places) {
  block_ = block;
  places_ = places;
  if (mask_.query.count == 0) return;
  spanned_ = {};
  for (int lane = 0; lane < block.lanes; ++lane) {
    std::array<Interval, 2> spans{};
    for (int span = 0; span < mask_.query.count; ++span) {
      spans[span] = key_map_.local(mask_.query.at(block.batch, places[lane].row, span, all_keys_));
    }
    const Interval both = hull(spans[0], spans[1]);
    if (!cut(spans[0], spans[1]).empty()) spans = {both, Interval{}};
    keys_of_lane_[lane] = spans;
    spanned_ = hull(spanned_, both);
  }
}

Interval VisibleLanes::within_spans(Interval keys) const {
  return mask_.query.count > 0 ? cut(keys, spanned_) : keys;
}

void VisibleLanes::load(Interval tile) {
  if (!on()) return;
  tile_ = tile;
  global_keys_ = key_map_.global(tile);
  if (mask_.key.count == 0) return;
  for (int i = 0; i < tile.size(); ++i) {
    const int key = global_keys_.first + i * global_keys_.stride;
    const Interval rows = query_map_.local(mask_.key.at(block_.batch, key, 0, all_queries_));
    lanes_of_key_[i] = lanes_of(block_, group_, rows);
  }
}

const u32* VisibleLanes::find(int first_lane, int lanes, Interval keys) {
  u32* const seen_by = &seen_by_[keys.begin - tile_.begin];
  if (mask_.has_booleans) {
    read_booleans(first_lane, lanes, keys, seen_by);
  } else if (mask_.query.count > 0) {
    read_query_spans(first_lane, lanes, keys, seen_by);
  } else {
    std::fill_n(seen_by, keys.size(), lanes_below(lanes));
  }
  if (mask_.key.count > 0) apply_key_spans(first_lane, keys, seen_by);
  return seen_by;
}

void VisibleLanes::read_booleans(int first_lane, int lanes, Interval keys, u32* seen_by) const {
  const BiasView& view = mask_.booleans;
  const int first_key = global_keys_.first + (keys.begin - tile_.begin) * global_keys_.stride;
  const auto row_of = [&](int lane) {
    const auto [batch, row, head] = places_[first_lane + lane];
    return static_cast<const std::uint8_t*>(view.data) + view.offset(batch, head, row, first_key);
  };
  const i64 stride = view.key_stride * global_keys_.stride;
  const int count = keys.size();
  std::fill_n(seen_by, count, 0);
  // Neighbouring lanes share a row if the mask lacks the head axis or the query axis.
  for (int begin = 0, end = 0; begin < lanes; begin = end) {
    const std::uint8_t* const row = row_of(begin);
    while (end < lanes && row_of(end) == row) ++end;
    mark_lanes_(row, stride, count, bits_of({begin, end}), seen_by);
  }
}

void VisibleLanes::read_query_spans(int first_lane, int lanes, Interval keys, u32* seen_by) const {
  // Each end of a span flips its lane's bit, from that key on.
  std::fill_n(seen_by, keys.size() + 1, 0);
  for (int lane = 0; lane < lanes; ++lane) {
    for (const Interval span : keys_of_lane_[first_lane + lane]) {
      const Interval part = cut(span, keys);
      seen_by[part.begin - keys.begin] ^= 1U << lane;
      seen_by[part.end - keys.begin] ^= 1U << lane;
    }
  }
  for (int i = 1; i < keys.size(); ++i) seen_by[i] ^= seen_by[i - 1];
}

void VisibleLanes::apply_key_spans(int first_lane, Interval keys, u32* seen_by) const {
  for (int i = 0; i < keys.size(); ++i) {
    seen_by[i] &= bits_of(lanes_of_key_[keys.begin - tile_.begin + i], first_lane);
  }
}

}  // namespace foveal::cpu
