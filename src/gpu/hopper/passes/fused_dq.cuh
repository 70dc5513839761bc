// dq = dS K inside the pass over the keys.
//
// Both warpgroups write their dS^T to shared memory, and each multiplies all 128 keys of it for one
// half of the tile's dq. The ping-pong order is the only synchronisation: warpgroup 1 runs after
// warpgroup 0, so it finds both halves of the current tile, while warpgroup 0 works one tile
// behind. When either overwrites a stage, two turns later, both have read it.
#pragma once

#include "gpu/hopper/passes/key_layout.cuh"

namespace foveal::gpu::hopper {

class FusedDq {
 public:
  FOVEAL_DEVICE FusedDq(const Params& params, int warpgroup)
      : params_(params), warpgroup_(warpgroup) {}

  [[nodiscard]] FOVEAL_DEVICE bool lags() const { return warpgroup_ == 0; }

  FOVEAL_DEVICE void open(u32 item) {
    shared_.k.copy(1 - warpgroup_).wait_full(item);
    shared_tile_ = {};  // Warpgroup 0's first GEMM is a dummy.
  }

  /// Where share() writes at `step`. It is free from the end of the item before.
  [[nodiscard]] FOVEAL_DEVICE Layout::DsTile next_stage(u32 step) const {
    return shared_.ds_tile(step, warpgroup_);
  }

  /// Writes dS^T to shared memory. A fence must follow before the next ping-pong turn.
  FOVEAL_DEVICE void share(const Operand<kTileRows>& ds, u32 step) const {
    FOVEAL_UNROLL
    for (int i = 0; i < kTileRows / 16; ++i) next_stage(step).write(i, ds.columns(i));
  }

  /// Records which tile share() wrote last. The previous tile's send() must have been called.
  FOVEAL_DEVICE void expect(QueryTile tile) {
    tile = {tile.first + first_row(), lesser(tile.rows - first_row(), 16)};
    due_tile_ = lags() ? shared_tile_ : tile;
    shared_tile_ = tile;
  }

  /// Lets the lagging warpgroup do the item's last tile.
  FOVEAL_DEVICE void catch_up() { due_tile_ = shared_tile_; }

  /// Issues dq's GEMM, within a ping-pong turn. `step` is that of the latest share().
  FOVEAL_DEVICE void start(Accumulator<kDqColumns>& dq, u32 item, u32 step) const {
    begin_gemm();
    FOVEAL_UNROLL
    for (int i = 0; i < 8; ++i) {
      const u64 ds = shared_.ds_tile(step - 1 + warpgroup_, i / 4).panel(row_block()).rows(i % 4);
      const u64 k = shared_.k.copy(i / 4).tile(item).panel(panel()).rows(i % 4);
      if (i == 0) {
        Wgmma<kDqColumns>::issue<false, true, true>(dq.x, ds, k);
      } else {
        Wgmma<kDqColumns>::issue<true, true, true>(dq.x, ds, k);
      }
    }
    commit_gemm();
  }

  /// Moves a finished dq from registers to shared memory. Each warp writes its own 16 rows.
  FOVEAL_DEVICE void stage(Accumulator<kDqColumns>& dq) const {
    const int row = lane_index() / 4;
    const int index = static_cast<int>(due_tile_.first) + row;
    constexpr int kSwizzled = DqAccumulator::swizzled_groups(kDqColumns);
    const int column = DqAccumulator::group_offset(0, index, kDqColumns) + thread_column();
    const u32 first = shared_address(staged() + 4 * (row * kDqColumns + column));
    FOVEAL_UNROLL
    for (int low = 0; low < kSwizzled; ++low) {
      FOVEAL_UNROLL
      for (int half = 0; half < 2; ++half) {
        FOVEAL_UNROLL
        for (int group = low; group < kDqColumns / 8; group += kSwizzled) {
          // A row is aligned to its swizzled groups, so this is the place of `group`.
          const u32 place = (first ^ (32 * low)) + 32 * (group - low + half * kDqColumns);
          asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(place), "f"(dq.at(half, 2 * group)),
                       "f"(dq.at(half, 2 * group + 1))
                       : "memory");
        }
      }
    }
  }

  /// Fences, and has TMA reduce-add those rows into the dq accumulator, where they are contiguous.
  /// wait_stored() must come before the next stage().
  FOVEAL_DEVICE void send() const {
    fence_async_proxy();
    __syncwarp();
    asm volatile(
        "{ .reg .pred p; elect.sync _|p, 0xffffffff; setp.gt.and.s32 p, %2, 0, p;"
        "@p cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
        "cp.async.bulk.commit_group; }" ::"l"(target()),
        "r"(shared_address(staged())), "r"(due_tile_.rows * kDqColumns * 4)
        : "memory");
  }

  /// Call before the item is released, which tells DqUpkeep that its additions are complete.
  FOVEAL_DEVICE static void wait_added() {
    asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
    __syncwarp();
  }

  /// Releases K, if the GEMM that has just finished was the warpgroup's `last` of the item.
  FOVEAL_DEVICE void close(u32 item, bool last) const {
    shared_.k.copy(0).release_if(item, last);
    shared_.k.copy(1).release_if(item, last);
  }

 private:
  static_assert(!kMakesDq || (kTiling.ping_pong == Section::gemms && kWarpgroups == 2 &&
                              kTileRows == (kDim <= 64 ? 128 : 64)));
  [[nodiscard]] FOVEAL_DEVICE int panel() const { return kDim <= 64 ? 0 : warpgroup_; }
  [[nodiscard]] FOVEAL_DEVICE int row_block() const { return kDim <= 64 ? warpgroup_ : 0; }

  [[nodiscard]] FOVEAL_DEVICE int first_row() const { return row_block() * 64 + warp_ * 16; }

  [[nodiscard]] FOVEAL_DEVICE float* target() const {
    return params_.dq_accum.row(panel(), due_tile_.first, kDqColumns);
  }

  [[nodiscard]] FOVEAL_DEVICE u32 staged() const {
    return shared_.dq_stages + (4 * warpgroup_ + warp_) * Layout::kDqStageBytes;
  }

  const Layout shared_{};
  const Params& params_;
  const int warpgroup_;
  const int warp_ = warp_index() & 3;
  QueryTile shared_tile_{};  // The warp's own rows of it.
  QueryTile due_tile_{};
};

}  // namespace foveal::gpu::hopper
