// The small kernels for dbias: before and after the pass that makes it, or from stored dS.
#include "gpu/common/bias_plan.h"
#include "gpu/common/rowwise.h"
#include "gpu/common/stored_ds.cuh"
#include "gpu/device/element.cuh"

namespace foveal::gpu {
namespace {

FOVEAL_DEVICE i64 warp_number() {
  return static_cast<i64>(blockIdx.x) * (kRowwiseThreads / 32) + thread_index() / 32;
}

/// The smallest interval that holds those which the warp's lanes have added.
class Hull {
 public:
  FOVEAL_DEVICE void add(Interval keys) {
    if (keys.empty()) return;
    begin_ = lesser(begin_, keys.begin);
    end_ = greater(end_, keys.end);
  }

  [[nodiscard]] FOVEAL_DEVICE Interval over_warp() const {
    const int end = __reduce_max_sync(kAllLanes, end_);
    return {lesser(__reduce_min_sync(kAllLanes, begin_), end), end};
  }

 private:
  int begin_ = kNoRow;
  int end_ = 0;
};

/// Raising all of a query's logits moves its lse, and takes weight from the sink alone.
FOVEAL_DEVICE float row_gradient(const BiasSumParams& params, int batch, int head, int query) {
  const RowStatistics row =
      params.statistics[params.rows.index(batch * params.shape.q_rows + query, head)];
  if (row.lse2 == infinity()) return 0;
  if (params.ring_step.given()) {
    const int own = params.ring_step.query_rows[query];
    if (own == kNoRow || params.stage_keys.local(Interval{own, own + 1}).empty()) return 0;
  }
  float sum = params.dlse.data != nullptr ? *params.dlse.at<float>(batch, query, head) : 0.0F;
  if (params.sink != nullptr) sum += fast_exp2(params.sink[head] * kLog2E - row.lse2) * row.delta;
  return sum;
}

/// By a whole warp.
FOVEAL_DEVICE void sum_element(const BiasSumParams& params, i64 element) {
  const Shape& shape = params.shape;
  const BiasShape& own = params.dbias_shape;
  i64 rest = element;
  const auto next_index = [&](int length) {
    const int index = static_cast<int>(rest % length);
    rest /= length;
    return index;
  };
  const int key = next_index(own.k_rows);
  const int query = next_index(own.q_rows);
  const int head = next_index(own.heads);
  const int batch = next_index(own.batch);

  const float* key_sums = params.plan.key_sums;
  const int parts = key_sums != nullptr ? BiasPlan::kKeySums : shape.q_rows - own.q_rows + 1;
  const int heads = shape.heads - own.heads + 1;
  const i64 terms = i64{shape.batch - own.batch + 1} * heads * parts;
  double sum = 0;
#pragma unroll 4
  for (i64 term = lane_index(); term < terms; term += 32) {
    const int part = static_cast<int>(term % parts);
    const int h = head + static_cast<int>(term / parts % heads);
    const int b = batch + static_cast<int>(term / parts / heads);
    sum += key_sums != nullptr ? key_sums[BiasPlan::key_sums_row(shape, b, h, part) + key]
                               : row_gradient(params, b, h, query + part);
  }
  const float total = sum_over_lanes(static_cast<float>(sum), 1, 32);
  if (lane_index() != 0) return;
  const float value = *params.plan.faulty != 0 ? not_a_number() : total;
  const BiasView& dbias = params.dbias;
  if (!params.ring_step.given()) {
    return store_value(dbias.data, dbias.offset(batch, head, query, key), params.float32, value);
  }
  const int column = key_sums != nullptr ? params.ring_step.key_rows[key] : 0;
  if (column != kNoRow)
    static_cast<float*>(dbias.data)[dbias.offset(batch, head, query, column)] += value;
}

/// Eight keys of a row of dbias, of which `keys` exist. `packs`: it is 16-bit, and aligned.
FOVEAL_DEVICE void store_eight(const BiasView& dbias, i64 first, int keys, bool packs, bool float32,
                               const float* x) {
  if (packs) {
    return store_if(keys > 0, static_cast<Element*>(dbias.data) + first,
                    {pack(x[0], x[1]), pack(x[2], x[3]), pack(x[4], x[5]), pack(x[6], x[7])});
  }
  FOVEAL_UNROLL
  for (int i = 0; i < 8; ++i) {
    if (i < keys) store_value(dbias.data, first + i * dbias.key_stride, float32, x[i]);
  }
}

/// An eighth of a Slab's piece: its 16 keys, for two neighbouring queries.
class PieceOfPair {
 public:
  /// From the half of a lane's registers that has the pair's first key.
  FOVEAL_DEVICE void load(const char* first) {
    FOVEAL_UNROLL
    for (int key = 0; key < 8; ++key) words_[key] = *reinterpret_cast<const u64*>(first + 64 * key);
  }

