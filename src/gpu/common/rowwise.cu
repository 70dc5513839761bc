// The memory-bound kernels around the attention kernels. All leave alone the rows that the planner
// filled.
#include "gpu/common/rowwise.h"

#include "gpu/common/scores.cuh"
#include "gpu/common/statistics.cuh"
#include "gpu/common/write_statistics.cuh"
#include "gpu/device/element.cuh"

namespace foveal::gpu {
namespace {

/// A thread's place in a launch over [batch * rows][heads][parts].
struct Place {
  u32 flat_row;
  u32 head;
  int part;

  FOVEAL_DEVICE Place(u64 thread, u32 heads, u32 parts) {
    flat_row = static_cast<u32>(thread / (heads * parts));
    const u32 rest = static_cast<u32>(thread) - flat_row * (heads * parts);
    head = rest / parts;
    part = static_cast<int>(rest % parts);
  }

  template <class T>
  [[nodiscard]] FOVEAL_DEVICE T* in(const View& view, u32 rows) const {
    return view.at<T>(flat_row / rows, flat_row % rows, head);
  }
};

struct alignas(16) Eight {
  float x[8];
};

FOVEAL_DEVICE uint4 round_eight(const Eight& values, float factor) {
  const auto pair = [&](int i) { return pack(values.x[i] * factor, values.x[i + 1] * factor); };
  return {pair(0), pair(2), pair(4), pair(6)};
}

FOVEAL_DEVICE i64 thread_count(const auto& params) { return params.threads.count; }

/// The last heads of dq, which the fused pass has not rounded itself.
FOVEAL_DEVICE u32 heads_left(const RoundQueryParams& params) {
  return params.progress.counters != nullptr ? *params.progress.heads_left() : params.shape.heads;
}

FOVEAL_DEVICE i64 thread_count(const RoundQueryParams& params) {
  return i64{params.rows.rows} * heads_left(params) * (params.shape.dim / 8);
}

/// Runs whole blocks, so some threads may be past the count.
template <auto kRun>
FOVEAL_DEVICE void each_thread(const auto& params) {
  wait_for_earlier_kernels();
  if (!params.threads.choice.taken()) return;
  const i64 count = thread_count(params);
#pragma unroll 1
  for (i64 first = i64{blockIdx.x} * kRowwiseThreads; first < count;
       first += i64{gridDim.x} * kRowwiseThreads) {
    kRun(params, first + threadIdx.x);
  }
}

/// One thread per 4 floats.
FOVEAL_DEVICE void zero(const ZeroParams& params, i64 thread) {
  if (thread < params.threads.count) reinterpret_cast<float4*>(params.data)[thread] = {0, 0, 0, 0};
}

/// One thread per 8 columns.
FOVEAL_DEVICE void round_dq(const RoundQueryParams& params, i64 thread) {
  Place place(thread, heads_left(params), params.shape.dim / 8);
  if (place.flat_row >= params.rows.rows) return;
  place.head += params.shape.heads - heads_left(params);
  const int4 ends = visible_ends(params.visible_keys, place.flat_row);
  const Eight own = *reinterpret_cast<const Eight*>(
      params.accum.group(params.rows.index(place.flat_row, place.head), place.part));
  Element* dq = place.in<Element>(params.dq, params.shape.q_rows) + 8 * place.part;
  if (!params.ring_step.given()) {
    const uint4 rounded = round_eight(own, params.scale);
    return store_if(!sees_nothing(ends), dq, rounded);
  }
  const RowCarry carry = params.ring_step.carries[place.flat_row];
  if (!carry.stores && !carry.finishes) return;
  auto* carried = reinterpret_cast<Eight*>(
      place.in<float>(params.ring_step.accumulator, params.shape.q_rows) + 8 * place.part);
  Eight total = carry.loads ? *carried : Eight{};
  FOVEAL_UNROLL
  for (int i = 0; i < 8; ++i) total.x[i] = fmaf(own.x[i], params.scale, total.x[i]);
  if (carry.stores) *carried = total;
  store_if(carry.finishes, dq, round_eight(total, 1.0F));
}

/// One thread per 8 columns of dk and of dv.
FOVEAL_DEVICE void round_dk_dv(const RoundKeyParams& params, i64 thread) {
  const Shape& shape = params.shape;
  const Place place(thread, shape.kv_heads, (shape.dim + shape.dim_v) / 8);
  if (place.flat_row >= static_cast<u32>(shape.batch * shape.k_rows)) return;
  const bool of_keys = 8 * place.part < shape.dim;
  const int column = 8 * place.part - (of_keys ? 0 : shape.dim);
  const int columns = of_keys ? shape.dim : shape.dim_v;
  const i64 row = (i64{place.flat_row} * shape.kv_heads + place.head) * params.parts;
  const float* accum = (of_keys ? params.dk_accum : params.dv_accum) + row * columns + column;
  Eight total{};
#pragma unroll 4
  for (int part = 0; part < params.parts; ++part) {
    const Eight own = *reinterpret_cast<const Eight*>(accum + part * columns);
    FOVEAL_UNROLL
    for (int i = 0; i < 8; ++i) total.x[i] += own.x[i];
  }
  const bool seen =
      params.visible_queries == nullptr || !params.visible_queries[place.flat_row].empty();
  const View& view = of_keys ? params.dk : params.dv;
  if (!params.in_ring) {
    return store_if(seen, place.in<Element>(view, shape.k_rows) + column, round_eight(total, 1.0F));
  }
  if (!seen) return;
  auto& sums = *reinterpret_cast<Eight*>(place.in<float>(view, shape.k_rows) + column);
  FOVEAL_UNROLL
  for (int i = 0; i < 8; ++i) sums.x[i] += total.x[i];
}

/// `lanes` threads per 8 columns. The order of the additions is fixed.
FOVEAL_DEVICE void merge_splits(const MergeParams& params, i64 thread) {
  const Shape& shape = params.shape;
  const KeySplits& splits = params.splits;
  const int lane = thread_index() % params.lanes;
  const Place place(thread / params.lanes, shape.heads, shape.dim_v / 8);
  const bool live =
      thread < params.threads.count && !sees_nothing(params.visible_keys, place.flat_row);
  const int count = live ? splits.count : 0;
  const u32 batch = place.flat_row / shape.q_rows * splits.count;
  const u32 row = place.flat_row % shape.q_rows;
  const auto lse_of = [&](int split) {
    return *splits.lse.at<float>(batch + split, row, place.head);
  };

  float top = -infinity();
#pragma unroll 4
  for (int split = lane; split < count; split += params.lanes) top = fmaxf(top, lse_of(split));
  top = max_over_lanes(top, 1, params.lanes);
  float sum = 0;
  Eight out{};
#pragma unroll 4
  for (int split = lane; split < count; split += params.lanes) {
    const float lse = lse_of(split);
    if (lse == -infinity()) continue;  // Its out may never have been written.
    const float weight = FastMath::exp(lse - top);
    const auto pairs = reinterpret_cast<const uint4*>(
        splits.out.at<Element>(batch + split, row, place.head))[place.part];
    const float2 values[] = {unpack(pairs.x), unpack(pairs.y), unpack(pairs.z), unpack(pairs.w)};
    sum += weight;
    FOVEAL_UNROLL
    for (int i = 0; i < 8; ++i)
      out.x[i] += weight * (i % 2 == 0 ? values[i / 2].x : values[i / 2].y);
  }
  sum = sum_over_lanes(sum, 1, params.lanes);
  FOVEAL_UNROLL
  for (float& x : out.x) x = sum_over_lanes(x, 1, params.lanes);
  if (!live || lane != 0) return;
  const float sink = params.sink != nullptr ? params.sink[place.head] : -infinity();
  const RowTotals totals = merge_sink<FastMath>(sum, top, sink);
  store_if(true, place.in<Element>(params.out, shape.q_rows) + 8 * place.part,
           round_eight(out, totals.factor));
  if (place.part == 0) *place.in<float>(params.lse, shape.q_rows) = totals.lse;
}

}  // namespace

#define FOVEAL_ROWWISE_KERNEL(name, Params)                                    \
  extern "C" __global__ __launch_bounds__(kRowwiseThreads) void foveal_##name( \
      const __grid_constant__ Params params) {                                 \
    each_thread<name>(params);                                                 \
  }

