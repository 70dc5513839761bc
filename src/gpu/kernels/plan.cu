// The two planning kernels. They also write the results of every row that sees nothing, so the
// attention kernels never visit padding; after bad boundaries that is every row, and it gets NaN.
#include "gpu/kernels/plan_documents.cuh"
#include "gpu/kernels/plan_items.cuh"

namespace foveal::gpu {
namespace {

struct RowDocument {
  Interval own;
  Interval partner;
  bool found;
};

FOVEAL_DEVICE RowDocument document_of(const Side& side, const Side& other, int batch, int row) {
  const int index = last_reached(*side.run_count, [&](int r) {
    const Run run = side.runs[r];
    return run.batch < batch || (run.batch == batch && run.rows.begin <= row);
  });
  if (index < 0) return {};
  const Run run = side.runs[index];
  if (run.batch != batch || row >= run.rows.end || run.partner < 0) return {};
  return {run.rows, other.runs[run.partner].rows, true};
}

/// By one warp.
FOVEAL_DEVICE void fill_row(const Blank& blank, int batch, int row, bool faulty) {
  if (blank.view.data == nullptr) return;
  const u32 bits = faulty ? 0x7fff7fffU : 0;  // NaN in both 16-bit types.
  const int chunks = blank.columns / 8;
  for (int i = lane_index(); i < blank.heads * chunks; i += 32) {
    auto* head = blank.view.at<unsigned short>(batch, row, i / chunks);
    reinterpret_cast<uint4*>(head)[i % chunks] = {bits, bits, bits, bits};
  }
}

FOVEAL_DEVICE void fill_statistics(const PlanParams& params, int batch, int row, bool faulty) {
  for (int head = lane_index(); head < params.shape.heads; head += 32) {
    if (params.statistics == nullptr) {
      *params.lse.at<float>(batch, row, head) = faulty ? not_a_number() : -infinity();
    } else {
      const u32 index = params.statistics_rows.index(batch * params.shape.q_rows + row, head);
      params.statistics[index] = {infinity(), faulty ? not_a_number() : 0.0F};
    }
  }
}

/// Writes one row's intervals, and returns whether they are empty.
FOVEAL_DEVICE bool lower_row(const PlanParams& params, bool of_queries, int flat_row, bool faulty) {
  const Side& side = of_queries ? params.queries : params.keys;
  const Side& other = of_queries ? params.keys : params.queries;
  const int row = flat_row % side.boundaries.rows;
  RowDocument document{};
  if (!faulty) document = document_of(side, other, flat_row / side.boundaries.rows, row);
  if (of_queries) {
    VisibleKeys keys;
    if (document.found) keys = params.mask.keys_seen_by(row, document.own, document.partner);
    params.visible_keys[flat_row] = keys;
    if (params.diagonals != nullptr) {
      params.diagonals[flat_row] = params.mask.diagonal(document.own, document.partner);
    }
    return keys.empty();
  }
  Interval queries;
  if (document.found) queries = params.mask.queries_seeing(row, document.partner, document.own);
  params.visible_queries[flat_row] = queries;
  return queries.empty();
}

/// Neighbouring rows go to different blocks, so that all share the filling of a stretch of padding.
FOVEAL_DEVICE void plan_rows(const PlanParams& params, bool of_queries, int block, int blocks) {
  const Side& side = of_queries ? params.queries : params.keys;
  const bool faulty = *params.faulty != 0;
  const int rows = params.shape.batch * side.boundaries.rows;
  const int warps = blocks * (kPlanThreads / 32);
  for (i64 first = thread_index() / 32 * blocks + block; first < rows; first += 32 * warps) {
    const i64 mine = first + lane_index() * warps;
    const bool empty = mine < rows && lower_row(params, of_queries, static_cast<int>(mine), faulty);
    for (u32 lanes = __ballot_sync(kAllLanes, empty); lanes != 0; lanes &= lanes - 1) {
      const int flat_row = static_cast<int>(first) + (__ffs(static_cast<int>(lanes)) - 1) * warps;
      const int batch = flat_row / side.boundaries.rows;
      const int row = flat_row % side.boundaries.rows;
      fill_row(side.blanks[0], batch, row, faulty);
      fill_row(side.blanks[1], batch, row, faulty);
      if (of_queries) fill_statistics(params, batch, row, faulty);
    }
  }
}

}  // namespace

/// One block.
extern "C" __global__ __launch_bounds__(kPlanThreads) void foveal_plan_documents(
    const __grid_constant__ PlanParams params) {
  __shared__ int faulty;
  if (threadIdx.x == 0) faulty = 0;
  wait_for_earlier_kernels();
  __syncthreads();
  find_documents(params, faulty);
  __syncthreads();
  if (threadIdx.x == 0) {
    *params.faulty = faulty;
    if (params.sink_blocks_done != nullptr) *params.sink_blocks_done = 0;
  }
  if (params.max_logit != nullptr) {
    for (int head = thread_index(); head < params.shape.heads; head += kPlanThreads) {
      params.max_logit[head] = faulty != 0 ? not_a_number() : -infinity();
    }
  }
}

/// A block for each work list, and at least one more for the rows.
extern "C" __global__ __launch_bounds__(kPlanThreads) void foveal_plan_work(
    const __grid_constant__ PlanParams params) {
  const int block = static_cast<int>(blockIdx.x) - params.list_count;
  const int blocks = static_cast<int>(gridDim.x) - params.list_count;
  wait_for_earlier_kernels();
  if (block < 0) {
    plan_items(params, params.lists[blockIdx.x]);
    return;
  }
  plan_rows(params, true, block, blocks);
  if (params.visible_queries != nullptr) plan_rows(params, false, block, blocks);
}

}  // namespace foveal::gpu
