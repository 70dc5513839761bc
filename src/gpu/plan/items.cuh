// Planning, second step: a few blocks cut a side's runs into work items and order them.
#pragma once

#include "gpu/plan/block_scan.cuh"

namespace foveal::gpu {

/// The last index in [0, count) at which `reached`, which is true and then false, holds; or -1.
template <class Predicate>
FOVEAL_DEVICE int last_reached(int count, Predicate reached) {
  int low = -1;
  while (count - low > 1) {
    const int middle = low + (count - low) / 2;
    (reached(middle) ? low : count) = middle;
  }
  return low;
}

/// A tile that overshoots run `index` up to row `reach` reads other documents, which the mask
/// hides, or padding, which it cannot (0 * NaN). Returns the row to zero from, or kNoRow if none.
FOVEAL_DEVICE int padding_from(const Side& side, int index, int reach) {
  constexpr int kMostRunsToFollow = 8;  // Zeroing without need costs only time.
  const Run run = side.runs[index];
  const int last = lesser(index + kMostRunsToFollow, *side.run_count - 1);
  reach = lesser(reach, side.rows);  // TMA reads zeros past the end.
  const int own_end = side.map.local(run.rows).end;
  int real_end = own_end;
  while (real_end < reach && index < last) {
    const Run next = side.runs[++index];
    const Interval rows = side.map.local(next.rows);
    if (next.batch != run.batch || rows.begin != real_end) break;
    real_end = rows.end;
  }
  return real_end >= reach ? kNoRow : own_end;
}

/// How a side's runs are cut into blocks of resident rows. Blocks start where their document does,
/// or WorkList::first_block_lacks() rows before it. But tiny documents that lie side by side form a
/// *stretch*, which is cut at multiples of the block size, whatever its documents are.
///
/// An invariant call has no stretches, and cuts queries where their *position* is a multiple of the
/// block size. The first block may then lack rows, and its tiles start as if it had them. So a
/// query meets the same tiles in training, in a chunked prefill and in decoding.
class Blocks {
 public:
  FOVEAL_DEVICE Blocks(const PlanParams& params, const WorkList& work)
      : own(work.of_queries ? params.queries : params.keys),
        other(work.of_queries ? params.keys : params.queries),
        work_(work),
        by_position_(params.invariant && work.of_queries && params.mask.align_end),
        size_(work.block_rows),
        tiny_(params.shares_items && work.grid == 0 ? work.block_rows / 2 : -1) {}

  /// Those that start in a run. Zero if the document has no local rows on the other side, as is
  /// usual in a ring step.
  [[nodiscard]] FOVEAL_DEVICE int count(int index) const {
    const Run run = own.runs[index];
    if (run.partner < 0) return 0;
    if (!other.map.is_identity() && other.map.local(other.runs[run.partner].rows).empty()) return 0;
    if (!in_stretch(index)) return ceil_div(lacking(run) + own.map.local(run.rows).size(), size_);
    const int first = joins(index) ? ceil_div(run.rows.begin, size_) : run.rows.begin / size_;
    return ceil_div(run.rows.end, size_) - first;
  }

  struct Block {
    Interval rows;
    int last_run;
    int lacking = 0;  ///< Rows before its first.
  };

  /// Under a causal mask the heaviest of a document's come first.
  [[nodiscard]] FOVEAL_DEVICE Block get(int index, int number) const {
    const Interval rows = own.map.local(own.runs[index].rows);
    if (!in_stretch(index)) {
      const int origin = rows.begin - lacking(own.runs[index]);
      if (work_.of_queries) number = ceil_div(rows.end - origin, size_) - 1 - number;
      const int begin = origin + number * size_;
      const int first = greater(begin, rows.begin);
      return {{first, begin + lesser(size_, rows.end - begin)}, index, first - begin};
    }
    const int begin =
        number == 0 && !joins(index) ? rows.begin : ceil_div(rows.begin + number, size_) * size_;
    const int limit = (begin / size_ + 1) * size_;
    while (own.runs[index].rows.end < limit && joins(index + 1)) ++index;
    return {{begin, lesser(limit, own.runs[index].rows.end)}, index};
  }

  const Side& own;
  const Side& other;

 private:
  /// The rows that a run's first block lacks.
  [[nodiscard]] FOVEAL_DEVICE int lacking(const Run& run) const {
    if (run.rows.empty()) return 0;
    if (!by_position_) return work_.first_block_lacks(run.rows.size());
    const int rest = (other.runs[run.partner].rows.size() - run.rows.size()) % size_;
    return rest < 0 ? rest + size_ : rest;
  }

  /// Whether a run continues the stretch of the one before it.
  [[nodiscard]] FOVEAL_DEVICE bool joins(int index) const {
    if (tiny_ < 0 || index == 0 || index == *own.run_count) return false;
    const Run before = own.runs[index - 1];
    const Run run = own.runs[index];
    const auto is_tiny = [&](Interval rows) { return !rows.empty() && rows.size() <= tiny_; };
    return is_tiny(before.rows) && is_tiny(run.rows) && before.batch == run.batch &&
           before.rows.end == run.rows.begin;
  }

