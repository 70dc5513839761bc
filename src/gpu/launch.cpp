#include "gpu/launch.h"

#include <numbers>

#include "gpu/hopper_launch.h"
#include "gpu/planner.h"
#include "gpu/variants.h"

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

void launch_step(const Stream& stream, const Call& call, const PlanParams& plan, const Step& step,
                 PassParams& params, const View& out, const View& dout) {
  const Shape& shape = call.shape;
  if (shape.batch == 0 || shape.q_rows == 0 || shape.k_rows == 0) return;  // The plan did it all.
  params.shape = shape;
  params.fold_log2 = step.heads.fold_log2;
  params.heads_per_item = step.heads.per_item;
  params.deterministic = call.deterministic;
  set_scores(params, call);
  params.stage = plan.stage;
  params.visible_keys = plan.visible_keys;
  params.visible_queries = plan.visible_queries;
  if (const auto* tiling = std::get_if<hopper::Tiling>(&step.tiling)) {
    return launch_hopper(stream, call, *tiling, params, out, dout);
  }
  const auto& tiling = std::get<portable::Tiling>(step.tiling);
  const Options options = options_of(call);
  const portable::Params own{params, call.q, call.k, call.v, dout};
  stream.launch(portable_kernel(stream, call.dtype, tiling, options),
                {i64{usable_multiprocessors(stream, call)} * step.blocks(),
                 tiling.waves * stream.target().lanes(), portable::Layout(tiling, options).bytes},
                &own);
}

}  // namespace foveal::gpu
