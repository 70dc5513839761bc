#include "gpu/schedule/stored_schedule.h"

#include <algorithm>
#include <cmath>

#include "gpu/schedule/accumulators.h"
#include "gpu/shapes/estimate.h"

namespace foveal::gpu {
namespace {

/// The workspace stays within an fp32 copy of q, k and v, of which 1/32 is left for the plan and
/// the statistics. Above 1 GiB, dS also stays within what a fused pass takes, which is a copy of q.
/// Rounds of more than 4 GiB would save nothing, and could overflow the planner's sums.
i64 most_bytes(const Call& call, const Launch& keys) {
  constexpr i64 kGigabyte = i64{1} << 30;
  const Shape& shape = call.shape;
  const i64 q = i64{4} * shape.batch * shape.q_rows * shape.heads * shape.dim;
  const i64 k_and_v = i64{4} * shape.batch * shape.k_rows * shape.kv_heads *
                      (shape.dim + (call.values_in_keys ? 0 : shape.dim_v));
  const i64 room = (q + k_and_v) / 32 * 31 - 4 * Accumulators(call, keys).total();
  return std::clamp<i64>(room, 0, std::clamp(q, kGigabyte, 4 * kGigabyte));
}

/// Whether dbias can be summed from stored dS.
bool sums_stored_ds(const Call& call) {
  const Shape& shape = call.shape;
  const BiasShape& own = call.bias.shape;
  return call.is_whole() && own.heads == shape.heads && own.q_rows > 1 && own.k_rows > 1;
}

/// The smallest round that pays. With a bias, it must also fill the GPU with warps that each sum
/// over the batch.
i64 least_bytes(const Call& call, const StoredBreakEven& break_even) {
  const i64 summed = call.bias.given && call.bias.shape.batch == 1 ? call.shape.batch : 1;
  return std::max<i64>(break_even.slim ? 256 : 64, 4 * summed) << 20;
}

u32 saturated(double count) { return static_cast<u32>(std::min(std::ceil(count), 0x1p31)); }

/// What the planner will find, if the host knows the lengths. Otherwise a guess.
SlabTotals expected_slabs(const Call& call, int fold_log2) {
  const Shape& shape = call.shape;
  if (!call.is_whole()) {
    const Bands bands = guess_bands(call, Slab::kKeys, Slab::kGroupRows);
    const double groups_per_token = std::ldexp(1.0 / Slab::kGroupRows, fold_log2);
    return {saturated(bands.count), saturated(bands.count * bands.mean * groups_per_token),
            saturated(bands.longest * groups_per_token)};
  }
  const int slabs = ceil_div(shape.k_rows, Slab::kKeys);
  double groups = 0;
  u32 longest = 0;
  for (int number = 0; number < slabs; ++number) {
    const Slab slab = cut_slab(call.mask, {0, shape.q_rows}, {0, shape.k_rows}, number, fold_log2);
    groups += slab.groups;
    longest = std::max(longest, slab.groups);
  }
  return {static_cast<u32>(slabs * shape.batch), saturated(groups * shape.batch), longest};
}

/// With no more memory and rounds than those slabs need, or none if they do not fit or pay. A guess
/// of several rounds keeps all the room, in case the real slabs then need one round less. Segment
/// ids need some of it for their larger plan.
StoredDs layout(const Call& call, const Launch& keys, const StoredBreakEven& break_even) {
  constexpr int kFewRounds = 4;
  const int heads = call.shape.heads;
  StoredDs stored{.capacity = static_cast<u32>(most_bytes(call, keys) / Slab::kGroupBytes),
                  .most_rounds = break_even.slim ? kFewRounds : StoredDs::kMostRounds,
                  .least_queries = break_even.queries,
                  .fold_log2 = keys.fold_log2,
                  .heads_per_item = keys.heads_per_item,
                  .slabs_at_once = static_cast<int>(kSms) * keys.variant->slabs_per_sm};
  const SlabTotals totals = expected_slabs(call, keys.fold_log2);
  const int rounds = stored.rounds_for(heads, totals);
  if (rounds == 0) return {};
  const int draws = heads / keys.heads_per_item;
  if (call.is_whole() || rounds == 1 || call.keys.segment_ids.given)
    stored.capacity = (stored.most_heads(heads, rounds) >> keys.fold_log2) * totals.groups;
  const int spare = call.is_whole() ? 0 : 1;
  stored.most_rounds = std::min({rounds + spare, draws, StoredDs::kMostRounds});
  return stored;
}

}  // namespace

Schedule stored_schedule(const Call& call, const Platform& platform, const Schedule& passes) {
  constexpr int kRowsToPayForAdding = 600;
  const Shape& shape = call.shape;
  const Variant* dq = platform.find(Pass::stored_dq, call);
  if (dq == nullptr || call.precise || call.invariant || call.fp8.on || call.mask.keep_first > 0 ||
      (call.bias.given && !sums_stored_ds(call))) {
    return {};
  }
  StoredBreakEven break_even = dq->stored_break_even;
  if (break_even.slim && call.is_whole()) return {};
  // Items with fewer heads make smaller rounds possible, but must add their dk and dv. That pays
  // only for long documents, which segment ids give no sign of.
  const int quickest = passes.back().heads_per_item;
  const int fewest = break_even.slim || call.keys.segment_ids.given ? quickest : 1;
  for (int heads = quickest; heads >= fewest; --heads) {
    if (shape.group() % heads != 0) continue;
    const Launch keys = key_launch(passes[1].variant, heads);
    if (most_bytes(call, keys) < least_bytes(call, break_even)) break;
    if (heads < quickest)
      break_even.queries = std::max(break_even.queries, kRowsToPayForAdding / heads);
    const StoredDs stored = layout(call, keys, break_even);
    if (i64{stored.capacity} * Slab::kGroupBytes < least_bytes(call, break_even)) continue;
    Schedule schedule{{dq, 1 << keys.fold_log2, keys.fold_log2}, keys};
    if (passes.size() > 2) schedule.push_back(key_launch(passes.back().variant, heads));
    schedule[0].stored_ds = schedule[1].stored_ds = stored;
    return schedule;
  }
  return {};
}

}  // namespace foveal::gpu
