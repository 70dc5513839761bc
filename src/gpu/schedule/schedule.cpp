#include "gpu/schedule/schedule.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "gpu/mask/planner.h"
#include "gpu/schedule/selection_schedule.h"
#include "gpu/schedule/stored_schedule.h"
#include "gpu/shapes/estimate.h"

namespace foveal::gpu {
namespace {

/// The more heads a tile folds, the fewer tokens it spans, and the closer it follows the mask's
/// edge.
int fold_log2(int heads, const Variant& variant) {
  return std::min(std::countr_zero(static_cast<unsigned>(heads)), variant.most_fold_log2);
}

/// Chunks, a user's blocks and a ring step's rows are best met by items that start with their
/// document. An invariant call cuts its queries by position.
bool shortens_first_block(const Call& call) {
  return call.mask.causal && call.mask.chunk == 0 && !call.user_mask.given() &&
         !call.selection.given() && !call.ring_step.given() && !call.invariant;
}

/// How many of the other side's `rows` a row can see, for a document of the mean length. The number
/// of segments is unknown to the host, which assumes a few.
i64 typical_reach(const Call& call, const Boundaries& other, i64 rows) {
  if (other.slots == 0) return 0;
  const i64 mean =
      other.segment_ids.given ? other.rows / 4 : i64{call.shape.batch} * other.rows / other.slots;
  return std::min({mean, call.mask.reach(), rows});
}

/// A smaller call would lose too much to the launches of the schedules that the planner turns down.
bool planner_may_choose(const Call& call) {
  const Shape& shape = call.shape;
  return !call.ring_step.given() &&
         i64{shape.batch} * shape.q_rows * shape.heads * shape.dim >= 1 << 24;
}

/// The planner weighs each document by its tokens, and the host by its count. So the planner's mean
/// is the larger, and must pass this to make the fused pass pay. Under a UserMask it counts
/// visible keys instead.
int planned_break_even(const Call& call, const Variant& fused) {
  return (call.user_mask.given() ? 4 : 7) * fused.fusion_break_even(call) / 4;
}

enum class Fusion : int { no, yes, planner_decides };

/// Fusing dq saves two GEMMs in seven, but zeroes, adds to and rounds an fp32 copy of dq.
Fusion fusion(const Call& call, const Variant* fused) {
  const Shape& shape = call.shape;
  // Decoded operands give dq and dk different factors.
  if (fused == nullptr || call.deterministic || call.precise || call.fp8.decoded) return Fusion::no;
  // That copy spans all of a ring step's queries, however few keys it has.
  if (call.ring_step.given() && shape.k_rows < shape.q_rows / 4) return Fusion::no;
  const bool can_plan = planner_may_choose(call);
  if (!call.keys.segment_ids.given && !(call.user_mask.given() && can_plan)) {
    const i64 reach = typical_reach(call, call.keys, shape.k_rows);
    return reach > fused->fusion_break_even(call) ? Fusion::yes : Fusion::no;
  }
  const bool may_be_long =
      std::min<i64>(shape.k_rows, call.mask.reach()) > planned_break_even(call, *fused);
  return may_be_long && can_plan ? Fusion::planner_decides : Fusion::no;
}

/// In the time of one streamed row.
double key_pass_time(const Call& call, const Launch& launch) {
  constexpr double kStoring = 150;   // To start an item, and to store its dk and dv,
  constexpr double kAdding = 400;    // or else to add them to an accumulator,
  constexpr double kRounding = 600;  // which is also zeroed and rounded,
  constexpr double kLaunches = 250;  // by two more kernels.
  const Shape& shape = call.shape;
  const WorkList list = launch.work_list(call);
  Costs costs{static_cast<double>(launch.heads_per_item), kStoring};
  if (launch.heads_per_item < shape.group() || call.dv_in_dk) {
    const i64 accumulators = i64{shape.batch} * ceil_div(shape.k_rows, list.block_rows) *
                             (call.deterministic ? list.heads : shape.kv_heads);
    costs.per_item = kAdding;
    costs.per_pass = static_cast<double>(accumulators) / kSms * kRounding + kLaunches;
  }
  // With segment ids, the planner takes the fused pass only for long documents.
  const Variant& variant = *launch.variant;
  return estimate(call, list, costs,
                  is_fused(variant.pass) ? planned_break_even(call, variant) : 0);
}

/// An item that covers a whole GQA group needs no atomics for dk and dv. Groups are split where
/// that would leave too few items to balance, or make the fused pass stream more than L2 holds.
Launch quickest_key_launch(const Call& call, const Variant* variant) {
  constexpr i64 kFewestItems = 4 * kSms;
  constexpr i64 kMostStreamedBytes = 32 << 20;
  const Shape& shape = call.shape;
  // A ring step adds to the caller's dk and dv, so it has no place for parts in a fixed order.
  const bool may_split = !(call.deterministic && call.ring_step.given()) && !call.invariant;
  if (differs_between_heads(call.user_mask)) return {variant, may_split ? 1 : shape.group(), 0};
  if (!may_split) return key_launch(variant, shape.group());
  const i64 blocks = i64{shape.batch} * ceil_div(shape.k_rows, variant->block_rows);
  const i64 bytes_per_head =
      is_fused(variant->pass) ? typical_reach(call, call.queries, shape.q_rows) * shape.dim * 8 : 0;
  // Shapes tell little of the work in these calls, so only the number of items counts.
  const bool opaque = call.selection.given() || call.user_mask.given() || call.ring_step.given();
  Launch best = key_launch(variant, 1);
  for (int heads = 2; heads <= shape.group(); ++heads) {
    if (shape.group() % heads != 0 || heads * bytes_per_head > kMostStreamedBytes) continue;
    const Launch launch = key_launch(variant, heads);
    if (opaque ? blocks * (shape.heads / heads) >= kFewestItems
               : key_pass_time(call, launch) <= key_pass_time(call, best)) {
      best = launch;
    }
  }
  return best;
}

/// A mask can leave a few keys that nearly all queries see, such as the root of a tree. An item of
/// those could outlast all others, so each schedule is also offered with one head to an item.
std::vector<Schedule> with_split_heads(const Call& call, const std::vector<Schedule>& schedules) {
  const int whole = schedules.front().back().heads_per_item;
  std::size_t launches = 0;
  for (const Schedule& schedule : schedules) launches += 2 * schedule.size();
  if (!call.user_mask.given() || !planner_may_choose(call) || call.deterministic || whole == 1 ||
      launches > kMaxWorkLists) {
    return schedules;
  }
  std::vector<Schedule> all;
  for (const int heads : {whole, 1}) {
    for (const Schedule& schedule : schedules) {
      for (Launch& launch : all.emplace_back(schedule)) {
        if (!queries_resident(launch.variant->pass)) launch = key_launch(launch.variant, heads);
      }
    }
  }
  return all;
}

}  // namespace

WorkList Launch::work_list(const Call& call) const {
  WorkList work{};
  work.of_queries = queries_resident(variant->pass);
  work.blocks = variant->blocks_per_sm;
  work.block_rows = variant->block_rows >> (work.of_queries ? fold_log2 : 0);
  work.tile_rows = variant->tile_rows >> (work.of_queries ? 0 : fold_log2);
  work.heads = call.shape.heads / heads_per_item;
  if (stored_ds.given()) work.grid = work.of_queries ? Slab::kKeys : Slab::kGroupRows;
  if (item_queries > 0) {
    work.of_queries = true;
    work.block_rows = item_queries;
  }
  if (work.of_queries && work.grid == 0 && shortens_first_block(call))
    work.shortening_step = std::gcd(work.block_rows, work.tile_rows);
  return work;
}

Launch key_launch(const Variant* variant, int heads) {
  return {variant, heads, variant->folds_heads ? fold_log2(heads, *variant) : 0};
}

Launch query_launch(const Call& call, const Variant* variant) {
  if (call.selection.given() && variant->pass != Pass::dbias)
    return selecting_query_launch(call, variant);
  const int fold = call.bias.given || differs_between_heads(call.user_mask)
                       ? 0
                       : fold_log2(call.shape.group(), *variant);
  return {variant, 1 << fold, fold};
}

Launch query_launch(Pass pass, const Call& call, const Platform& platform) {
  return query_launch(call, platform.find(pass, call));
}

int key_splits(const Call& call, const Launch& forward) {
  // In the time of a tile: to start and end an item, and to merge.
  constexpr i64 kItemCost = 2;
  constexpr i64 kMergeCost = 6;
  const Shape& shape = call.shape;
  const WorkList work = forward.work_list(call);
  const i64 blocks = i64{shape.batch} * ceil_div(shape.q_rows, work.block_rows);
  const i64 items = std::max<i64>(blocks, call.queries.slots) * work.heads;
  const i64 at_once = kSms * work.blocks;
  if (items == 0 || items >= at_once || call.ring_step.given() || call.invariant) return 1;
  if (call.selection.given()) return 1;
  const i64 tiles = typical_reach(call, call.keys, shape.k_rows) / work.tile_rows;
  const auto cost = [&](i64 splits) {
    return ceil_div(items * splits, at_once) * (ceil_div(tiles, splits) + kItemCost) +
           (splits > 1 ? kMergeCost : 0);
  };
  int best = 1;
  for (int splits = 2; items * splits <= 2 * at_once && 4 * splits <= tiles; ++splits) {
    if (cost(splits) < cost(best)) best = splits;
  }
  return 4 * cost(best) <= 3 * cost(1) ? best : 1;
}

std::vector<Schedule> backward_schedules(const Call& call, const Platform& platform) {
  if (const Variant* sliding = platform.find(Pass::sliding, call))
    return {{key_launch(sliding, call.shape.group())}};
  const Variant* fused = platform.find(Pass::dq_dk_dv, call);
  const Fusion choice = fusion(call, fused);
  if (choice == Fusion::yes) return {{quickest_key_launch(call, fused)}};
  Schedule passes{query_launch(call.precise ? Pass::precise_dq : Pass::dq, call, platform)};
  const int columns = passes[0].variant->dq_columns;
  for (int first = columns; first < call.shape.dim; first += columns) {
    passes.push_back(passes[0]);
    passes.back().first_column = first;
  }
  if (const Variant* both = platform.find(Pass::dk_dv, call)) {
    passes.push_back(quickest_key_launch(call, both));
  } else {
    const Launch dv = quickest_key_launch(call, platform.find(Pass::dv, call));
    passes.insert(passes.end(),
                  {{platform.find(Pass::dk, call), dv.heads_per_item, dv.fold_log2}, dv});
  }
  if (call.selection.given()) {
    adapt_key_launches(call, platform, typical_reach(call, call.keys, call.shape.k_rows), passes);
    return {passes};
  }
  std::vector<Schedule> offered{passes};
  if (const Schedule stored = stored_schedule(call, platform, passes); !stored.empty()) {
    if (call.is_whole()) return {stored};
    offered.push_back(stored);
  }
  if (choice == Fusion::planner_decides) offered.push_back({quickest_key_launch(call, fused)});
  return with_split_heads(call, offered);
}

Offer offer_of(const Call& call, const std::vector<Schedule>& schedules) {
  const Launch& first = schedules.front().back();
  const Launch& last = schedules.back().back();
  const bool splits = call.user_mask.given() && schedules.size() > 1 &&
                      schedules[schedules.size() / 2].back().variant == first.variant;
  Offer offer{};
  offer.fusion_break_even =
      last.variant != first.variant ? planned_break_even(call, *last.variant) : kNoRow;
  offer.whole_heads = splits ? first.heads_per_item : 0;
  offer.block_rows = first.variant->block_rows;
  return offer;
}

int number_of(const Schedule& schedule, const Offer& offer) {
  if (schedule.front().stored_ds.given()) return Choice::kStoredDs;
  const Launch& keys = schedule.back();
  return (is_fused(keys.variant->pass) ? Choice::kFused : 0) +
         (keys.heads_per_item < offer.whole_heads ? Choice::kSplitHeads : 0);
}

}  // namespace foveal::gpu
