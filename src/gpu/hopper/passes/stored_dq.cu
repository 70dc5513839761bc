// dq = scale * dS K, from the dS that the pass over the keys has stored. Queries are resident, but
// only as dq's accumulator. Memory limits this pass, so its warpgroups need no ping-pong.
#include "gpu/hopper/pipeline/resident_queries.cuh"

namespace foveal::gpu::hopper {
namespace {

constexpr int kColumns = kTiling.launch_columns();
constexpr int kStages = kTiling.score_stages;
static_assert(kTileRows == Slab::kKeys);

/// What a stage holds of its slab: the groups of these math warps, for that many keys.
struct alignas(16) Loaded {
  Interval warps;
  int keys;
};

struct Layout {
  static constexpr int kStageBytes = kMathWarps * Slab::kGroupBytes;

  FOVEAL_DEVICE constexpr Layout() {}

  Arena arena{kTiling.shared_bytes()};
  WorkQueue queue{arena};
  TilePipeline<kTileRows, kColumns, kStages> k{arena};
  PipelineBarriers<kStages> ds{arena.take(PipelineBarriers<kStages>::kBytes)};
  u32 ds_stages = arena.take_tiles(kStages * kStageBytes);
  u32 headers = arena.take(kStages * sizeof(Loaded));

  FOVEAL_DEVICE void init() const {
    queue.init(kMathWarps + 2);
    k.init(kMathWarps);
    ds.init(1, kMathWarps);
  }

  [[nodiscard]] FOVEAL_DEVICE u32 group(u32 step, int warp) const {
    return ds_stages + step % kStages * kStageBytes + warp * Slab::kGroupBytes;
  }
  [[nodiscard]] FOVEAL_DEVICE Loaded& loaded(u32 step) const {
    return shared_at<Loaded>(headers + step % kStages * sizeof(Loaded));
  }
};

FOVEAL_DEVICE void load_keys(const Params& params) {
  constexpr Layout shared{};
  prefetch_map(params.k);
  u32 step = 0;
  each_item(shared.queue, [&](u32, const Work& work) {
#pragma unroll 1
    for (int tile = 0; tile < work.tiles; ++tile, ++step) {
      shared.queue.report_progress(work.tiles - tile, work.tiles);
      const int row = work.band_begin + tile * kTileRows;
      shared.k.wait_empty(step);
      shared.k.fill(step, params.k, {work.batch, row, work.kv_head, params.first_column},
                    work.streamed_padding - row);
    }
  });
}

/// By one lane. dS is read once, so it should not displace K in L2.
FOVEAL_DEVICE void copy_groups(const Params& params, u32 step, u32 source, Loaded loaded) {
  constexpr Layout shared{};
  const u32 bytes = loaded.warps.size() * Slab::kGroupBytes;
  shared.loaded(step) = loaded;
  shared.ds.full(step).arrive_expecting(bytes);
  if (bytes == 0) return;
  asm volatile(
      "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], policy; }" ::"r"(
          shared_address(shared.group(step, loaded.warps.begin))),
      "l"(params.stored_ds.data + u64{source} * Slab::kGroupBytes), "r"(bytes),
      "r"(shared_address(shared.ds.full(step).offset))
      : "memory");
}

/// The lanes look up the slabs of 32 tiles at a time, and then each copies its own in turn.
FOVEAL_DEVICE void load_slabs(const Params& params) {
  constexpr Layout shared{};
  u32 step = 0;
  each_item(shared.queue, [&](u32, const Work& work) {
    u32 source = 0;
    Loaded loaded{};
#pragma unroll 1
    for (int tile = 0; tile < work.tiles; ++tile, ++step) {
      if (tile % 32 == 0 && tile + lane_index() < work.tiles) {
        const Slab slab = slab_at(params, work.batch,
                                  work.band_begin + (tile + lane_index()) * kTileRows, work.head);
        const int first = slab.group_at(work.row, params.fold_log2);
        const int warps = ceil_div(work.rows << params.fold_log2, Slab::kGroupRows);
        const int begin = clamped(-first, 0, warps);
        loaded = {{begin, clamped(static_cast<int>(slab.groups) - first, begin, warps)}, slab.keys};
        source = slab.offset + first + begin;
      }
      shared.ds.wait_empty(step);
      if (lane_index() == tile % 32) copy_groups(params, step, source, loaded);
      __syncwarp();
    }
  });
}

FOVEAL_DEVICE u32 transposed(u32 pairs) {
  u32 result;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(result) : "r"(pairs));
  return result;
}

/// The warp's 16 rows of dS. What was not loaded, and the keys past the slab's end, become zeros.
FOVEAL_DEVICE void read_group(Operand<kTileRows>& ds, u32 step, int warp, Loaded loaded) {
  constexpr Layout shared{};
  const bool has_group = loaded.warps.begin <= warp && warp < loaded.warps.end;
  const int keys = (has_group ? loaded.keys : 0) - lane_index() / 4;
  FOVEAL_UNROLL
  for (int i = 0; i < kTileRows / 16; ++i) {
    const uint4 x =
        shared_at<uint4>(shared.group(step, warp) + i * Slab::kPieceBytes + lane_index() * 16);
    const bool low = 16 * i < keys;
    const bool high = 16 * i + 8 < keys;
    ds.x[4 * i] = transposed(low ? x.x : 0);
    ds.x[4 * i + 1] = transposed(low ? x.z : 0);
    ds.x[4 * i + 2] = transposed(high ? x.y : 0);
    ds.x[4 * i + 3] = transposed(high ? x.w : 0);
  }
  ds.pin();
}

FOVEAL_DEVICE void run_math(const Params& params, int warpgroup) {
  constexpr Layout shared{};
  const int warp = warp_index() - 4;
  u32 step = 0;
  each_item(shared.queue, [&](u32, const Work& work) {
    Accumulator<kColumns> dq;
    dq.clear();
#pragma unroll 1
    for (int left = uniform(work.tiles); left > 0; --left, ++step) {
      shared.ds.wait_full(step);
      const Loaded loaded = shared.loaded(step);
      Operand<kTileRows> ds;
      read_group(ds, step, warp, loaded);
      const auto keys = shared.k.acquire(step);
      if (uniform(loaded.warps.begin < 4 * warpgroup + 4 && loaded.warps.end > 4 * warpgroup)) {
        multiply_add(dq, ds, keys);
        await<0>(dq);
      }
      shared.ds.release(step);
      shared.k.release(step);
    }
    store_queries(params, work, dq, {{params.scale, params.scale}, {1, 1}}, params.first_column);
  });
}

}  // namespace

extern "C" __global__ __launch_bounds__(kThreads, 1) void foveal_stored_dq(
    const __grid_constant__ Params params) {
  constexpr Layout shared{};
  run_roles<Layout>(
      params, [&] { shared.queue.schedule(params); }, [&] { load_slabs(params); },
      [&] { load_keys(params); }, [] {}, [&](int warpgroup) { run_math(params, warpgroup); });
}

}  // namespace foveal::gpu::hopper
