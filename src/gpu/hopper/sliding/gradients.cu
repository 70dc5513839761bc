// The whole backward of a short window, in five GEMMs that move each tensor once.
//
// A tile is eight tokens of eight heads, and meets all its keys at once, so its dq is complete. The
// scorer makes P and dS. Two summers hold dv and dk of the window's keys, transposed so that keys
// are wgmma's N, which need not be a multiple of 64.
#include "gpu/hopper/pipeline/store.cuh"
#include "gpu/hopper/sliding/producers.cuh"

namespace foveal::gpu::hopper {
namespace {

constexpr SlidingLayout kShared{};

/// As thread_row(), in any of the three warpgroups.
FOVEAL_DEVICE u32 own_row(int half) {
  return threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4 + 8 * half;
}

/// dq = scale * dS K, by pairs of slots from the window's oldest. One pair includes a spare slot,
/// and if that comes first, its zeros are P's last.
FOVEAL_DEVICE void make_dq(const Params& params, const Place& place) {
  constexpr int kColumns = kSliding.dq_columns;
  const u32 oldest = static_cast<u32>(place.newest + kSlots + 1 - kWindowStrips) % kSlots;
  const SlidingLayout::Weights ds{kShared.ds(place.tile).offset - oldest % 2 * kStripBytes};
#pragma unroll 1
  for (int first = 0; first < kDim; first += kColumns) {
    Accumulator<kColumns> dq;
    const Strip strip = kShared.steps.queries(params, place).strip;
    const Queries queries{params, strip, place.first};
    const auto keys = kShared.k.panel(first / kPanelColumns);
    int pair = static_cast<int>(oldest / 2);
    begin_gemm();
    Wgmma<kColumns>::template issue<false, true, true>(dq.x, ds.rows(0), keys.rows(pair));
    FOVEAL_UNROLL
    for (int i = 1; 2 * i < kWindowStrips; ++i) {
      pair = pair + 1 < kSlots / 2 ? pair + 1 : 0;
      Wgmma<kColumns>::template issue<true, true, true>(dq.x, ds.rows(i), keys.rows(pair));
    }
    commit_gemm();
    auto* row = queries.in<Element>(params.dq, own_row(0)) + first;
    await<0>(dq);
    if (first + kColumns >= kDim) {
      kShared.slots.release(place.tile);
      kShared.weights.release(place.tile);
    }
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      store_row(dq, half, params.scale, row + half * params.dq.row_stride, params.shape.dim - first,
                strip.owned && queries.has(own_row(half)));
    }
  }
}

using Scores = Accumulator<kSliding.scored_keys>;

/// Writes P and dS to shared memory. `scores` are logits in base 2, less their row's lse.
FOVEAL_DEVICE void write_weights(Scores& scores, Scores& dp, const RowStatistics (&rows)[2],
                                 u32 tile, int first_strip) {
  // Each lane names a key's row in one of four matrices: either token, of P and of dS.
  const u32 key = lane_index() % 8;
  const u32 own = kShared.p(tile).offset + lane_index() / 16 * SlidingLayout::Weights::kBytes +
                  key * 128 + (own_row(lane_index() / 8 % 2) / 8 ^ key) * 16;
  const u32 early = shared_address(own) + first_strip * kStripBytes;
  const u32 late = early - kSlots * kStripBytes;
  FOVEAL_UNROLL
  for (int strip = 0; strip < kSliding.scored_keys / kStripTokens; ++strip) {
    u32 p[2];
    u32 ds[2];
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const auto weight = [&](int j) { return fast_exp2(scores.at(half, 2 * strip + j)); };
      const auto excess = [&](int j) { return dp.at(half, 2 * strip + j) - rows[half].delta; };
      const float2 pair{weight(0), weight(1)};
      p[half] = pack(pair.x, pair.y);
      ds[half] = pack(pair.x * excess(0), pair.y * excess(1));
    }
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     (first_strip < kSlots - strip ? early : late) + strip * kStripBytes),
                 "r"(p[0]), "r"(p[1]), "r"(ds[0]), "r"(ds[1])
                 : "memory");
  }
}

/// Makes P and dS of the slots' keys from `first` on, as many as a scorer holds.
FOVEAL_DEVICE void differentiate(const Params& params, const Place& place, u32 first) {
  RowStatistics rows[2];
  u32 visible[2];
  FOVEAL_UNROLL
  for (int half = 0; half < 2; ++half) {
    rows[half] = kShared.statistics_of(place.tile, own_row(half));
    visible[half] =
        static_cast<u32>(kShared.visible(place.tile, own_row(half) / kTileHeads) >> first / 4);
  }
  Scores scores;
  Scores dp;
  multiply_transposed(scores, kShared.q.tile(place.tile),
                      Tile<kSlotKeys, kDim>{kShared.k.offset + first * 128});
  multiply_transposed(dp, kShared.dout.tile(place.tile),
                      Tile<kSlotKeys, kDimV>{kShared.v.offset + first * 128});
  await<1>(scores);
  FOVEAL_UNROLL
  for (int half = 0; half < 2; ++half) {
    FOVEAL_UNROLL
    for (int i = 0; i < Scores::kPerRow; ++i) {
      const float logit = fmaf(scores.at(half, i), params.scale2, -rows[half].lse2);
      scores.at(half, i) = (visible[half] & 1U << i) != 0 ? logit : -infinity();
    }
  }
  scores.pin();
  kShared.weights.wait_empty(place.tile);
  await<0>(dp);
  write_weights(scores, dp, rows, place.tile,
                place_in_window(static_cast<int>(first / kStripTokens), place.newest));
}