FOVEAL_ROWWISE_KERNEL(zero, ZeroParams)
FOVEAL_ROWWISE_KERNEL(round_dq, RoundQueryParams)
FOVEAL_ROWWISE_KERNEL(round_dk_dv, RoundKeyParams)
FOVEAL_ROWWISE_KERNEL(merge_splits, MergeParams)

/// dsink = -sum over rows of exp(sink - lse) * delta. Each fold of heads has `pieces` blocks, and
/// the block that finishes last adds up their sums, always in the same order.
extern "C" __global__ __launch_bounds__(kRowwiseThreads) void foveal_sink_gradient(
    const __grid_constant__ SinkParams params) {
  wait_for_earlier_kernels();
  if (!params.choice.taken()) return;
  constexpr int kWarps = kRowwiseThreads / 32;
  __shared__ float warp_sums[kWarps][32];
  __shared__ bool last;
  const int thread = thread_index();
  const int fold = 1 << params.rows.fold_log2;
  const int piece = static_cast<int>(blockIdx.x) % params.pieces;
  const int first_head = static_cast<int>(blockIdx.x) / params.pieces * fold;
  const RowStatistics* rows = params.statistics + params.rows.index(0, first_head);
  const float sink2 = params.sink[first_head + thread % fold] * kLog2E;

  float sum = 0;
  constexpr int kInFlight = 8;
  const u32 count = params.rows.rows * fold;
  const u32 stride = params.pieces * kRowwiseThreads;
  for (u32 first = piece * kRowwiseThreads + thread; first < count; first += kInFlight * stride) {
    RowStatistics batch[kInFlight];
    FOVEAL_UNROLL
    for (u32 i = 0; i < kInFlight; ++i) batch[i] = rows[lesser(first + i * stride, count - 1)];
    FOVEAL_UNROLL
    for (u32 i = 0; i < kInFlight; ++i) {
      const float term = fast_exp2(sink2 - batch[i].lse2) * batch[i].delta;
      sum -= first + i * stride < count ? term : 0.0F;
    }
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
    const float* own = params.partial_sums + lesser(head, params.heads - 1) * params.pieces;
    for (int start = thread % 4; start < params.pieces; start += 4 * 2 * kInFlight) {
      float batch[2 * kInFlight];
      FOVEAL_UNROLL
      for (int i = 0; i < 2 * kInFlight; ++i)
        batch[i] = start + 4 * i < params.pieces ? __ldcg(own + start + 4 * i) : 0.0F;
      for (const float partial : batch) sum += partial;
    }
    sum = sum_over_lanes(sum, 1, 4);
    if (head >= params.heads || thread % 4 != 0) continue;
    if (params.in_ring) sum += params.dsink[head];
    params.dsink[head] = *params.faulty != 0 ? not_a_number() : sum;
  }
}

}  // namespace foveal::gpu
