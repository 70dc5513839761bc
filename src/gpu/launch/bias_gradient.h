// The launches that make dbias.
#pragma once

#include "gpu/runtime/workspace.h"
#include "gpu/schedule/family.h"

namespace foveal::gpu {

inline constexpr Helper kBiasRows{"rows", "gpu/common/bias_rows.cu", true, "-bias"};

/// Also has `plan` write what only this gradient reads. `first` is the backward's first pass.
BiasPlan reserve_bias_gradient(const Call& call, const Variant& first, PlanParams& plan,
                               Workspace& workspace);

/// Zeroes the sums that the first pass may add to. That pass finds them in its `bias_plan`.
void start_bias_gradient(const Launcher& launcher, const BiasPlan& bias_plan);

/// After the plan and the row statistics. With a bias no heads fold, so every
/// schedule leaves those alike.
void launch_bias_gradient(const Launcher& launcher, const Call& call, const Platform& platform,
                          const PlanParams& plan, BiasPlan bias_plan,
                          const BackwardBuffers& buffers);

/// In place of all the above: for the heads of one round, once their dS is stored.
void launch_stored_bias_gradient(const Launcher& launcher, const Call& call, const StoredDs& stored,
                                 const DsRound* round, const BiasView& dbias);

}  // namespace foveal::gpu