/// A scorer's main loop.
FOVEAL_DEVICE void score_tiles(const Params& params, int scorer) {
  set_registers<kTiling.sliding_registers(0)>();
  const auto serve = [&](const Place& place) {
    kShared.ready.wait_full(place.tile);
#pragma unroll 1
    for (u32 first = 0; first < kSlotKeys; first += kSliding.scored_keys)
      differentiate(params, place, first);
    fence_async_proxy();
    kShared.weights.full(place.tile).arrive();
    kShared.weights.wait_full(place.tile);
    make_dq(params, place);
  };
  kShared.steps.each_tile<kSliding.scorers>(params, serve, scorer);
}

/// The window's dv^T if kOfValues, or else its dk^T.
template <bool kOfValues>
class WindowSums {
 public:
  FOVEAL_DEVICE explicit WindowSums(const Params& params) : params_(params) {
    for (auto& panel : sums_) panel.clear();
  }

  /// Starts dv^T += dO^T P, or dk^T += Q^T dS.
  FOVEAL_DEVICE void start(u32 tile) {
    auto weights = kOfValues ? kShared.p(tile) : kShared.ds(tile);
    // A lone stage's descriptors never change, so the compiler would keep them all in registers.
    asm volatile("" : "+r"(weights.offset));
    for (auto& panel : sums_) panel.pin();
    begin_gemm();
    FOVEAL_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      const auto rows =
          kOfValues ? kShared.dout.tile(tile).panel(panel) : kShared.q.tile(tile).panel(panel);
      FOVEAL_UNROLL
      for (int i = 0; i < kTileRows / 16; ++i)
        Wgmma<kWindowKeys>::issue<true, true, false>(sums_[panel].x, rows.rows(i),
                                                     weights.columns(i));
    }
    commit_gemm();
  }

  FOVEAL_DEVICE void finish(u32 tile) {
    for (auto& panel : sums_) await<0>(panel);
    kOfValues ? kShared.dout.release(tile) : kShared.q.release(tile);
  }

  /// Stores the oldest strip's sums, and moves the others up.
  FOVEAL_DEVICE void retire(const Strip& strip) {
    const View& view = kOfValues ? params_.dv : params_.dk;
    const float factor = kOfValues ? 1.0F : params_.scale;
    const u32 token = lane_index() / 4;
    const int first = static_cast<int>(own_row(0) / 16 * 16) + thread_column();
    const bool wanted = strip.owned && (strip.keys >> token & 1) != 0;
    const int limit = wanted ? (kOfValues ? params_.shape.dim_v : params_.shape.dim) - first : 0;
    auto* row = view.at<Element>(strip.batch, strip.key_row + token, strip.kv_head);
    FOVEAL_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      float* x = sums_[panel].x;
      FOVEAL_UNROLL
      for (int half = 0; half < 2; ++half) {
        u32 pair = pack(x[2 * half] * factor, x[2 * half + 1] * factor);
        asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
        const int column = panel * kPanelColumns + 8 * half;
        if (column < limit) *reinterpret_cast<u32*>(row + first + column) = pair;
      }
      // With moves in place of additions, ptxas would keep a second copy of all sums.
      FOVEAL_UNROLL
      for (int j = 0; j < kWindowKeys / 2; ++j)
        x[j] = j + 4 < kWindowKeys / 2 ? x[j + 4] + 0.0F : 0.0F;
      sums_[panel].pin();
    }
  }

 private:
  static constexpr int kPanels = (kOfValues ? kDimV : kDim) / kPanelColumns;

  const Params& params_;
  Accumulator<kWindowKeys> sums_[kPanels];
};

/// The main loop of math warpgroup 1 or 2, with whichever gradients the tiling gives it.
template <int kWarpgroup>
FOVEAL_DEVICE void sum_gradients(const Params& params) {
  set_registers<kTiling.sliding_registers(kWarpgroup)>();
  WindowSums<true> dv(params);
  WindowSums<false> dk(params);
  const auto each_sum = [&](auto visit) {
    if constexpr (kTiling.sliding_columns(kWarpgroup, true) > 0) visit(dv);
    if constexpr (kTiling.sliding_columns(kWarpgroup, false) > 0) visit(dk);
  };
  kShared.steps.each_tile(params, [&](const Place& place) {
    kShared.weights.wait_full(place.tile);
    each_sum([&](auto& sums) { sums.start(place.tile); });
    const Strip leaving = kShared.steps.leaving(place.step);
    each_sum([&](auto& sums) { sums.finish(place.tile); });
    kShared.weights.release(place.tile);
    if (place.ends_step(params)) each_sum([&](auto& sums) { sums.retire(leaving); });
  });
}

}  // namespace

extern "C" __global__ __launch_bounds__(kThreads, 1) void foveal_sliding_gradients(
    const __grid_constant__ Params params) {
  const auto statistics = [&] { make_statistics(params); };
  const auto math = [&](int warpgroup) {
    if (warpgroup < kSliding.scorers) {
      score_tiles(params, warpgroup);
    } else if (warpgroup == 2) {
      sum_gradients<2>(params);
    } else if constexpr (kSliding.scorers == 1) {
      sum_gradients<1>(params);
    }
  };
  run_roles<SlidingLayout>(
      params, [&] { load_queries(params); }, [&] { load_keys(params); }, statistics, statistics,
      math);
}

}  // namespace foveal::gpu::hopper
