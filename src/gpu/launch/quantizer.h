// fp8 on a GPU: the launches that quantise q, k and v into the workspace, ahead of a pass.
#pragma once

#include "gpu/runtime/workspace.h"
#include "gpu/schedule/family.h"

namespace foveal::gpu {

inline constexpr Helper kQuantize{"quantize", "gpu/common/quantize.cu", true, "-fp8"};

/// Takes no workspace and launches nothing for a call without fp8.
class Quantizer {
 public:
  Quantizer(const Call& call, const Formats& formats, Workspace& workspace);

  /// The call on the quantised operands. Its fp8 is on only if some are e4m3.
  [[nodiscard]] const Call& call() const { return call_; }

  /// `encoder` is the family's.
  void launch(const Launcher& launcher, const Helper* encoder) const;

 private:
  Call call_;
  bool on_;
  QuantizeParams params_{};
};

}  // namespace foveal::gpu
