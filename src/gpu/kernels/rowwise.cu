// The memory-bound kernels around the backward. All leave alone the rows that the planner filled.
#include "gpu/kernels/rowwise.h"

#include "gpu/kernels/element.cuh"
#include "gpu/kernels/statistics.cuh"

namespace foveal::gpu {
namespace {

/// A thread's place in a launch over [batch * rows][heads][parts].
struct Place {
  i64 flat_row;
  int head;
  int part;

  FOVEAL_DEVICE Place(int heads, int parts) {
    const i64 thread = static_cast<i64>(blockIdx.x) * kRowwiseThreads + threadIdx.x;
    flat_row = thread / (heads * parts);
    const int rest = static_cast<int>(thread - flat_row * (heads * parts));
    head = rest / parts;
    part = rest % parts;
  }

  template <class T>
  [[nodiscard]] FOVEAL_DEVICE T* in(const View& view, int rows) const {
    const int row = static_cast<int>(flat_row);
    return view.at<T>(row / rows, row % rows, head);
  }
};

FOVEAL_DEVICE bool sees_nothing(const VisibleKeys* rows, i64 row) {
  const int4 ends = __ldg(reinterpret_cast<const int4*>(rows + row));
  return ends.x == ends.y && ends.z == ends.w;
}

FOVEAL_DEVICE uint4 round_eight(const float* sums, float factor) {
  const float4 a = reinterpret_cast<const float4*>(sums)[0];
  const float4 b = reinterpret_cast<const float4*>(sums)[1];
  return {pack(a.x * factor, a.y * factor), pack(a.z * factor, a.w * factor),
          pack(b.x * factor, b.y * factor), pack(b.z * factor, b.w * factor)};
}

}  // namespace

/// Eight threads per row and head.
extern "C" __global__ __launch_bounds__(kRowwiseThreads) void foveal_row_statistics(
    const __grid_constant__ StatisticsParams params) {
  const Shape& shape = params.shape;
  const Place place(shape.heads, 8);
  const bool inside = place.flat_row < params.rows.rows;
  float dot = 0;
  float lse = 0;
  float dlse = 0;
  bool live = false;
  if (inside) {
    live = !sees_nothing(params.visible_keys, place.flat_row);
    lse = *place.in<const float>(params.lse, shape.q_rows);
    if (params.dlse.data != nullptr) dlse = *place.in<const float>(params.dlse, shape.q_rows);
    const auto* out = reinterpret_cast<const uint4*>(place.in<Element>(params.out, shape.q_rows));
    const auto* dout = reinterpret_cast<const uint4*>(place.in<Element>(params.dout, shape.q_rows));
    for (int chunk = place.part; chunk < shape.dim_v / 8; chunk += 8) {
      const uint4 a = out[chunk];
      const uint4 b = dout[chunk];
      dot = add_dot(add_dot(add_dot(add_dot(dot, a.x, b.x), a.y, b.y), a.z, b.z), a.w, b.w);
    }
  }
  dot = sum_over_lanes(dot, 1, 8);
  if (live && place.part == 0) {
    params.statistics[params.rows.index(place.flat_row, place.head)] =
        row_statistics(lse, dot, dlse);
  }
}

/// One thread per 8 columns.
extern "C" __global__ __launch_bounds__(kRowwiseThreads) void foveal_round_dq(
    const __grid_constant__ RoundQueryParams params) {
  const Place place(params.shape.heads, params.shape.dim / 8);
  if (place.flat_row >= params.rows.rows) return;
  const i64 index = params.rows.index(place.flat_row, place.head);
  const uint4 rounded = round_eight(params.sums.row(place.part / 8, index) +
                                        QuerySums::group_offset(place.part % 8, static_cast<int>(index)),
                                    params.scale);
  store_if(!sees_nothing(params.visible_keys, place.flat_row),
           place.in<Element>(params.dq, params.shape.q_rows) + 8 * place.part, rounded);
}

/// One thread per 8 columns of dk and of dv.
extern "C" __global__ __launch_bounds__(kRowwiseThreads) void foveal_round_dk_dv(
    const __grid_constant__ RoundKeyParams params) {
  const Shape& shape = params.shape;
  const Place place(shape.kv_heads, (shape.dim + shape.dim_v) / 8);
  if (place.flat_row >= shape.batch * shape.k_rows) return;
  const bool of_keys = 8 * place.part < shape.dim;
  const int column = 8 * place.part - (of_keys ? 0 : shape.dim);
  const i64 row = place.flat_row * shape.kv_heads + place.head;
  const float* sums = of_keys ? params.dk_sums + row * shape.dim : params.dv_sums + row * shape.dim_v;
  store_if(!params.visible_queries[place.flat_row].empty(),
           place.in<Element>(of_keys ? params.dk : params.dv, shape.k_rows) + column,
           round_eight(sums + column, 1.0F));
}

/// dsink = -sum over rows of exp(sink - lse) * delta. Each fold of heads has `pieces` blocks, and
/// the block that finishes last adds up their sums, always in the same order.
extern "C" __global__ __launch_bounds__(kRowwiseThreads) void foveal_sink_gradient(
    const __grid_constant__ SinkParams params) {
  constexpr int kWarps = kRowwiseThreads / 32;
  __shared__ float warp_sums[kWarps][32];
  __shared__ bool last;
  const int thread = static_cast<int>(threadIdx.x);
  const int fold = 1 << params.rows.fold_log2;
  const int piece = static_cast<int>(blockIdx.x) % params.pieces;
  const int first_head = static_cast<int>(blockIdx.x) / params.pieces * fold;
  const RowStatistics* rows = params.statistics + params.rows.index(0, first_head);
  const float sink2 = params.sink[first_head + thread % fold] * kLog2E;

  float sum = 0;
#pragma unroll 8
  for (i64 i = piece * kRowwiseThreads + thread; i < params.rows.rows * fold;
       i += params.pieces * kRowwiseThreads) {
    const RowStatistics row = rows[i];
    sum -= fast_exp2(sink2 - row.lse2) * row.delta;
  }
  warp_sums[thread / 32][lane_index()] = sum_over_lanes(sum, fold, 32);
  __syncthreads();
  if (thread < fold) {
    sum = 0;
    for (const auto& warp : warp_sums) sum += warp[thread];
    params.partial_sums[(first_head + thread) * params.pieces + piece] = sum;
    __threadfence();
  }
  __syncthreads();
  if (thread == 0) last = atomicAdd(params.blocks_done, 1U) == gridDim.x - 1;
  __syncthreads();
  if (!last) return;

  __threadfence();
  for (int first = 0; first < params.heads; first += kRowwiseThreads / 4) {
    const int head = first + thread / 4;
    sum = 0;
#pragma unroll 8
    for (int i = thread % 4; i < params.pieces && head < params.heads; i += 4) {
      sum += __ldcg(&params.partial_sums[head * params.pieces + i]);
    }
    sum = sum_over_lanes(sum, 1, 4);
    if (head < params.heads) params.dsink[head] = *params.faulty != 0 ? not_a_number() : sum;
  }
}

}  // namespace foveal::gpu
