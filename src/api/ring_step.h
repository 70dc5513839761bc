// foveal/attention.h for one ring step of context parallelism, as core/ring_step.h defines it.
// Internal.
#pragma once

#include "core/mask.h"
#include "foveal/attention.h"

namespace foveal::api {

/// Beside it, a Problem's documents, its key spans, and the key axis of its bias and of its
/// booleans have `total` rows. With fp8, input that is not e4m3 has scales too: the largest
/// magnitudes of Fp8, as [B,heads] or [heads].
struct RingStepRows {
  Tensor query_pieces;  ///< [pieces, 2] int32, contiguous, on q's device. They are trusted.
  Tensor key_pieces;
  std::int64_t stride = 1;  ///< Between the global rows of a piece.
  std::int64_t total = 0;
  // A workspace's size needs none of these. All are trusted to be contiguous.
  Tensor accumulator;  ///< Of out or dq, in the statistics dtype.
  Tensor keys_met;     ///< int32, of q's shape without its last two axes.
  Tensor segments;     ///< int32
  Tensor corrections;  ///< Only in a precise backward, whose first sweep is given no dk and dv.
};

/// Loading a kernel waits for the GPU's running kernels and blocks other threads' launches, which
/// can deadlock beside a collective. `load` does only that, so that a later `run` need not.
enum class Action : std::uint8_t { run, load };

// With a null `ring_step`, these are the public functions.
void validate(const Problem& problem, const RingStepRows* ring_step);
[[nodiscard]] std::size_t forward_workspace_bytes(const Problem& problem,
                                                  const RingStepRows* ring_step);
[[nodiscard]] std::size_t backward_workspace_bytes(const Problem& problem,
                                                   const RingStepRows* ring_step);
void forward(const Problem& problem, const RingStepRows* ring_step, const Results& results,
             const Resources& resources, Action action = Action::run);
void backward(const Problem& problem, const RingStepRows* ring_step, const Results& results,
              const Gradients& gradients, const Resources& resources, Action action = Action::run);

/// On a CPU, throws what a pass would if the selection repeats an index. With it, all ranks can
/// learn of that before any of them starts to exchange keys.
void check_lists(const Problem& problem, const RingStepRows* ring_step, int threads);

[[nodiscard]] MaskRule mask_of(const Visibility& visibility);

}  // namespace foveal::api
