// dk = scale * dS^T Q + P^T dO where V lies in K, from the weights that the dq pass stored.
//
// It is computed transposed. A warpgroup keeps 64 columns of a bundle's Q and dO as the left
// operand, and the weights of the bundle's keys stream past.
#include "gpu/hopper/bundled/layout.cuh"

namespace foveal::gpu::hopper {
namespace {

/// The items whose Q and dO are in registers.
constexpr int kHeld = kItems - kTiling.resident_stages;

FOVEAL_DEVICE int own_warp() { return static_cast<int>(threadIdx.x % 128 / 32); }

class Math {
 public:
  FOVEAL_DEVICE Math(const Params& params, int warpgroup)
      : params_(params),
        warpgroup_(warpgroup),
        ping_pong_(warpgroup),
        queries_(shared_.queries.copy(warpgroup)) {}

  FOVEAL_DEVICE void run() {
    each_item(shared_.queue, [&](u32 bundle, const Work& work) {
      FOVEAL_UNROLL
      for (int item = 0; item < kItems; ++item) {
        const u32 use = bundle * kItems + item;
        queries_.wait_full(use);
        zero_spare_rows(queries_.tile(use), uniform(work.rows), item);
        if (item < kHeld) hold(held_[item], use);
      }
      has_values(params_, work) ? add_tiles<2>(bundle, work) : add_tiles<1>(bundle, work);
    });
  }

 private:
  using Queries = decltype(Layout::queries);
  using Held = Operand<2 * kWarpgroupRows>;

  FOVEAL_DEVICE void meet() const {
    asm volatile("bar.sync %0, 128;" ::"r"(1 + kWarpgroups + warpgroup_) : "memory");
  }

  /// Those of other heads or past the bundle's `tokens` may hold NaN.
  FOVEAL_DEVICE void zero_spare_rows(Queries::Stage tile, int tokens, int item) const {
    const int fold = 1 << params_.fold_log2;
    const int rows = tokens * fold - item * kWarpgroupRows;
    if (rows >= kWarpgroupRows && params_.heads_per_item == fold) return;
#pragma unroll 1
    for (u32 piece = threadIdx.x % 128; piece < Queries::Stage::kBytes / 16; piece += 128) {
      const auto row = static_cast<int>(piece / 8 % kWarpgroupRows);
      if (row >= rows || (row & (fold - 1)) >= params_.heads_per_item)
        shared_at<uint4>(tile.offset + 16 * piece) = {0, 0, 0, 0};
    }
    fence_async_proxy();
    meet();
  }

  FOVEAL_DEVICE void hold(Held& held, u32 use) const {
    const u32 first = queries_.tile(use).transposed_address();
    FOVEAL_UNROLL
    for (int i = 0; i < 2 * kWarpgroupRows / 16; ++i)
      load_matrices<true>(first + i * 16 * 128, &held.x[4 * i]);
    held.pin();
    fence_async_proxy();  // Or the release could overtake the reads.
    queries_.release(use);
  }

  /// Takes dS alone, or P too.
  template <int kPanels>
  FOVEAL_DEVICE void add_tiles(u32 bundle, const Work& work) {
    const Slots slots = gathered(work).slots.of_warp();
    const int column = uniform(gathered(work).first_column) + warpgroup_ * kPanelColumns;
    const int columns = lesser(params_.shape.dim - column, kPanelColumns);
    const int tiles = uniform(work.tiles);
    const float* first = params_.dk.at<float>(work.batch, 0, work.kv_head) + column;
    static_assert(kTileRows == 4 * 16);
    int slot = 16 * own_warp() + lane_index() % 16;
    Interval block = slots.block(params_, slot);  // A tile ahead, or ptxas delays the load.
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile, ++step_) {
      Accumulator<kTileRows> sums;
      multiply<kPanels>(sums, bundle);
      FOVEAL_UNROLL
      for (int item = kHeld; item < kItems; ++item)
        queries_.release_if(bundle * kItems + item, tile == tiles - 1);
      if (columns <= 0) continue;
      const int key = row_in_slot(block, slot, params_.gathers.block_shift);
      slot += kTileRows;
      block = slots.block(params_, slot);
      stage(sums);
      add(first, columns, key);
    }
  }