  [[nodiscard]] FOVEAL_DEVICE bool in_stretch(int index) const {
    return joins(index) || joins(index + 1);
  }

  const WorkList& work_;
  bool by_position_;
  int size_;
  int tiny_;  // The most rows of a tiny document.
};

/// What any row of a block sees, and what all see (`clear`). Its first and last rows decide both.
struct Coverage {
  Interval kept, band;
  Interval clear;
};

FOVEAL_DEVICE Coverage cover_queries(const MaskRule& mask, Interval block, Interval queries,
                                     Interval keys) {
  const VisibleKeys first = mask.keys_seen_by(block.begin, queries, keys);
  const VisibleKeys last = mask.keys_seen_by(block.end - 1, queries, keys);
  return {last.kept,
          {first.band.begin, last.band.end},
          {last.band.begin, greater(last.band.begin, first.band.end)}};
}

FOVEAL_DEVICE Coverage cover_keys(const MaskRule& mask, Interval block, Interval queries,
                                  Interval keys) {
  const Interval first = mask.queries_seeing(block.begin, queries, keys);
  const Interval last = mask.queries_seeing(block.end - 1, queries, keys);
  // `end` drops once, after the kept keys; a block that holds the drop counts as nowhere clear.
  const i64 drop = keys.begin + mask.keep_first;
  const int clear_end = block.begin < drop && drop < block.end ? 0 : first.end;
  return {{},
          {first.begin, greater(first.end, last.end)},
          {last.begin, greater(last.begin, clear_end)}};
}

/// Block `number` of run `index`.
FOVEAL_DEVICE Item make_item(const PlanParams& params, const WorkList& work, const Blocks& blocks,
                             int index, int number) {
  const bool of_queries = work.of_queries;
  const Side& own = blocks.own;
  const Side& other = blocks.other;
  const Run run = own.runs[index];
  const auto [rows, last, lacking] = blocks.get(index, number);

  Item item{};
  item.batch = run.batch;
  item.row = rows.begin;
  item.rows = rows.size();

  const Interval block{own.map.global(rows.begin), own.map.global(rows.end - 1) + 1};
  const Interval partner = other.runs[run.partner].rows;
  const auto cover = [&](Interval part, Interval resident, Interval streamed) {
    return of_queries ? cover_queries(params.mask, part, resident, streamed)
                      : cover_keys(params.mask, part, streamed, resident);
  };
  Coverage seen = cover({block.begin, lesser(block.end, run.rows.end)}, run.rows, partner);
  if (params.invariant && lacking > 0 && !seen.band.empty()) {
    seen.band.begin = params.mask.keys_seen_by(block.begin - lacking, run.rows, partner).band.begin;
  }
  if (work.grid > 0) seen.band = on_grid(seen.band, partner, work.grid);
  const Run last_run = own.runs[last];
  if (last != index) {
    seen.band.end = cover({last_run.rows.begin, block.end}, last_run.rows, last_run.rows).band.end;
    seen.clear = {};
  }
  seen = {other.map.local(seen.kept), other.map.local(seen.band), other.map.local(seen.clear)};
  if (params.hides_more && !seen.kept.empty()) {  // Its tile list will skip the gap.
    seen.band = {seen.kept.begin, seen.band.empty() ? seen.kept.end : seen.band.end};
    seen.kept.end = seen.kept.begin;
  }
  item.diagonal = of_queries ? params.mask.diagonal(run.rows, partner)
                             : params.mask.diagonal(partner, run.rows);
  item.kept_begin = seen.kept.begin & -params.key_group;
  item.kept_tiles =
      seen.kept.empty() ? 0 : ceil_div(seen.kept.end - item.kept_begin, work.tile_rows);
  const int kept_reach = item.kept_begin + item.kept_tiles * work.tile_rows;
  const int alignment = greater(of_queries && params.aligns_keys ? 8 : 1, params.key_group);
  item.band_begin = greater(seen.band.begin & -(seen.band.empty() ? 1 : alignment), kept_reach);
  const int band_tiles = ceil_div(greater(seen.band.end - item.band_begin, 0), work.tile_rows);
  item.tiles = item.kept_tiles + band_tiles;
  if (of_queries || item.rows == work.block_rows) {  // Keys past the end must not reach dq.
    const int begin = ceil_div(greater(seen.clear.begin - item.band_begin, 0), work.tile_rows);
    const int end = greater((seen.clear.end - item.band_begin) / work.tile_rows, begin);
    item.clear_tiles = {item.kept_tiles + begin, item.kept_tiles + end};
  }
  if (of_queries) {
    item.result_batch = run.batch;
  } else {
    item.resident_padding = padding_from(own, last, item.row + work.block_rows);
    item.unseen = {};
    if (last == index && !params.hides_more) {
      const int middle = lesser(rows.begin + work.block_rows / 2, rows.end);
      const auto band = [&](int from, int to) {
        const Interval part{own.map.global(from), own.map.global(to - 1) + 1};
        return other.map.local(cover(part, run.rows, partner).band);
      };
      item.unseen = unseen_tiles(work, item, band(lesser(middle, rows.end - 1), rows.end).begin,
                                 band(rows.begin, middle).end);
    }
  }
  int reach = band_tiles > 0 ? item.band_begin + band_tiles * work.tile_rows : kept_reach;
  if (params.hides_more) reach = seen.band.end + work.tile_rows;  // Its tiles start anywhere.
  item.streamed_padding = padding_from(other, last_run.partner, reach);
  return item;
}

/// One split's share of an item's tiles.
FOVEAL_DEVICE Item split_item(Item item, int split, int splits, int tile_rows) {
  const int first = static_cast<int>(i64{item.tiles} * split / splits);
  const int kept_before = lesser(first, item.kept_tiles);
  item.tiles = static_cast<int>(i64{item.tiles} * (split + 1) / splits) - first;
  item.kept_begin += kept_before * tile_rows;
  item.kept_tiles = lesser(item.kept_tiles - kept_before, item.tiles);
  item.band_begin += (first - kept_before) * tile_rows;
  item.clear_tiles = {greater(item.clear_tiles.begin - first, 0),
                      greater(item.clear_tiles.end - first, 0)};
  item.result_batch = item.batch * splits + split;
  return item;
}

/// The bucket of an item's cost, for a counting sort: sixteen per octave, the heaviest first.
FOVEAL_DEVICE int cost_class(int tiles) {
  const int octaves_and_sixteenths = __float_as_int(static_cast<float>(tiles + 1)) >> 19;
  return kPlanThreads - 1 - (octaves_and_sixteenths - 127 * 16);
}

/// The blocks that plan a list are neighbours, and each takes every count()-th item.
struct Share {
  int count_log2 = 0;

