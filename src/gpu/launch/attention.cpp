#include "gpu/launch/attention.h"

#include <numbers>

#include "gpu/schedule/dense.h"

namespace foveal::gpu {
namespace {

void set_scores(PassParams& params, const Call& call) {
  const double softcap = call.scores.softcap;
  const double logit_scale = softcap > 0 ? softcap : call.scale;
  params.scale = static_cast<float>(call.scale);
  params.tanh_scale = softcap > 0 ? static_cast<float>(call.scale / softcap) : 0;
  params.logit_scale = static_cast<float>(logit_scale);
  params.scale2 =
      static_cast<float>((options_of(call).adds() ? 1 : logit_scale) * std::numbers::log2e);
  params.fp8 = call.fp8;
  params.alibi = static_cast<const float*>(call.scores.alibi);
  params.bias = call.bias.view;
  params.dropout = call.dropout;
  params.gain = static_cast<float>(call.dropout.gain());
}

}  // namespace

void launch_attention(const Launcher& launcher, const Call& call, const PlanParams& plan,
                      const Launch& launch, PassParams& params, const View& out, const View& dout) {
  const Shape& shape = call.shape;
  if (shape.batch == 0 || shape.q_rows == 0 || shape.k_rows == 0) return;  // The plan did it all.
  params.shape = shape;
  params.fold_log2 = launch.fold_log2;
  params.heads_per_item = launch.heads_per_item;
  params.first_column = launch.first_column;
  params.deterministic = call.deterministic;
  set_scores(params, call);
  if (plan.dense) params.dense = dense_work(call, params.work, plan.splits.count);
  params.ring_step = plan.ring_step;
  params.user_mask = plan.user_mask;
  params.visible_keys = plan.visible_keys;
  params.visible_queries = plan.visible_queries;
  params.query_runs = plan.queries.runs;
  params.key_runs = plan.keys.runs;
  params.query_run_count = plan.queries.run_count;
  params.faulty = plan.faulty;
  launch.variant->launch(launcher, call, params, plan.select, out, dout);
}

}  // namespace foveal::gpu
