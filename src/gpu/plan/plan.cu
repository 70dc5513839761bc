// The planning kernels for calls that are no ring step. They run once and briefly, so fetching
// their code takes much of their time, and most of that code would map rows.
#define FOVEAL_WITHOUT_RING
#include "gpu/plan/dense_work.h"
#include "gpu/plan/plan_ring.cu"  // NOLINT(bugprone-suspicious-include)

namespace foveal::gpu {

/// Both in one, for a few slots. Every block writes the same runs, and reads them only afterwards.
extern "C" __global__ __launch_bounds__(kPlanThreads) void foveal_plan_slots(
    const __grid_constant__ PlanParams params) {
  const FirstFault& first = plan_documents<true>(params);
  __syncthreads();
  plan_work(params);
  report(first);
}

/// One warp, in place of those two in a dense call.
extern "C" __global__ void foveal_reset(const __grid_constant__ ResetParams params) {
  wait_for_earlier_kernels();
  for (int i = thread_index(); i < params.zero_count; i += 32) params.zeros[i] = 0;
  if (params.max_logit == nullptr) return;
  for (int head = thread_index(); head < params.heads; head += 32)
    params.max_logit[head] = -infinity();
}

}  // namespace foveal::gpu
