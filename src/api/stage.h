// foveal/attention.h for one stage of context parallelism, as core/stage.h defines it. Internal.
#pragma once

#include "core/mask.h"
#include "foveal/attention.h"

namespace foveal::api {

/// Beside it, a Problem's documents and its bias's key axis span `total` rows. With fp8, input
/// that is not e4m3 has scales too: the largest magnitudes of Fp8, as [B,heads] or [heads].
struct StageRows {
  Tensor query_pieces;  ///< [pieces, 2] int32, contiguous, on q's device. They are trusted.
  Tensor key_pieces;
  std::int64_t step = 1;
  std::int64_t total = 0;
  // A workspace's size needs none of these. All are trusted to be contiguous.
  Tensor sums;
  Tensor keys_met;  ///< int32, of q's shape without its last two axes.
  Tensor segments;  ///< int32
};

// With a null `stage`, these are the public functions.
void validate(const Problem& problem, const StageRows* stage);
[[nodiscard]] std::size_t forward_workspace_bytes(const Problem& problem, const StageRows* stage);
[[nodiscard]] std::size_t backward_workspace_bytes(const Problem& problem, const StageRows* stage);
void forward(const Problem& problem, const StageRows* stage, const Results& results,
             const Resources& resources);
void backward(const Problem& problem, const StageRows* stage, const Results& results,
              const Gradients& gradients, const Resources& resources);

[[nodiscard]] MaskRule mask_of(const Visibility& visibility);

}  // namespace foveal::api
