// dq = scale * dS K, with queries resident.
#include "gpu/common/precise.cuh"
#include "gpu/portable/pipeline/scores.cuh"

namespace foveal::gpu::portable {
namespace {

using Gradient = Accumulator<kWaveRows, kOwnDim>;
using Means = MeanKeys<Gradient>;

[[maybe_unused]] FOVEAL_DEVICE void correct(const Params& params, const Place& query,
                                            RowStatistics statistics, Gradient& dq, Means& means,
                                            int r, float own_sum) {
  const RowCarry carry = carry_of(params, query);
  const float excess =
      sum_over(kRowLanes, own_sum) - (carry.loads ? 0.0F : true_sum(params, query, statistics));
  const int slot = head_column(0) / 2 + lane_column() / 2;
  if (!params.ring_step.given()) {
    means.correct(dq, r, excess);
    if (!query.real || slot != 0) return;
    params.statistics[params.statistics_rows.index(query.flat_row(params), query.head)].delta =
        statistics.delta + excess;
  } else if (carry.stores || carry.finishes) {
    means.correct(dq, r, excess, query.in<float>(params.ring_step.corrections), params.shape.dim,
                  slot, [](int i) { return head_column(column_step(i)) + lane_column(); });
  }
}

}  // namespace

extern "C" __global__ __launch_bounds__(kThreads, kTiling.blocks) void foveal_query_gradient(
    const __grid_constant__ Params params) {
  each_item(params, [&](const Work& work) {
    const ScoreResident q(params, work, params.q, params.shape.dim);
    const ValueResident dout(params, work, params.dout, params.shape.dim_v);
    const ResidentStatistics statistics(params, work);
    Gradient dq;
    Means means;  // These three are for Pass::precise_dq.
    Means::Aside aside;
    float sums[kOwnRows] = {};
    each_visible_step(params, work, [&](const Step& step, Streamed keys) {
      Gradients gradients(step, q, dout, keys, statistics, sums);
      Rounded<kStepRows> ds = rounded(gradients.ds);
      gemm_add<kStepRows>(dq, ds, keys.scores().transposed());
      if constexpr (kPrecise) {
        ds.each_pair([&](u32 pair, int r, int) { sums[r] = add_pair_to(sums[r], pair); });
        means.reach(step.cursor.first(work) - work.band_begin, aside);
        gemm_add<kStepRows>(means.sums, rounded(gradients.weights), keys.scores().transposed());
      }
    });
    float factor = params.scale;
    if constexpr (kPrecise) means.gather(aside);
    if constexpr (kPrecise && kOptions.decoded)
      factor *= params.fp8.k.mantissa(work.batch, work.kv_head);
    FOVEAL_UNROLL
    for (int r = 0; r < kOwnRows; ++r) {
      const Place query(params, work, block_row(r));
      if constexpr (kPrecise) correct(params, query, statistics(r, 0), dq, means, r, sums[r]);
      store_result(params, query, dq, r, factor, 1.0F, params.dq, params.shape.dim);
    }
  });
}

}  // namespace foveal::gpu::portable
