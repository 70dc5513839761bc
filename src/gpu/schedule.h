// Which kernels serve a call. The choice reads shapes and options, never device memory.
#pragma once

#include <variant>
#include <vector>

#include "core/call.h"
#include "gpu/kernels/hopper/params.h"
#include "gpu/kernels/portable/params.h"
#include "gpu/target.h"

namespace foveal::gpu {

/// How the query heads are dealt to work items.
struct HeadGrouping {
  int per_item;
  int fold_log2;
};

/// One launch of an attention kernel.
struct Step {
  std::variant<hopper::Tiling, portable::Tiling> tiling;
  HeadGrouping heads;

  [[nodiscard]] Pass pass() const;
  [[nodiscard]] int dim() const;
  [[nodiscard]] int block_rows() const;
  [[nodiscard]] int tile_rows() const;
  /// On each multiprocessor.
  [[nodiscard]] int blocks() const;
  [[nodiscard]] bool writes_statistics() const;
};

Options options_of(const Call& call);

/// For the forward, dq or dbias.
Step query_step(Pass pass, const Call& call, const Target& target);

/// In launch order. Keys are resident in the last step, and all such steps group heads alike.
std::vector<Step> backward_schedule(const Call& call, const Target& target);

/// The most rows of the other side that the mask lets a row see.
i64 mask_reach(const MaskRule& mask);

}  // namespace foveal::gpu
