#include "gpu/select/schedule.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace foveal::gpu {
namespace {

/// Compares the two ways to dk and dv by the share of all pairs that they compute. An item of
/// consecutive keys meets the queries of each of its blocks. An item that scatters meets the keys
/// of each of its lists, but neighbours name many of the same.
bool scattering_pays(const Call& call, i64 reach, const Variant& keys) {
  constexpr double kAddingCost = 128;  // Of a resident key's atomic additions, in streamed rows.
  const KeySelection& given = call.selection;
  const double density = 1.0 * given.count * given.key_block() / static_cast<double>(reach + 1);
  const auto share = [&](double factor) { return std::min(density * std::max(factor, 1.0), 1.0); };
  const double blocks = 1.0 * keys.block_rows / given.key_block();
  const double lists = 1.0 * keys.tile_rows / given.query_block();
  const double overhead = 1 + kAddingCost / (keys.tile_rows * call.shape.group());
  return share(std::sqrt(lists)) * overhead < share(blocks);
}

}  // namespace

// The fewer tokens an item has, the smaller the union of their lists. So it takes as many heads as
// fit, and leaves a few rows empty if their number is no power of two.
Launch selecting_query_launch(const Call& call, const Variant* variant) {
  const KeySelection& given = call.selection;
  const int group = call.shape.group();
  const bool one_head_per_thread = variant->options.alibi || variant->options.decoded;
  const int most = one_head_per_thread ? 1 << kMaxFoldLog2 : variant->block_rows;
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

void adapt_key_launches(const Call& call, i64 reach, Schedule& passes) {
  if (call.deterministic) return;
  const bool scatters = scattering_pays(call, reach, *passes.back().variant);
  for (Launch& launch : passes) {
    if (queries_resident(launch.variant->pass)) continue;
    // Some keys are named by nearly all queries. Single heads keep their items short.
    launch.heads_per_item = scatters ? call.shape.group() : 1;
    if (scatters) launch.item_queries = launch.variant->tile_rows;
  }
}

}  // namespace foveal::gpu
