#include "cpu/plan.h"

#include <algorithm>
#include <stdexcept>
#include <string>

#include "cpu/steps.h"

namespace foveal::cpu {
namespace {

struct Document {
  int batch = 0;
  Interval queries;
  Interval keys;

  [[nodiscard]] i64 pairs() const { return static_cast<i64>(queries.size()) * keys.size(); }
};

struct Run {
  i64 id = 0;
  Interval rows;
};

[[noreturn]] void reject(Fault fault, const char* side, i64 culprit) {
  throw std::invalid_argument(std::string(describe(fault)) + ": got " + std::to_string(culprit) +
                              " for the " + side);
}

Slot checked_slot(const Boundaries& boundaries, int index, const char* side) {
  const Slot slot = boundaries.slot(index);
  if (slot.fault != Fault::none) reject(slot.fault, side, slot.culprit);
  return slot;
}

std::vector<Document> pair_slots(const Call& call) {
  std::vector<Document> documents;
  for (int index = 0; index < call.queries.slots; ++index) {
    const Slot queries = checked_slot(call.queries, index, "queries");
    const Slot keys = checked_slot(call.keys, index, "keys");
    documents.push_back({queries.batch, queries.rows, keys.rows});
  }
  return documents;
}

/// One batch row's runs of a non-zero id, sorted by id.
std::vector<Run> find_runs(const Boundaries& boundaries, int batch, const char* side) {
  std::vector<Run> runs;
  for (int row = 0; row < boundaries.rows;) {
    const int begin = row;
    const i64 id = boundaries.segment_ids.at(row, batch);
    while (row < boundaries.rows && boundaries.segment_ids.at(row, batch) == id) ++row;
    if (id != 0) runs.push_back({id, {begin, row}});
  }
  std::sort(runs.begin(), runs.end(), [](const Run& a, const Run& b) { return a.id < b.id; });
  for (std::size_t i = 1; i < runs.size(); ++i) {
    if (runs[i].id == runs[i - 1].id) reject(Fault::repeated_id, side, runs[i].id);
  }
  return runs;
}

std::vector<Document> pair_runs(const Call& call) {
  std::vector<Document> documents;
  for (int batch = 0; batch < call.shape.batch; ++batch) {
    const std::vector<Run> queries = find_runs(call.queries, batch, "queries");
    const std::vector<Run> keys = find_runs(call.keys, batch, "keys");
    auto partner = keys.begin();
    for (const Run& run : queries) {
      while (partner != keys.end() && partner->id < run.id) ++partner;
      if (partner != keys.end() && partner->id == run.id) {
        documents.push_back({batch, run.rows, partner->rows});
      }
    }
  }
  return documents;
}

/// A large block reuses each tile of keys more often, but a small problem needs small blocks to
/// keep many threads busy.
int lanes_per_block(const Call& call) {
  if (call.invariant) return 128;  // Blocks group the terms of dk and dv.
  constexpr int kEnoughItems = 32;
  const Shape& shape = call.shape;
  const i64 total = static_cast<i64>(shape.batch) * shape.q_rows * shape.heads;
  int lanes = 256;
  while (lanes > 64 && total / lanes < kEnoughItems) lanes /= 2;
  if (call.selection.given()) {  // A block computes what any of its lists names, so it holds few.
    const i64 of_list = i64{shape.group()} * call.selection.query_block();
    return static_cast<int>(std::min<i64>(lanes, ceil_div<i64>(of_list, kLanes) * kLanes));
  }
  return lanes;
}

}  // namespace

Plan::Plan(const Call& call) : q_rows(call.shape.q_rows), block_lanes(lanes_per_block(call)) {
  std::vector<Document> documents =
      call.queries.segment_ids.given ? pair_runs(call) : pair_slots(call);
  std::erase_if(documents, [](const Document& document) { return document.pairs() == 0; });
  std::stable_sort(documents.begin(), documents.end(),
                   [](const Document& a, const Document& b) { return a.pairs() > b.pairs(); });

  visible.resize(static_cast<i64>(call.shape.batch) * q_rows);
  blind_rows = std::ssize(visible);
  const RowMap& query_map = call.ring_step.queries;
  const RowMap& key_map = call.ring_step.keys;
  for (const auto& [batch, queries, keys] : documents) {
    const Interval rows = query_map.local(queries);
    const int key_count = key_map.local(keys).size();
    if (rows.empty() || key_count == 0) continue;
    for (int row = rows.begin; row < rows.end; ++row) {
      const VisibleKeys seen =
          key_map.local(call.mask.keys_seen_by(query_map.global(row), queries, keys));
      visible[static_cast<i64>(batch) * q_rows + row] = seen;
      if (!seen.empty()) --blind_rows;
    }
    most_keys = std::max(most_keys, key_count);

    Block block{.batch = batch, .diagonal = call.mask.diagonal(queries, keys), .keys = keys};
    if (!call.ring_step.given()) {
      add_blocks(call.shape, rows, block);
      continue;
    }
    // Most queries of a ring step may see none of its keys.
    for (int end = rows.end; end > rows.begin;) {
      int begin = end;
      while (begin > rows.begin && !keys_of(batch, begin - 1).empty()) --begin;
      if (begin < end) add_blocks(call.shape, {begin, end}, block);
      end = begin - 1;
    }
  }
}

void Plan::add_blocks(const Shape& shape, Interval rows, Block& block) {
  // Of about equal size, in whole panels.
  const i64 group = shape.group();
  const i64 total = rows.size() * group;
  const i64 size = ceil_div<i64>(total, ceil_div<i64>(total, block_lanes) * kLanes) * kLanes;
  for (i64 offset = (total - 1) / size * size; offset >= 0; offset -= size) {
    block.lanes = static_cast<int>(std::min(size, total - offset));
    block.first_lane = rows.begin * group + offset;
    blocks.push_back(block);
    block.follows = true;
    most_lanes = std::max(most_lanes, block.lanes);
  }
}

}  // namespace foveal::cpu