  [[nodiscard]] FOVEAL_DEVICE int count() const { return 1 << count_log2; }
  [[nodiscard]] FOVEAL_DEVICE int list() const {
    return static_cast<int>(blockIdx.x >> count_log2);
  }
  /// Of this block's n-th item.
  [[nodiscard]] FOVEAL_DEVICE int place(int n) const {
    return (n << count_log2) + (static_cast<int>(blockIdx.x) & (count() - 1));
  }
};

/// Stores make(0) to make(items - 1) in both of the list's orders, and starts its queue. Each block
/// sorts its own share. Neighbouring items weigh about the same, so the shares are alike, and
/// interleaving them orders the whole list well enough.
FOVEAL_DEVICE void order_items(const WorkList& work, int items, auto make, Share share = {}) {
  const int first = share.place(thread_index());
  const int stride = kPlanThreads * share.count();
  __shared__ int class_cursor[kPlanThreads];
  __shared__ int heaviest;
  __shared__ float total_weight;
  class_cursor[threadIdx.x] = 0;
  if (threadIdx.x == 0) {
    heaviest = 0;
    total_weight = 0;
  }
  __syncthreads();

  for (int i = first; i < items; i += stride) {
    const Item item = make(i);
    work.in_storage_order[i] = item;
    atomicAdd(&class_cursor[cost_class(item.tiles)], 1);
  }
  __syncthreads();

  int sorted = 0;
  class_cursor[threadIdx.x] = block_scan(class_cursor[threadIdx.x], sorted);
  __syncthreads();
  int most = 0;
  float weight = 0;
  for (int i = first; i < items; i += stride) {
    const Item item = work.in_storage_order[i];
    const int rank = atomicAdd(&class_cursor[cost_class(item.tiles)], 1);
    work.heaviest_first[share.place(rank)] = item;
    most = greater(most, item.tiles + 1);
    weight += static_cast<float>(item.tiles + 1);
  }
  most = __reduce_max_sync(kAllLanes, most);
  weight = sum_over_lanes(weight, 1, 32);
  if (lane_index() == 0 && most > 0) {
    atomicMax(&heaviest, most);
    atomicAdd(&total_weight, weight);
  }
  __syncthreads();

  if (first == 0) {
    const float all = total_weight * static_cast<float>(share.count());
    *work.queue = {0, static_cast<u32>(items), tail_heads(work, heaviest, all), 0};
  }
}

/// All blocks of a list write the same `first_item`, and each reads it after its own writes.
FOVEAL_DEVICE void plan_items(const PlanParams& params, const WorkList& work, Share share) {
  const Blocks blocks(params, work);
  const int splits = params.splits.count;
  const int runs = *params.faulty != 0 || !work.choice.taken() ? 0 : *blocks.own.run_count;
  int items = 0;
  for (int first = 0; first < runs; first += kPlanThreads) {
    const int run = first + thread_index();
    const int count = run < runs ? blocks.count(run) * splits : 0;
    const int before = block_scan(count, items);
    if (run < runs) work.first_item[run] = before;
  }
  const auto make = [&](int index) {
    const int run = last_reached(runs, [&](int r) { return work.first_item[r] <= index; });
    const int number = index - work.first_item[run];
    const Item item = make_item(params, work, blocks, run, number / splits);
    return splits > 1 ? split_item(item, number % splits, splits, work.tile_rows) : item;
  };
  order_items(work, items, make, share);
}

}  // namespace foveal::gpu
