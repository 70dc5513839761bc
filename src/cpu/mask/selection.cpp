#include "cpu/mask/selection.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/refuse.h"
#include "cpu/mask/lane_bits.h"
#include "cpu/threads.h"

namespace foveal::cpu {
namespace {

/// Those that have a lane in the block.
Interval rows_of(const Block& block, int group) {
  return {static_cast<int>(block.first_lane / group),
          static_cast<int>(ceil_div<i64>(block.first_lane + block.lanes, group))};
}

class ListChecker {
 public:
  ListChecker(const Call& call, const Plan& plan)
      : selection_(call.selection),
        plan_(plan),
        group_(call.shape.group()),
        named_(selection_.blocks({0, call.keys.rows})) {}

  void operator()(i64 item) {
    const Block& block = plan_.blocks[item / selection_.groups];
    const Interval rows = rows_of(block, group_);
    for (int row = rows.begin; row < rows.end; ++row) {
      if (row == rows.begin || row % selection_.query_block() == 0) {
        check(block, row, static_cast<int>(item % selection_.groups));
      }
    }
  }

 private:
  void check(const Block& block, int row, int kv_head) {
    const i64 list = selection_.list(block.batch, row, kv_head);
    const auto for_each_index = [&](const auto& visit) {
      for (int entry = 0; entry < selection_.count; ++entry) {
        const i64 index = selection_.index(list, entry);
        if (!selection_.keys(index, block.keys).empty()) visit(index);
      }
    };
    for_each_index([&](i64 index) {
      if (std::exchange(named_[index], 1) == 0) return;
      refuse("select.indices repeats ", index, " in list ", row >> selection_.query_shift,
             " (batch row ", block.batch, ", group ", kv_head,
             "); expected each index once, and -1 in the entries that name nothing");
    });
    for_each_index([&](i64 index) { named_[index] = 0; });
  }

  KeySelection selection_;
  const Plan& plan_;
  int group_;
  std::vector<std::uint8_t> named_;
};

}  // namespace

void check_lists(const Call& call, const Plan& plan, int threads) {
  if (!call.selection.given()) return;
  for_each_item(threads, std::ssize(plan.blocks) * call.selection.groups,
                [&] { return ListChecker(call, plan); });
}

GatheredKeys::GatheredKeys(const Call& call, const Plan& plan, int tile_keys)
    : plan_(plan),
      selection_(call.selection),
      key_map_(call.ring_step.keys),
      group_(call.shape.group()),
      tile_keys_(tile_keys),
      rows_(on() ? plan.most_keys : 0),
      marked_(rows_.size()),
      seen_by_(rows_.size() * ceil_div(plan.most_lanes, kLanes)) {}

void GatheredKeys::start(const Block& block, int kv_head, VisibleLanes& mask) {
  if (!on()) return;
  for (int lane = 0; lane < lanes_; lane += kLanes) {
    std::fill_n(&seen_by_[offset(lane, 0)], size_, 0);
  }
  lanes_ = block.lanes;
  const int first_row = key_map_.local(block.keys).begin;
  int begin = plan_.most_keys;
  int end = 0;
  const Interval rows = rows_of(block, group_);
  for (int row = rows.begin; row < rows.end; ++row) {
    const VisibleKeys visible = plan_.keys_of(block.batch, row);
    const i64 list = selection_.list(block.batch, row, kv_head);
    for (int entry = 0; entry < selection_.count; ++entry) {
      const Interval named =
          key_map_.local(selection_.keys(selection_.index(list, entry), block.keys));
      for (const Interval part : {cut(named, visible.kept), cut(named, visible.band)}) {
        if (part.empty()) continue;
        const Interval keys{part.begin - first_row, part.end - first_row};
        mark(lanes_of(block, group_, {row, row + 1}), keys);
        begin = std::min(begin, keys.begin);
        end = std::max(end, keys.end);
      }
    }
  }
  compact({std::min(begin, end), end}, first_row);
  if (mask.on()) apply(mask);
}

void GatheredKeys::mark(Interval lanes, Interval keys) {
  std::fill_n(&marked_[keys.begin], keys.size(), 1);
  for (int first = lanes.begin / kLanes * kLanes; first < lanes.end; first += kLanes) {
    const u32 bits = bits_of(lanes, first);
    u32* const seen_by = &seen_by_[offset(first, 0)];
    for (int key = keys.begin; key < keys.end; ++key) seen_by[key] |= bits;
  }
}

void GatheredKeys::compact(Interval keys, int first_row) {
  size_ = 0;
  for (int key = keys.begin; key < keys.end; ++key) {
    if (marked_[key] == 0) {  // The last key is marked.
      const void* next = std::memchr(&marked_[key], 1, keys.end - key);
      key = static_cast<int>(static_cast<const std::uint8_t*>(next) - marked_.data());
    }
    marked_[key] = 0;
    for (int lane = 0; lane < lanes_; lane += kLanes) {
      seen_by_[offset(lane, size_)] = std::exchange(seen_by_[offset(lane, key)], 0);
    }
    rows_[size_++] = first_row + key;
  }
}

void GatheredKeys::apply(VisibleLanes& mask) {
  const auto apply_to_run = [&](Interval run, GlobalRows /*rows*/) {
    const Interval rows{rows_[run.begin], rows_[run.end - 1] + 1};
    mask.load(rows);
    for (int lane = 0; lane < lanes_; lane += kLanes) {
      const u32* const shown = mask.find(lane, std::min(kLanes, lanes_ - lane), rows);
      for (int i = 0; i < run.size(); ++i) seen_by_[offset(lane, run.begin + i)] &= shown[i];
    }
  };
  for (int first = 0; first < size_; first += tile_keys_) {
    for_each_run({first, std::min(first + tile_keys_, size_)}, apply_to_run);
  }
}

int GatheredKeys::first_from(int row) const {
  return static_cast<int>(std::lower_bound(rows_.begin(), rows_.begin() + size_, row) -
                          rows_.begin());
}

}  // namespace foveal::cpu
