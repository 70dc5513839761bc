// Estimates a pass's time from shapes alone, to choose among tilings and ways to deal out heads.
#pragma once

#include "core/call.h"
#include "gpu/plan/plan.h"

namespace foveal::gpu {

/// Workspace sizes depend only on the GPU's architecture, so all choices assume a large GPU.
constexpr i64 kSms = 132;

/// In any one unit of time.
struct Costs {
  double per_token;     ///< That an item streams.
  double per_item;      ///< To start and to end it.
  double per_pass = 0;  ///< Of other kernels that it needs.
};

/// How long the GPU takes over a list's items. The host cannot see where documents end, so this is
/// the geometric mean over a few packs that the shapes allow, from even to skewed. With
/// `segment_ids`, their documents have at least `least_tokens`.
double estimate(const Call& call, const WorkList& list, const Costs& costs, i64 least_tokens = 0);

/// The same for one resident token of a very long document. It depends only on the mask.
double estimate_per_token(const MaskRule& mask, const WorkList& list, const Costs& costs);

/// The queries that blocks of keys stream, in one head.
struct Bands {
  double count;  ///< Of blocks.
  double mean;
  double longest;
};

/// For documents that are somewhat longer than is usual for the call's shapes.
Bands guess_bands(const Call& call, int block_rows, int tile_rows);

}  // namespace foveal::gpu
