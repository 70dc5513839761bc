// The launches of a forward call.
#pragma once

#include <algorithm>
#include <bit>

#include "gpu/launch/attention.h"
#include "gpu/launch/planner.h"
#include "gpu/launch/rowwise.h"
#include "gpu/schedule/dense.h"
#include "gpu/shapes/estimate.h"

namespace foveal::gpu {

class Forward {
 public:
  /// What a call with fp8 must quantise q, k and v to.
  static Formats formats(const Call& call, const Platform& platform) {
    return platform.find(Pass::forward, call)->formats;
  }

  Forward(const Call& call, const Platform& platform, Workspace& workspace)
      : call_(call),
        launch_(query_launch(Pass::forward, call, platform)),
        splits_(key_splits(call, launch_)),
        plan_(reserve_plan(call, is_dense(call, {&launch_, 1}, splits_), workspace)) {
    reserve_splits(splits_, workspace);
    reserve_work(plan_, launch_.work_list(call), workspace);
    if (launch_.variant->formats[2] == Format::transposed) plan_.key_group = kKeyGroup;
  }

  void launch(const Launcher& launcher, const ForwardBuffers& buffers) {
    plan_.queries.fills[0] = {buffers.out, call_.shape.heads, call_.shape.dim_v};
    plan_.lse = buffers.lse;
    plan_.max_logit = static_cast<float*>(buffers.max_logit);
    launch_plan(launcher, call_, plan_);

    PassParams params{};
    params.work = plan_.lists[0];
    params.max_logit = plan_.max_logit;
    const KeySplits& splits = plan_.splits;
    const auto* sink = static_cast<const float*>(call_.sink);
    params.result = splits.count > 1 ? splits.out : buffers.out;
    params.lse = splits.count > 1 ? splits.lse : buffers.lse;
    params.sink = splits.count > 1 ? nullptr : sink;
    launch_attention(launcher, call_, plan_, launch_, params);
    if (splits.count == 1) return;

    const Shape& shape = call_.shape;
    // A lane loads its splits one after the other, so it takes only one where results are few.
    const i64 pieces = shape.batch * splits.out.batch_stride / 8;
    const int per_lane = pieces * splits.count <= kSms * kRowwiseThreads ? 1 : 4;
    const int lanes =
        static_cast<int>(std::min(std::bit_ceil<u32>(ceil_div(splits.count, per_lane)), 32U));
    const Threads threads{pieces * lanes, {}};
    launch_rowwise(launcher, "foveal_merge_splits",
                   MergeParams{threads, shape, splits, lanes, plan_.visible_keys, sink, buffers.out,
                               buffers.lse});
  }

 private:
  void reserve_splits(int count, Workspace& workspace) {
    if (count == 1) return;
    const Shape& shape = call_.shape;
    const i64 heads = shape.heads;
    const i64 columns = shape.dim_v;
    const i64 batch = shape.q_rows * heads;
    const i64 all = batch * shape.batch * count;
    plan_.splits = {
        count,
        {workspace.take<std::uint16_t>(all * columns), batch * columns, heads * columns, columns},
        {workspace.take<float>(all), batch, heads, 1}};
  }

  const Call& call_;
  Launch launch_;
  int splits_;
  PlanParams plan_;
};

}  // namespace foveal::gpu
