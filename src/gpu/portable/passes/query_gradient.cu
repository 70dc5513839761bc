// dq = scale * dS K, with queries resident.
#include "gpu/portable/pipeline/scores.cuh"

namespace foveal::gpu::portable {

extern "C" __global__ __launch_bounds__(kThreads, kTiling.blocks) void foveal_query_gradient(
    const __grid_constant__ Params params) {
  each_item(params, [&](const Work& work) {
    const ScoreResident q(params, work, params.q, params.shape.dim);
    const ValueResident dout(params, work, params.dout, params.shape.dim_v);
    const ResidentStatistics statistics(params, work);
    Accumulator<kWaveRows, kOwnDim> dq;
    each_visible_step(params, work, [&](const Step& step, Streamed keys) {
      Gradients gradients(step, q, dout, keys, statistics);
      gemm_add<kStepRows>(dq, rounded(gradients.ds), keys.scores().transposed());
    });
    FOVEAL_UNROLL
    for (int r = 0; r < kOwnRows; ++r) {
      const Place query(params, work, block_row(r));
      store_result(params, query, dq, r, params.scale, 1.0F, params.dq, params.shape.dim);
    }
  });
}

}  // namespace foveal::gpu::portable