  FOVEAL_DEVICE void add_to(float (&sums)[2][16]) const {
    FOVEAL_UNROLL
    for (int key = 0; key < 16; ++key) {
      const float2 pair = unpack(static_cast<u32>(words_[key % 8] >> key / 8 * 32));
      sums[0][key] += pair.x;
      sums[1][key] += pair.y;
    }
  }

 private:
  u64 words_[8] = {};
};

}  // namespace

/// One warp per block of queries.
extern "C" __global__ __launch_bounds__(kRowwiseThreads) void foveal_bias_spans(
    const __grid_constant__ SpanParams params) {
  wait_for_earlier_kernels();
  const Shape& shape = params.shape;
  const int blocks = ceil_div(shape.q_rows, BiasPlan::kBlockRows);
  const i64 batch = warp_number() / blocks;
  if (batch >= shape.batch) return;
  const int first = static_cast<int>(warp_number() % blocks) * BiasPlan::kBlockRows;
  const int end = lesser(first + BiasPlan::kBlockRows, shape.q_rows);
  Hull kept;
  Hull band;
  Interval clear{0, end - first == BiasPlan::kBlockRows ? kNoRow : 0};
  for (int row = first + lane_index(); row < end; row += 32) {
    const VisibleKeys keys = params.visible_keys[batch * shape.q_rows + row];
    kept.add(keys.kept);
    band.add(keys.band);
    clear = {greater(clear.begin, keys.band.begin), lesser(clear.end, keys.band.end)};
  }
  const Span span{
      {kept.over_warp(), band.over_warp()},
      {__reduce_max_sync(kAllLanes, clear.begin), __reduce_min_sync(kAllLanes, clear.end)}};
  if (lane_index() == 0) params.plan.spans[warp_number()] = span;
  if (blockIdx.x == 0 && threadIdx.x == 0) *params.plan.drawn = 0;
}

/// A warp rounds 4 queries by 64 keys at a time, so that it reads and writes whole lines.
extern "C" __global__ __launch_bounds__(kRowwiseThreads) void foveal_round_bias(
    const __grid_constant__ BiasSumParams params) {
  wait_for_earlier_kernels();
  const BiasShape& own = params.dbias_shape;
  const BiasBand& band = params.plan.band;
  const BiasView& dbias = params.dbias;
  const float start = *params.plan.faulty != 0 ? not_a_number() : 0.0F;
  const u32 fours = ceil_div(own.q_rows, 4);
  const auto number = static_cast<u32>(warp_number());
  const u32 query = number % fours * 4 + lane_index() / 8;
  const u32 head = number / fours % own.heads;
  const u32 batch = number / fours / own.heads;
  if (query >= static_cast<u32>(own.q_rows) || batch >= static_cast<u32>(own.batch)) return;
#pragma unroll 4
  for (int group = lane_index() % 8; group < band.groups; group += 8) {
    float4 low{start, start, start, start};
    float4 high = low;
    if (start == 0 && band.place(query, group) < static_cast<u32>(band.height)) {
      const auto* sums =
          reinterpret_cast<const float4*>(band.sums) + 2 * u64{band.row(batch, head, query, group)};
      low = __ldg(sums);
      high = __ldg(sums + 1);
    }
    const float values[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    store_eight(dbias, dbias.offset(batch, head, query, 8 * group), own.k_rows - 8 * group,
                params.plan.aligned && !params.float32, params.float32, values);
  }
}

/// A warp takes 16 queries by a slab's keys, and sums them over the batch rows in order. A block's
/// warps share their slab, so that under a window most blocks are wholly busy, or end at once.
extern "C" __global__ __launch_bounds__(kRowwiseThreads, 3) void foveal_sum_stored_ds(
    const __grid_constant__ StoredBiasParams params) {
  wait_for_earlier_kernels();
  const Shape& shape = params.shape;
  const auto matrix = static_cast<u32>(warp_number() / params.warps_per_matrix());
  const auto number = static_cast<int>(warp_number() - matrix * params.warps_per_matrix());
  const int across = ceil_div(shape.k_rows, Slab::kKeys);
  constexpr int kWarps = StoredBiasParams::kBlockWarps;
  static_assert(32 * kWarps == kRowwiseThreads);
  const int query = (number / kWarps / across * kWarps + number % kWarps) * Slab::kGroupRows;
  const int first_key = number / kWarps % across * Slab::kKeys;
  const u32 fold = matrix / params.batch;
  const u32 own_batch = matrix % params.batch;
  const DsRound round = *params.round;
  if (fold >= round.heads) return;

  const auto slab_of = [&](u32 batch) {
    return load_slab(params.stored, batch * shape.k_rows + first_key).of_fold(fold, round.heads);
  };
  const Slab first = slab_of(own_batch);
  const u32 group = first.group_at(query, 0);  // All batch rows have the same band.
  const u32 end = group >= first.groups ? 0 : params.batch > 1 ? own_batch + 1 : shape.batch;
  const int pair = lane_index() % 8;
  const char* own = params.stored.data + i64{group} * Slab::kGroupBytes +
                    lane_index() / 8 * Slab::kPieceBytes + pair % 4 * 16 + pair / 4 * 8;
  float sums[2][16] = {};
  int offsets = 0;  // Each lane has that of one batch row's slab.
#pragma unroll 1
  for (u32 batch = own_batch; batch < end; batch += 2) {
    const int lane = static_cast<int>(batch - own_batch) % 32;
    if (lane == 0)
      offsets = static_cast<int>(slab_of(lesser(batch + lane_index(), end - 1)).offset);
    PieceOfPair pairs[2];
    FOVEAL_UNROLL
    for (int i = 0; i < 2; ++i) {
      const i64 offset = __shfl_sync(kAllLanes, offsets, lane + i);
      if (batch + i < end) pairs[i].load(own + offset * Slab::kGroupBytes);
    }
    for (const PieceOfPair& one : pairs) one.add_to(sums);
  }
  // Neighbouring lanes now take eight keys each of their four queries, to write whole sectors.
  const bool odd = pair % 2 == 1;
  FOVEAL_UNROLL
  for (int i = 0; i < 16 && end > 0; ++i) {
    float& low = sums[i / 8][i % 8];
    float& high = sums[i / 8][i % 8 + 8];
    const float received = __shfl_xor_sync(kAllLanes, odd ? low : high, 1);
    low = odd ? received : low;
    high = odd ? high : received;
  }
  const int key = first_key + lane_index() / 8 * 16 + pair % 2 * 8;
  FOVEAL_UNROLL
  for (int i = 0; i < 4; ++i) {
    const int row = query + pair / 2 * 4 + i;
    store_eight(params.dbias, params.dbias.offset(own_batch, round.first_head + fold, row, key),
                row < shape.q_rows ? shape.k_rows - key : 0, params.aligned, false,
                &sums[i % 2][i / 2 * 8]);
  }
}

/// Warps take the elements of dbias in turn.
extern "C" __global__ __launch_bounds__(kRowwiseThreads, 4) void foveal_bias_sums(
    const __grid_constant__ BiasSumParams params) {
  wait_for_earlier_kernels();
  const BiasShape& own = params.dbias_shape;
  const i64 elements = i64{own.batch} * own.heads * own.q_rows * own.k_rows;
  const i64 warps = i64{gridDim.x} * (kRowwiseThreads / 32);
  for (i64 element = warp_number(); element < elements; element += warps) {
    sum_element(params, element);
  }
}

}  // namespace foveal::gpu
