// Where the pass over the keys stores dS (gpu/plan/stored_ds.h), items come in rounds, and each
// with its slabs.
#pragma once

#include "gpu/common/queue.cuh"
#include "gpu/common/stored_ds.cuh"
#include "gpu/hopper/pipeline/tile.cuh"

namespace foveal::gpu::hopper {

constexpr bool kStoresDs = kTiling.stores_ds(kOptions);
constexpr bool kLoadsDs = kPass == Pass::stored_dq;

FOVEAL_DEVICE bool in_round(const Params& params) {
  return kLoadsDs || (kStoresDs && params.ds_round != nullptr);
}

/// As find_item(), among the round's heads.
FOVEAL_DEVICE Drawn find_in_round(const Params& params, u32 number) {
  const u32 heads = __ldg(&params.ds_round->heads) / params.heads_per_item;
  if (heads == 0) return {};
  Drawn drawn = find_item(params.work, heads, number);
  // A round is mostly tail, but holds so few heads that its items can still share Q and dO in L2.
  drawn.finishes_together = false;
  drawn.heads += __ldg(&params.ds_round->first_head) / params.heads_per_item;
  return drawn;
}

/// The slab at this key, placed for the fold that starts with `head`.
FOVEAL_DEVICE Slab slab_at(const Params& params, int batch, int key, int head) {
  const DsRound* round = params.ds_round;
  return load_slab(params.stored_ds, batch * params.shape.k_rows + key)
      .of_fold((head - __ldg(&round->first_head)) >> params.fold_log2,
               __ldg(&round->heads) >> params.fold_log2);
}

struct StoringWork : Work {
  static constexpr int kSlabs = kTiling.block_rows() / Slab::kKeys;

  /// Group g of a slab is stored at `origin + fold * groups + g`, for the call's fold of heads with
  /// that number.
  struct alignas(16) Place {
    u32 origin;
    int first;   ///< The group at which the item's first tile starts. It can be negative.
    u32 groups;  ///< 0 if the item ends before this slab.
  } places[kSlabs];

  /// By the scheduler warp, after assign_heads().
  FOVEAL_DEVICE void assign_places(const Params& params) {
    if (lane_index() >= kSlabs) return;
    const int key = lane_index() * Slab::kKeys;
    const Slab slab = key < rows ? slab_at(params, batch, row + key, head) : Slab{};
    places[lane_index()] = {slab.offset - (head >> params.fold_log2) * slab.groups,
                            slab.group_at(band_begin, params.fold_log2), slab.groups};
  }
};

/// Stores a math warp's dS^T. That is read much later, so it should not displace Q and dO in L2.
class DsWriter {
 public:
  /// A load between two GEMMs would delay the second, so the item's values stay in registers.
  FOVEAL_DEVICE void open(const Params& params, const Work& work) {
    if constexpr (kStoresDs) {
      const auto own = static_cast<const StoringWork&>(work).places[warp_first_row() / Slab::kKeys];
      origin_ = uniform(static_cast<int>(own.origin));
      first_ = uniform(own.first);
      groups_ = uniform(in_round(params) ? static_cast<int>(own.groups) : 0);
    }
  }

  FOVEAL_DEVICE void store(const Params& params, int tile, int head,
                           const Operand<kTileRows>& ds) const {
    if constexpr (kStoresDs) {
      if (!in_round(params)) return;
      const int first = first_ + tile * (kTileRows / Slab::kGroupRows);
      const int group = origin_ + (head >> params.fold_log2) * groups_ + first;
      const char* target =
          params.stored_ds.data + i64{group} * Slab::kGroupBytes + threadIdx.x % 128 * 16;
      FOVEAL_UNROLL
      for (int i = 0; i < kTileRows / Slab::kGroupRows; ++i) {
        const u32* x = ds.columns(i);
        asm volatile(
            "{ .reg .pred p; setp.lt.u32 p, %5, %6;"
            "@p st.global.cs.v4.b32 [%0], {%1, %2, %3, %4}; }" ::"l"(target +
                                                                     i * Slab::kGroupBytes),
            "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "r"(first + i), "r"(groups_));
      }
    }
  }

 private:
  int origin_ = 0;
  int first_ = 0;
  int groups_ = 0;
};

}  // namespace foveal::gpu::hopper
