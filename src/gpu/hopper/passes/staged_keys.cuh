// dk and dv of narrow heads leave the fused pass through shared memory. Stores from registers would
// hold up the warp until they have left the SM, at 32 bytes a cycle.
#pragma once

#include "gpu/hopper/passes/key_layout.cuh"

namespace foveal::gpu::hopper {

/// A math warp's 16 rows of both, in the two panels of a free stage of its warpgroup's dS.
class StagedKeys {
 public:
  FOVEAL_DEVICE StagedKeys(const Params& params, const Work& work, Layout::DsTile stage)
      : params_(params), work_(work), stage_(stage) {}

  /// TMA can neither leave rows out nor add to an fp32 accumulator.
  [[nodiscard]] FOVEAL_DEVICE bool possible() const {
    return !params_.add_key_gradients && first_row_ + 16 <= uniform(work_.rows);
  }

  FOVEAL_DEVICE void write(Accumulator<kDim>& dk, Accumulator<kDimV>& dv) const {
    write_panel(0, dk, params_.scale);
    write_panel(1, dv, kOptions.dropout ? params_.gain : 1.0F);
    fence_async_proxy();
  }

  /// wait_stored() tells when the stage is free again.
  FOVEAL_DEVICE void send() const {
    send_panel(0, params_.dk_map);
    send_panel(1, params_.dv_map);
  }

 private:
  template <int kColumns>
  FOVEAL_DEVICE void write_panel(int panel, Accumulator<kColumns>& acc, float factor) const {
    acc.each([&](float& x, int, int) { x *= factor; });
    Operand<kColumns> rounded;
    rounded.round_from(acc);
    FOVEAL_UNROLL
    for (int i = 0; i < kColumns / 16; ++i) stage_.panel(panel).write(i, rounded.columns(i));
  }

  FOVEAL_DEVICE void send_panel(int panel, const TensorMap& map) const {
    const u32 rows = stage_.panel(panel).offset + first_row_ % kWarpgroupRows * 128;
    store_box(rows, map,
              {uniform(work_.batch), uniform(work_.row) + first_row_, uniform(work_.kv_head)});
  }

  const Params& params_;
  const Work& work_;
  const Layout::DsTile stage_;
  const int first_row_ = uniform(static_cast<int>(warp_first_row()));
};

}  // namespace foveal::gpu::hopper
