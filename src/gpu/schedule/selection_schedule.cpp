#include "gpu/schedule/selection_schedule.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "gpu/shapes/estimate.h"

namespace foveal::gpu {
namespace {

/// In a fold, so that each of Hopper's warpgroups holds whole tokens.
constexpr int kMostHeads = 64;

/// Of a resident key's atomic additions, in streamed rows.
constexpr int kAddingCost = 128;

/// These options take all of a thread's scores to be of one head.
bool needs_single_heads(const Variant& variant) {
  return variant.options.alibi || variant.options.decoded;
}

/// Fewer queries name fewer keys, but each key must meet enough rows to pay for adding its result.
Launch scattering_launch(const Call& call, const Variant* variant) {
  const int group = call.shape.group();
  Launch launch{.variant = variant, .heads_per_item = group, .item_queries = variant->tile_rows};
  while (!needs_single_heads(*variant) && launch.fold_log2 < kMaxFoldLog2 &&
         group % (2 << launch.fold_log2) == 0 &&
         launch.item_queries > call.selection.query_block() &&
         launch.item_queries / 2 * group > kAddingCost) {
    ++launch.fold_log2;
    launch.item_queries /= 2;
  }
  return launch;
}

/// Some keys are named by nearly all queries. Their items must not outlast an SM's share of all
/// work, which limits the heads that an item takes.
Launch inverted_launch(const Call& call, const Variant* variant) {
  const i64 most = variant->folds_heads ? i64{call.selection.count} * call.shape.heads / 128 : 1;
  const int group = call.shape.group();
  int fold = 0;
  while (fold < kMaxFoldLog2 && group % (2 << fold) == 0 && 2 << fold <= most) ++fold;
  return {variant, 1 << fold, fold};
}

/// Takes the heads of the dq pass's items, and the tokens of several.
Launch bundled_launch(const Launch& dq, const Variant* variant) {
  const int fold = std::countr_zero(static_cast<unsigned>(dq.heads_per_item));
  return {.variant = variant,
          .heads_per_item = dq.heads_per_item,
          .fold_log2 = std::min(fold, kMaxFoldLog2),
          .item_queries = Bundles::kItems * (dq.variant->block_rows >> dq.fold_log2)};
}

/// Compares the two ways to dk and dv by the share of all pairs that they compute. An item of
/// consecutive keys meets the queries of each of its blocks. An item that scatters meets the keys
/// of each of its lists, but neighbours name many of the same.
bool pays(const Launch& scattering, const Call& call, i64 reach) {
  const KeySelection& given = call.selection;
  const double density = 1.0 * given.count * given.key_block() / static_cast<double>(reach + 1);
  const auto share = [&](double factor) { return std::min(density * std::max(factor, 1.0), 1.0); };
  const double blocks = 1.0 * scattering.variant->block_rows / given.key_block();
  const double lists = 1.0 * scattering.item_queries / given.query_block();
  const double rows = 1.0 * scattering.item_queries * call.shape.group();
  if (scattering.variant->reads_weights) return share(std::sqrt(lists)) / 3 <= share(blocks);
  const double overhead = 1 + kAddingCost / rows;
  return share(std::sqrt(lists)) * overhead < share(blocks);
}

}  // namespace

// The fewer tokens an item has, the smaller the union of their lists. So it takes as many heads as
// fit, and leaves a few rows empty if their number is no power of two.
Launch selecting_query_launch(const Call& call, const Variant* variant) {
  const KeySelection& given = call.selection;
  const int group = call.shape.group();
  const int most =
      needs_single_heads(*variant) ? 1 << kMaxFoldLog2 : std::min(variant->block_rows, kMostHeads);
  int heads = std::min(group & -group, most);
  if (heads * given.query_block() < variant->block_rows) {
    heads = std::min(group, most);
    while (group % heads != 0) --heads;
  }
  Launch launch{variant, heads, std::countr_zero(std::bit_ceil(static_cast<unsigned>(heads)))};
  // Other queries' blocks would change which keys share a tile.
  if (call.invariant && given.key_block() < variant->tile_rows) launch.item_queries = 1;
  return launch;
}

Bundles bundles_of(const Call& call, const Schedule& passes) {
  if (!passes.back().variant->reads_weights) return {};
  constexpr i64 kMostBytes = i64{1088} << 20;
  const KeySelection& given = call.selection;
  const int rows = passes.back().item_queries;
  const i64 lists = ceil_div(rows / Bundles::kItems - 1, given.query_block()) + 1;
  const i64 blocks = std::min<i64>(lists * given.count, given.blocks({0, call.shape.k_rows}));
  const i64 tile = passes.front().variant->tile_rows;
  const i64 slots = ceil_div(std::max<i64>(blocks * given.key_block(), 1), tile) * tile;
  // A round gives each SM the same number of the dq pass's items.
  const i64 waves = kMostBytes / (kSms * slots * Bundles::kKeyWords * i64{sizeof(u32)});
  Bundles bundles{};
  bundles.rows = rows;
  bundles.slots = static_cast<u32>(slots);
  bundles.stride = static_cast<u32>(waves * kSms / Bundles::kItems);
  return bundles;
}

void adapt_key_launches(const Call& call, const Platform& platform, i64 reach, Schedule& passes) {
  if (call.deterministic) return;
  if (const Variant* dk = platform.find(Pass::dk, call); dk != nullptr && dk->reads_weights) {
    const Schedule bundled{passes.front(), bundled_launch(passes.front(), dk)};
    if (pays(bundled.back(), call, reach) &&
        bundles_of(call, bundled).stride >= 2 * kSms / Bundles::kItems) {
      passes = bundled;
      return;
    }
  }
  const bool scatters = pays(scattering_launch(call, passes.back().variant), call, reach);
  for (Launch& launch : passes) {
    if (queries_resident(launch.variant->pass)) continue;
    launch = (scatters ? scattering_launch : inverted_launch)(call, launch.variant);
  }
}

}  // namespace foveal::gpu
