// foveal/indexer.h as one function, which is how the bindings call it. Internal.
#pragma once

#include "api/ring_step.h"
#include "core/indexer.h"
#include "foveal/indexer.h"

namespace foveal::api {

/// Those of all passes. Each reads its own.
struct IndexerArguments {
  IndexerPass pass{};
  Tensor q, k, ranges;
  Tensor per_head;  ///< weights or lse.
  Tensor indices{};
  Tensor per_entry{};  ///< scores, dscores or sums.
  Tensor dq{}, dk{}, dweights{};
  std::int64_t count = 0;  ///< K.
  std::int64_t key_block = 1;
  std::int64_t query_block = 1;
  std::optional<double> scale{};
  bool deterministic = false;
};

/// It checks the shapes, dtypes and devices of the inputs, and reads no data pointer or stride.
[[nodiscard]] std::size_t workspace_bytes(const IndexerArguments& arguments);
void run(const IndexerArguments& arguments, const Resources& resources,
         Action action = Action::run);

}  // namespace foveal::api
