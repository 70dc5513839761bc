// The fused pass's extra warpgroup: it multiplies each tile's dS by the resident keys and adds the
// product to dq's sums. It takes no turns, and fills the gaps that the others leave.
#pragma once

#include "gpu/kernels/hopper/resident_keys.cuh"

namespace foveal::gpu::hopper {

class FusedDq {
 public:
  FOVEAL_DEVICE explicit FusedDq(const Params& params) : params_(params) {}

  FOVEAL_DEVICE void run() {
    each_item(shared_.board, [&](u32 item, const Work& work) {
      for (int w = 0; w < kWarpgroups; ++w) shared_.k.copy(w).wait_full(item);
      for (QueryWalk walk(params_, work); walk.left() > 0; walk.advance(params_, work), ++step_) {
        const FoldedSpan span(params_, work, walk);
        shared_.ds.wait_full(step_);
        FOVEAL_UNROLL
        for (int piece = 0; piece < kPieces; ++piece) {
          Sums<64> dq;
          multiply(dq, item, piece / kPanels, piece % kPanels);
          if (piece == kPieces - 1) {
            shared_.ds.release(step_);
            for (int w = 0; w < kWarpgroups && walk.left() == 1; ++w) shared_.k.copy(w).release(item);
          }
          add(dq, span, piece);
        }
      }
    });
    asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
  }

 private:
  // The warpgroup has registers for 64 x 64 sums, so it works in pieces of that size.
  static constexpr int kPanels = kDim / kPanelColumns;
  static constexpr int kPieces = kTileRows / 64 * kPanels;

  FOVEAL_DEVICE void multiply(Sums<64>& dq, u32 item, int row_block, int panel) const {
    begin_product();
    FOVEAL_UNROLL
    for (int step = 0; step < kMathWarps; ++step) {
      const u64 ds = shared_.ds_tile(step_, step / 4).panel(row_block).rows(step % 4);
      const u64 k = shared_.k.copy(step / 4).tile(item).panel(panel).rows(step % 4);
      if (step == 0) {
        Wgmma<64>::issue<false, true, true>(dq.x, ds, k);
      } else {
        Wgmma<64>::issue<true, true, true>(dq.x, ds, k);
      }
    }
    end_product();
    await<0>(dq);
  }

  /// Each warp stages its own 16 rows, which are contiguous in the sums, for the copy engine to add.
  FOVEAL_DEVICE void add(Sums<64>& dq, FoldedSpan span, int piece) const {
    const int warp = warp_index() % 4;
    const int first_row = piece / kPanels * 64 + warp * 16;
    const int rows = lesser(span.rows - first_row, 16);
    float* target = params_.dq_sums.row(piece % kPanels, span.first + first_row);
    const int row = lane_index() / 4;
    const int parity = static_cast<int>(span.first) + row;
#if FOVEAL_X & 2
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      if (row + 8 * half >= rows) break;
      FOVEAL_UNROLL
      for (int quarter = 0; quarter < 4; ++quarter) {
        const int index = (row + 8 * half) * 64 + QuerySums::quarter_offset(quarter, parity) + 2 * thread_column();
        asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" :: "l"(target + index),
            "f"(dq.at(half, 4 * quarter)), "f"(dq.at(half, 4 * quarter + 1)), "f"(dq.at(half, 4 * quarter + 2)), "f"(dq.at(half, 4 * quarter + 3)));
      }
    }
#else
    const u32 stage = shared_.dq_stages + piece % Layout::kDqStages * Layout::kDqStageBytes +
                      warp * (Layout::kDqStageBytes / 4);
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Layout::kDqStages - 1) : "memory");
    __syncwarp();
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      FOVEAL_UNROLL
      for (int quarter = 0; quarter < 4; ++quarter) {
        const int index = (row + 8 * half) * 64 + QuerySums::quarter_offset(quarter, parity) +
                          2 * thread_column();
        shared_at<float4>(stage + 4 * index) = {
            dq.at(half, 4 * quarter), dq.at(half, 4 * quarter + 1), dq.at(half, 4 * quarter + 2),
            dq.at(half, 4 * quarter + 3)};
      }
    }
    fence_async_proxy();
    __syncwarp();
    if (elected() && rows > 0) {
      asm volatile(
          "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(target),
          "r"(shared_address(stage)), "r"(rows * 64 * 4)
          : "memory");
    }
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
#endif
  }

  const Layout shared_{};
  const Params& params_;
  u32 step_ = 0;
};

}  // namespace foveal::gpu::hopper
