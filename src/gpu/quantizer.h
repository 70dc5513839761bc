// fp8 on a GPU: the launches that quantise q, k and v into the workspace, ahead of a pass.
#pragma once

#include <array>

#include "core/call.h"
#include "gpu/kernels/quantize.h"
#include "gpu/stream.h"
#include "gpu/workspace.h"

namespace foveal::gpu {

/// Of q, k and v.
using Formats = std::array<Format, 3>;

/// For kernels that multiply in 16 bits.
constexpr Formats kRoundedFormats{Format::rounded, Format::rounded, Format::rounded};

/// Takes no workspace and launches nothing for a call without fp8.
class Quantizer {
 public:
  Quantizer(const Call& call, const Formats& formats, Workspace& workspace);

  /// The call on the quantised operands. Its fp8 is on only if some are e4m3.
  [[nodiscard]] const Call& call() const { return call_; }

  void launch(const Stream& stream) const;

 private:
  Call call_;
  bool on_;
  QuantizeParams params_{};
};

}  // namespace foveal::gpu