  template <int kPanels>
  FOVEAL_DEVICE void multiply(Accumulator<kTileRows>& sums, u32 bundle) const {
    const u32 first = step_ * kItems;
    ping_pong_.wait();
    FOVEAL_UNROLL
    for (int item = 0; item < kItems; ++item) {
      const auto weights = shared_.weights.acquire(first + item);
      begin_gemm();
      FOVEAL_UNROLL
      for (int i = 0; i < 4 * kPanels; ++i) {
        if (item + i == 0) {
          add_step<false>(sums, held_[item].columns(i), weights.columns(i));
        } else if (item < kHeld) {
          add_step<true>(sums, held_[item].columns(i), weights.columns(i));
        } else {
          Wgmma<kTileRows>::issue<true, true, false>(
              sums.x, queries_.tile(bundle * kItems + item).rows(i), weights.columns(i));
        }
      }
      commit_gemm();
      if (item == kItems - 1) ping_pong_.signal();
      if (item == 0) continue;
      wait_gemms<1>();
      shared_.weights.release(first + item - 1);
    }
    await<0>(sums);
    shared_.weights.release(first + kItems - 1);
  }

  [[nodiscard]] FOVEAL_DEVICE u32 staged(int slot, int column) const {
    return shared_.sums + (warpgroup_ * kTileRows + slot) * Layout::kSumPitch + 4 * column;
  }

  /// Turns the sums round, since L2 adds whole lines fastest.
  FOVEAL_DEVICE void stage(Accumulator<kTileRows>& sums) const {
    meet();
    const u32 first = staged(thread_column(), 16 * own_warp() + lane_index() / 4);
    sums.each([&](float sum, int half, int i) {
      shared_at<float>(first + column_step(i) * Layout::kSumPitch + 32 * half) =
          sum * params_.weight_factors.of_sums;
    });
    meet();
  }

  /// Each warp adds 16 keys, of which every lane brings one.
  FOVEAL_DEVICE void add(const float* first, int columns, int own_key) const {
    const int column = lane_index() % 16 * 4;
    int keys[8];
    float4 sums[8];
    FOVEAL_UNROLL
    for (int i = 0; i < 8; ++i) {
      const int slot = 2 * i + lane_index() / 16;
      keys[i] = __shfl_sync(kAllLanes, own_key, slot);
      sums[i] = shared_at<float4>(staged(16 * own_warp() + slot, column));
    }
    const auto pitch = static_cast<u32>(params_.dk.row_stride);
    FOVEAL_UNROLL
    for (int i = 0; i < 8; ++i) {
      if (keys[i] != kNoRow && column < columns)
        add_four(first + column + u64{static_cast<u32>(keys[i])} * pitch, sums[i]);
    }
    __syncwarp();
  }

  const Layout shared_{};
  const Params& params_;
  const int warpgroup_;
  const PingPong ping_pong_;
  const Queries queries_;
  u32 step_ = 0;  // The tile of keys, counted over all bundles.
  Held held_[kHeld];
};

}  // namespace

extern "C" __global__ __launch_bounds__(kThreads, 1) void foveal_key_gradient(
    const __grid_constant__ Params params) {
  constexpr Layout shared{};
  static_assert(kItems == 2 + 4, "each item has a loader warp");
  static_assert(kTiling.score_stages >= kItems, "or a loader could run two phases ahead");
  const auto later_warpgroup = [&](int warpgroup) {
    if (warpgroup < kWarpgroups) {
      raise_registers<kMathRegisters>();
      Math(params, warpgroup).run();
    } else {
      lower_registers<kLoaderRegisters>();
      stream_weights(params, 2 + warp_index() % 4);
    }
  };
  run_roles<Layout>(
      params, [&] { shared.queue.schedule(params); }, [&] { load_queries(params); },
      [&] { stream_weights(params, 0); }, [&] { stream_weights(params, 1); }, later_warpgroup);
}

}  // namespace foveal::gpu::hopper
