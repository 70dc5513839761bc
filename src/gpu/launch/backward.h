// The launches of a backward call.
#pragma once

#include "gpu/runtime/workspace.h"
#include "gpu/schedule/schedule.h"

namespace foveal::gpu {

class Backward {
 public:
  static Formats formats(const Call&, const Platform&) { return kRoundedFormats; }

  Backward(const Call& call, const Platform& platform, Workspace& workspace);

  void launch(const Launcher& launcher, const BackwardBuffers& buffers);

 private:
  void launch_schedule(const Launcher& launcher, const Schedule& schedule, const WorkList* lists,
                       const BackwardBuffers& buffers) const;
  void launch_passes(const Launcher& launcher, const Schedule& schedule, const WorkList* lists,
                     PassParams& params, const BackwardBuffers& buffers) const;
  /// In place of launch_passes(), with stored dS.
  void launch_rounds(const Launcher& launcher, const Schedule& schedule, const WorkList* lists,
                     PassParams& params, const BackwardBuffers& buffers) const;
  void launch_sink_gradient(const Launcher& launcher, FoldedRows rows, Choice choice,
                            void* dsink) const;

  const Call& call_;
  const Platform& platform_;
  std::vector<Schedule> schedules_;
  PlanParams plan_;
  BiasPlan bias_plan_{};
  u32* dq_counters_ = nullptr;
  float* sink_sums_ = nullptr;
  float* accumulators_ = nullptr;  // Of dq, dk and dv, and stored dS, where a schedule has them.
};

}  // namespace foveal::gpu
