// dv = P^T dO and dk = scale * dS^T Q, with keys resident. Scores are computed transposed, so that
// P^T and dS^T are produced in the registers from which the tensor cores read them.
#include "gpu/portable/pipeline/scores.cuh"

namespace foveal::gpu::portable {
namespace {

FOVEAL_DEVICE void store_dv(const Params& params, const Work& work,
                            Accumulator<kWaveRows, kOwnDimV>& dv) {
  const float gain = kOptions.dropout ? params.gain : 1.0F;
  store_key_gradient(params, work, dv, gain, params.dv, params.shape.dim_v, wave_origin());
}

FOVEAL_DEVICE void make_dv(const Params& params, const Work& work) {
  const ScoreResident k(params, work, params.k, params.shape.dim);
  Accumulator<kWaveRows, kOwnDimV> dv;
  each_visible_step(params, work, [&](const Step& step, Streamed queries) {
    Scores weights = dots(k, queries);
    step.weigh(weights, StreamedStatistics{queries});
    step.drop(weights);
    gemm_add<kStepRows>(dv, rounded(weights), queries.values().transposed());
  });
  store_dv(params, work, dv);
}

/// And dv, if the pass has the registers for it.
FOVEAL_DEVICE void make_dk(const Params& params, const Work& work) {
  const ScoreResident k(params, work, params.k, params.shape.dim);
  const ValueResident v(params, work, params.v, params.shape.dim_v);
  Accumulator<kWaveRows, kOwnDim> dk;
  Accumulator<kWaveRows, kOwnDimV> dv;
  each_visible_step(params, work, [&](const Step& step, Streamed queries) {
    Gradients gradients(step, k, v, queries, StreamedStatistics{queries});
    if constexpr (kPass == Pass::dk_dv) {
      gemm_add<kStepRows>(dv, rounded(gradients.weights), queries.values().transposed());
    }
    gemm_add<kStepRows>(dk, rounded(gradients.ds), queries.scores().transposed());
  });
  if constexpr (kPass == Pass::dk_dv && kGathers) {
    if (params.dv.data == params.dk.data) {  // With v=None. One atomic addition then serves both.
      const float gain = kOptions.dropout ? params.gain : 1.0F;
      dk.each([&](float& x, int, int) { x *= params.scale; });
      dv.each([&](float x, int r, int i) { dk.at(r, i) += x * gain; });
      return store_key_gradient(params, work, dk, 1.0F, params.dk, params.shape.dim, wave_origin());
    }
  }
  if constexpr (kPass == Pass::dk_dv) store_dv(params, work, dv);
  store_key_gradient(params, work, dk, params.scale, params.dk, params.shape.dim, wave_origin());
}

}  // namespace

extern "C" __global__ __launch_bounds__(kThreads, kTiling.blocks) void foveal_key_gradient(
    const __grid_constant__ Params params) {
  each_item(params, [&](const Work& work) {
    kPass == Pass::dv ? make_dv(params, work) : make_dk(params, work);
  });
}

}  // namespace foveal::gpu::portable
