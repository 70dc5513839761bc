#include "gpu/schedule/dense.h"

#include <algorithm>

namespace foveal::gpu {
namespace {

/// So that a row plus an end of the band fits 32 bits.
constexpr int kMostDenseRows = 1 << 29;

bool fits(const Boundaries& side) { return side.rows > 0 && side.rows <= kMostDenseRows; }

DenseWork band_of(const Call& call, bool of_queries) {
  const MaskRule& mask = call.mask;
  const Shape& shape = call.shape;
  DenseWork work{};
  work.resident_rows = of_queries ? shape.q_rows : shape.k_rows;
  work.streamed_rows = of_queries ? shape.k_rows : shape.q_rows;
  work.diagonal = mask.diagonal({0, shape.q_rows}, {0, shape.k_rows});
  // Key row minus query row, for the visible pairs.
  const i64 least = work.diagonal - mask.left;
  const i64 most = work.diagonal + (mask.causal ? 0 : mask.right);
  const auto cut = [](i64 x) {
    return static_cast<int>(clamped<i64>(x, -kMostDenseRows, kMostDenseRows));
  };
  work.first_seen = cut(of_queries ? least : -most);
  work.end_seen = cut(1 + (of_queries ? most : -least));
  return work;
}

DenseWork cut_up(const Call& call, const WorkList& list) {
  DenseWork work = band_of(call, list.of_queries);
  work.batch = call.shape.batch;
  work.blocks = ceil_div(work.resident_rows, list.block_rows);
  work.lacking = list.first_block_lacks(work.resident_rows);
  work.splits = 1;
  return work;
}

/// The tail takes one item from each of its batch rows and heads in turn. If the Q and dO of all
/// those overflow L2, neighbouring items are better drawn together, at a small cost in balance.
u32 streak_of(const Call& call, const WorkList& list, const DenseWork& work, int mean_tiles) {
  constexpr i64 kMostStreamedBytes = 24 << 20;
  constexpr u32 kStreaks = 8;  // In a batch row.
  const Shape& shape = call.shape;
  const i64 heads = i64{work.tail_heads} * (shape.heads / list.heads);
  const i64 rows = i64{work.batch} * heads * mean_tiles * list.tile_rows;
  if (list.of_queries || 2 * rows * (shape.dim + shape.dim_v) <= kMostStreamedBytes) return 1;
  return std::max(work.blocks / kStreaks, 1U);
}

}  // namespace

bool is_dense(const Call& call, std::span<const Launch> launches, int splits) {
  if (call.shape.batch == 0 || !call.is_whole() || !fits(call.queries) || !fits(call.keys))
    return false;
  if (call.invariant || call.mask.chunk > 0 || call.mask.keep_first > 0) return false;
  // Only the planner writes the results of a row that sees nothing, or of a split without tiles.
  // A band is narrowest at its ends.
  const auto all_see = [](const DenseWork& work) {
    return !work.seen_by(0).empty() && !work.seen_by(work.resident_rows - 1).empty();
  };
  return all_see(band_of(call, true)) && std::ranges::all_of(launches, [&](const Launch& launch) {
           if (!launch.variant->computes_items || launch.stored_ds.given()) return false;
           const WorkList list = launch.work_list(call);
           const DenseWork work = cut_up(call, list);
           const auto tiles = [&](u32 block) { return work.item(list, 0, block, 0).tiles; };
           return all_see(work) && std::min(tiles(0), tiles(work.blocks - 1)) >= splits;
         });
}

DenseWork dense_work(const Call& call, const WorkList& list, int splits) {
  DenseWork work = cut_up(call, list);
  work.splits = splits;
  work.items = work.batch * work.blocks * splits;
  const auto weight = [&](u32 block) { return work.item(list, 0, block, 0).tiles + 1; };
  const int middle = weight(work.blocks / 2);
  const auto [lightest, heaviest] = std::minmax({weight(0), middle, weight(work.blocks - 1)});
  work.alike = lightest == heaviest;
  work.tail_heads =
      tail_heads(list, heaviest, static_cast<float>(middle) * static_cast<float>(work.items));
  work.streak = work.alike ? 1 : streak_of(call, list, work, middle - 1);
  return work;
}

}  // namespace foveal::gpu
