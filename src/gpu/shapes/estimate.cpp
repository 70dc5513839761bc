#include "gpu/shapes/estimate.h"

#include <algorithm>
#include <cmath>

namespace foveal::gpu {
namespace {

/// The items of documents of one length.
struct Items {
  double count;  ///< In one document.
  double mean_cost;
  double most_cost;
  bool alike;
};

/// `exact`: the length is known, and so is how the last block and tile fall.
Items items_of(const MaskRule& mask, const WorkList& list, const Costs& costs, double queries,
               double keys, bool exact) {
  const double block = list.block_rows;
  const double tile = list.tile_rows;
  const double own = list.of_queries ? queries : keys;
  const double other = list.of_queries ? keys : queries;
  const auto reach = static_cast<double>(mask.reach());
  const bool banded = reach + block < other;

  const double widest = std::min(keys, reach);
  const double seeing = mask.causal && mask.align_end ? std::min(queries, keys) : queries;
  const double ramp =
      mask.causal ? std::clamp(widest - std::max(keys - seeing, 0.0), 0.0, seeing) : 0;
  const double pairs = seeing * widest - ramp * ramp / 2;
  const double most = banded ? reach + block - 1 : other;
  const double mean = std::min(pairs / own + (banded ? block : block / 2), most);
  const bool alike = mean > 0.85 * most;

  const auto cost = [&](double tokens, bool known) {
    const double tiled = known ? std::ceil(tokens / tile) * tile : tokens + tile / 2;
    return tiled * costs.per_token + costs.per_item;
  };
  const double most_cost = cost(most, exact || banded);
  return {exact ? std::ceil(own / block) : own / block + 0.5, alike ? most_cost : cost(mean, false),
          most_cost, alike};
}

/// Lengths, as shares of a batch row: of the documents that hold most tokens, and of one long one.
struct Pack {
  double usual;
  double longest;
  bool exact = false;
};

double time_of(const Call& call, const WorkList& list, const Costs& costs, const Pack& pack) {
  const Shape& shape = call.shape;
  const auto items = [&](double share) {
    return items_of(call.mask, list, costs, share * shape.q_rows, share * shape.k_rows, pack.exact);
  };
  const double usual_share = std::min(pack.usual, 1.0);
  const double longest_share = std::min(pack.longest, 1.0);
  const Items usual = items(usual_share);
  const Items longest = items(longest_share);
  const double usual_count = (shape.batch - longest_share) / usual_share * usual.count;
  const double count = usual_count + longest.count;
  const double mean = (usual_count * usual.mean_cost + longest.count * longest.mean_cost) / count;
  double waves = count * list.heads / static_cast<double>(kSms * list.blocks);
  // Light items fill the last wave, if there are any.
  waves = !usual.alike ? waves + 0.25 : pack.exact ? std::ceil(waves - 1e-6) : waves + 0.5;
  // The pass lasts as long as the greater of these. Where lengths are guessed either may be that,
  // so their 4-norm serves as a smooth maximum.
  const double spread = waves * mean;
  const double single = longest.most_cost;
  return costs.per_pass + (pack.exact ? std::max(spread, single)
                                      : std::sqrt(std::hypot(spread * spread, single * single)));
}

/// Tiny documents share items, which see their own rows and the rest of those that they cut.
double time_of_stretch(const Call& call, const WorkList& list, const Costs& costs) {
  const int slot = call.queries.slot_rows;
  const int tokens = list.block_rows + (list.block_rows % slot != 0 ? slot : 0);
  const i64 items = i64{ceil_div(call.shape.q_rows, list.block_rows)} * list.heads;
  const double item =
      ceil_div(tokens, list.tile_rows) * list.tile_rows * costs.per_token + costs.per_item;
  return static_cast<double>(ceil_div(items, kSms * list.blocks)) * item + costs.per_pass;
}

}  // namespace

double estimate(const Call& call, const WorkList& list, const Costs& costs, i64 least_tokens) {
  const Shape& shape = call.shape;
  const Boundaries& side = call.queries;
  if (shape.batch == 0 || shape.q_rows == 0 || shape.k_rows == 0 || side.slots == 0) return 0;
  const auto time = [&](const Pack& pack) { return time_of(call, list, costs, pack); };
  const auto mean = [&](const Pack& even, const Pack& usual, const Pack& skewed) {
    return std::cbrt(time(even) * time(usual) * time(skewed));
  };
  if (side.segment_ids.given) {
    const auto share = [&](i64 tokens) {
      return static_cast<double>(std::max(tokens, least_tokens)) / shape.q_rows;
    };
    return mean({share(256), share(1024)}, {share(1024), share(4096)},
                {share(shape.q_rows / 4), 1});
  }
  const double slot = static_cast<double>(shape.batch) / side.slots;
  if (side.cu_seqlens.given) {
    return mean({slot, 3 * slot}, {2 * slot, 5 * slot}, {2 * slot, 16 * slot});
  }
  if (side.slot_rows > 0) return time_of_stretch(call, list, costs);
  const bool padded = side.seqlens.given || call.keys.seqlens.given;
  return time(padded ? Pack{0.75, 1} : Pack{1, 1, true});
}

Bands guess_bands(const Call& call, int block_rows, int tile_rows) {
  const Shape& shape = call.shape;
  const Boundaries& side = call.keys;
  if (shape.batch == 0 || shape.q_rows == 0 || shape.k_rows == 0 || side.slots == 0) return {};
  double share = 1;  // Of a batch row, for each document.
  if (side.segment_ids.given) {
    share = 4096.0 / shape.k_rows;
  } else if (side.cu_seqlens.given) {
    share = 2.5 * shape.batch / side.slots;
  } else if (side.slot_rows > 0) {
    share = 1.0 * side.slot_rows / shape.k_rows;
  }
  share = std::min(share, 1.0);
  const bool exact = !side.segment_ids.given && !side.cu_seqlens.given;
  WorkList list{};
  list.block_rows = block_rows;
  list.tile_rows = tile_rows;
  const Items items =
      items_of(call.mask, list, {1, 0}, share * shape.q_rows, share * shape.k_rows, exact);
  return {items.count * shape.batch / share, items.mean_cost, items.most_cost};
}

double estimate_per_token(const MaskRule& mask, const WorkList& list, const Costs& costs) {
  constexpr double kLength = 1 << 20;
  return items_of(mask, list, costs, kLength, kLength, false).mean_cost / list.block_rows;
}

}  // namespace foveal::gpu
