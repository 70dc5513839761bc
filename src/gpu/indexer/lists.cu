// The passes in which a block gathers the keys of one query's list: the indexer's gradient, and the
// attention weights that are its target.
#include "gpu/indexer/params.h"

#define FOVEAL_TILING list_tiling(FOVEAL_DIM)
#define FOVEAL_OPTIONS
#include "gpu/portable/wave/matrix.cuh"

namespace foveal::gpu::portable {
namespace {

constexpr int kHeads = kBlockRows;
constexpr int kKeys = kTileRows;
static_assert(kHeads == 64 && kKeys == 64);

FOVEAL_DEVICE Tile<kDim> query_tile() { return {kLayout.resident_scores}; }
FOVEAL_DEVICE Tile<kDim> key_tile() { return {kLayout.streamed_scores}; }
FOVEAL_DEVICE Tile<kKeys> gradient_tile() { return {kLayout.streamed_values}; }
/// For each key of the tile: its row, and a number.
FOVEAL_DEVICE int* key_rows() { return shared_at<int>(kLayout.intervals); }
FOVEAL_DEVICE float* key_values() { return shared_at<float>(kLayout.intervals) + kKeys; }

/// The first kKeys threads call set(key), which gives its row. Returns whether any is real.
template <class Set>
FOVEAL_DEVICE bool list_keys(Set set) {
  __syncthreads();
  if (thread_index() < kKeys) key_rows()[thread_index()] = set(thread_index());
  __syncthreads();
  return any_lane(greater(key_rows()[lane_index()], key_rows()[lane_index() + 32]) >= 0);
}

FOVEAL_DEVICE void start_keys(const ListParams& params, int batch, int kv_head, int column) {
  key_tile().start_filling<kKeys>(params.shape.dim - column, [&](int key) {
    const int row = key_rows()[key];
    return RowSource{params.k.at<Element>(batch, greater(row, 0), kv_head) + column, row >= 0};
  });
}

FOVEAL_DEVICE void start_heads(const ListParams& params, QueryList query, int first, int heads,
                               int column) {
  query_tile().start_filling<kHeads>(params.shape.dim - column, [&](int head) {
    return RowSource{params.q.at<Element>(query.batch, query.row, first + head) + column,
                     head < heads};
  });
}

/// The exponent of the unit of ListParams::exact_sums, such that no sum can overflow.
struct FixedPoint {
  int exponent = -60;
  bool finite = true;

  FOVEAL_DEVICE explicit FixedPoint(const ListParams& params) {
    const auto terms = static_cast<float>(i64{params.shape.q_rows} * params.heads_per_list());
    for (int i = 0; i < 4; ++i) {
      const int biased =
          static_cast<int>((i < 3 ? params.largest[i] : __float_as_uint(terms)) >> 23);
      finite &= biased < 255;
      exponent += biased - 126;
    }
    exponent = clamped(exponent, -126, 126);
  }

  FOVEAL_DEVICE static float power(int exponent) { return __int_as_float((127 + exponent) << 23); }
};

/// Of dk's first element in a row, among the exact sums.
FOVEAL_DEVICE i64 dense_offset(const Shape& shape, int batch, int row, int head) {
  return ((i64{batch} * shape.k_rows + row) * shape.kv_heads + head) * shape.dim;
}

/// dk += transpose(gradient tile) * query tile, where a wave takes 16 keys.
FOVEAL_DEVICE void add_key_gradient(const ListParams& params, QueryList query, int heads,
                                    float to_fixed) {
  constexpr int kColumns = 64;
  for (int column = 0; column < params.shape.dim; column += kColumns) {
    Accumulator<kWaveRows, kColumns> dk;
    for (int head = 0; head < heads; head += 16) {
      gemm_add<16>(dk, gradient_tile().transposed().from(wave_origin(), head),
                   query_tile().transposed().from(column, head));
    }
    FOVEAL_UNROLL
    for (int r = 0; r < kOwnRows; ++r) {
      const int row = key_rows()[block_row(r)];
      if (row < 0) continue;
      const int own = column + lane_column();
      const int columns = params.shape.dim - column;
      if (params.exact_sums == nullptr) {
        float* sums = params.dk.at<float>(query.batch, row, query.list) + own;
        each_pair_of(dk, r, columns, [&](float a, float b, int at) { add_pair(sums + at, a, b); });
        continue;
      }
      u64* sums =
          params.exact_sums + dense_offset(params.shape, query.batch, row, query.list) + own;
      each_pair_of(dk, r, columns, [&](float a, float b, int at) {
        atomicAdd(sums + at, static_cast<u64>(static_cast<i64>(a * to_fixed)));
        atomicAdd(sums + at + 1, static_cast<u64>(static_cast<i64>(b * to_fixed)));
      });
    }
  }
}

/// For up to kHeads heads from `first` on, of which a wave takes 16.
FOVEAL_DEVICE void find_gradients(const ListParams& params, QueryList query, int first, int heads,
                                  float to_fixed) {
  const Interval range = params.keys_of(query.batch, query.row);
  const bool has_heads = wave_origin() < heads;
  const auto per_head = [&](const View& view, int r) {
    return view.at<float>(query.batch, query.row, first + block_row(r));
  };
  float weights[kOwnRows];
  float dweights[kOwnRows] = {};
  FOVEAL_UNROLL
  for (int r = 0; r < kOwnRows; ++r) {
    weights[r] = block_row(r) < heads ? *per_head(params.per_head, r) : 0;
  }
  Accumulator<kWaveRows, kDim> dq;
  __syncthreads();
  start_heads(params, query, first, heads, 0);
  for (int entry = 0; entry < params.count; entry += kKeys) {
    const bool any = list_keys([&](int key) {
      const int row =
          params.key_row(range, query.block(params, entry + key), params.last_in_block());
      key_values()[key] = row < 0 ? 0 : query.entry<float>(params.per_entry, entry + key);
      return row;
    });
    if (!any) continue;
    start_keys(params, query.batch, query.list, 0);
    finish_copies();
    __syncthreads();
    if (has_heads) {
      Accumulator<kWaveRows, kKeys> dots;
      gemm_add<kDim>(dots, query_tile().from(wave_origin()), key_tile());
      dots.each([&](float& x, int r, int i) {
        const float dscore = key_values()[lane_column() + column_step(i)];
        dweights[r] = fmaf(dscore, x < 0 ? 0 : x, dweights[r]);
        x = x <= 0 ? 0 : dscore * weights[r];
      });
      const Rounded<kKeys> gradients = rounded(dots);
      gradient_tile().from(wave_origin()).store(gradients);
      gemm_add<kKeys>(dq, gradients, key_tile().transposed());
    }
    __syncthreads();
    add_key_gradient(params, query, heads, to_fixed);
  }
  finish_copies();
  FOVEAL_UNROLL
  for (int r = 0; r < kOwnRows; ++r) {
    const bool real = block_row(r) < heads;
    store_row(dq, r, 1, params.dq.at<Element>(query.batch, query.row, first + block_row(r)),
              real ? params.shape.dim : 0);
    const float sum = sum_over(kRowLanes, dweights[r]);
    if (real && lane_column() == 0) *per_head(params.dweights, r) = sum;
  }
}

/// Adds the weights of up to kHeads heads from `first` on, where a wave takes 16 keys.
FOVEAL_DEVICE void add_weights(const ListParams& params, QueryList query, int first, int heads,
                               float (&sums)[kOwnRows]) {
  Accumulator<kWaveRows, 16> dots[kHeads / 16];
  for (int column = 0; column < params.shape.dim; column += kDim) {
    start_keys(params, query.batch, first / params.shape.group(), column);
    start_heads(params, query, first, heads, column);
    finish_copies();
    __syncthreads();
    FOVEAL_UNROLL
    for (int n = 0; n < kHeads / 16; ++n) {
      if (16 * n >= heads) break;
      gemm_add<kDim>(dots[n], key_tile().from(wave_origin()), query_tile().from(16 * n));
    }
    __syncthreads();
  }
  FOVEAL_UNROLL
  for (int n = 0; n < kHeads / 16; ++n) {
    dots[n].each([&](float x, int r, int i) {
      const int head = 16 * n + lane_column() + column_step(i);
      if (head >= heads) return;
      const float lse = __ldg(params.per_head.at<float>(query.batch, query.row, first + head));
      sums[r] += fast_exp2(fmaf(x, params.scale, -lse) * kLog2E);
    });
  }
}

/// Calls act(element of dk, its offset among the exact sums) for the thread's element, if any.
template <class Action>
FOVEAL_DEVICE void with_key_element(const ListParams& params, Action act) {
  const Shape& shape = params.shape;
  const i64 offset = i64{blockIdx.x} * kSweepThreads + thread_index();
  if (offset >= dense_offset(shape, shape.batch, 0, 0)) return;
  const i64 head = offset / shape.dim;
  const i64 row = head / shape.kv_heads;
  auto* dk = params.dk.at<float>(row / shape.k_rows, row % shape.k_rows, head % shape.kv_heads);
  act(dk[offset % shape.dim], offset);
}

}  // namespace

extern "C" __global__ __launch_bounds__(kSweepThreads) void foveal_clear_key_sums(
    const __grid_constant__ ListParams params) {
  wait_for_earlier_kernels();
  with_key_element(params, [&](float& dk, i64 offset) {
    dk = 0;
    if (params.exact_sums == nullptr) return;
    params.exact_sums[offset] = 0;
    if (offset < 3) params.largest[offset] = 0;
  });
}

/// What no chosen key meets, such as padding, may hold anything and does not count.
extern "C" __global__ __launch_bounds__(kSweepThreads) void foveal_bound_key_sums(
    const __grid_constant__ ListParams params) {
  wait_for_earlier_kernels();
  const QueryList query = QueryList::numbered(params, blockIdx.x);
  const Interval range = params.keys_of(query.batch, query.row);
  if (params.blocks_in(range) == 0) return;
  int largest[3] = {};
  const auto raise = [&](int which, float x) {
    largest[which] = greater(largest[which], __float_as_int(x) & 0x7fffffff);
  };
  for (int entry = thread_index(); entry < params.count; entry += kSweepThreads) {
    if (params.key_row(range, query.block(params, entry), params.last_in_block()) < 0) continue;
    raise(0, query.entry<float>(params.per_entry, entry));
  }
  const int heads = params.heads_per_list();
  const int pairs = params.shape.dim / 2;
  for (int i = thread_index(); i < heads * pairs; i += kSweepThreads) {
    const int head = query.list * heads + i / pairs;
    const Element* q = params.q.at<Element>(query.batch, query.row, head);
    const float2 pair = unpack(reinterpret_cast<const u32*>(q)[i % pairs]);
    raise(1, *params.per_head.at<float>(query.batch, query.row, head));
    raise(2, pair.x);
    raise(2, pair.y);
  }
  FOVEAL_UNROLL
  for (int which = 0; which < 3; ++which) {
    const auto most = static_cast<u32>(__reduce_max_sync(kAllLanes, largest[which]));
    u32* target = params.largest + which;
    if (lane_index() == 0 && most > __ldcg(target)) atomicMax(target, most);
  }
}

extern "C" __global__ __launch_bounds__(kThreads, kTiling.blocks) void foveal_indexer_gradient(
    const __grid_constant__ ListParams params) {
  wait_for_earlier_kernels();
  const QueryList query = QueryList::numbered(params, blockIdx.x);
  const float to_fixed =
      params.exact_sums != nullptr ? FixedPoint::power(-FixedPoint(params).exponent) : 0;
  const int heads = params.heads_per_list();
  for (int head = 0; head < heads; head += kHeads) {
    find_gradients(params, query, query.list * heads + head, lesser(heads - head, kHeads),
                   to_fixed);
  }
}

extern "C" __global__ __launch_bounds__(kSweepThreads) void foveal_convert_key_sums(
    const __grid_constant__ ListParams params) {
  wait_for_earlier_kernels();
  const FixedPoint fixed(params);
  const float unit = fixed.finite ? FixedPoint::power(fixed.exponent) : not_a_number();
  with_key_element(params, [&](float& dk, i64 offset) {
    dk = static_cast<float>(static_cast<i64>(params.exact_sums[offset])) * unit;
  });
}

extern "C" __global__ __launch_bounds__(kThreads, kTiling.blocks) void foveal_selected_weights(
    const __grid_constant__ ListParams params) {
  wait_for_earlier_kernels();
  const QueryList query = QueryList::numbered(params, blockIdx.x);
  const Interval range = params.keys_of(query.batch, query.row);
  const int group = params.shape.group();
  const int heads = params.heads_per_list();
  const int per_entry = lesser(1 << params.key_shift, kKeys);  // Of a tile's keys.
  for (i64 first = 0; first < i64{params.count} << params.key_shift; first += kKeys) {
    const bool any = list_keys([&](int key) {
      const auto offset = static_cast<int>((first + key) & params.last_in_block());
      return params.key_row(range, query.block(params, (first + key) >> params.key_shift), offset);
    });
    float sums[kOwnRows] = {};
    for (int head = 0, count = 0; any && head < heads; head += count) {
      count = lesser(group - head % group, kHeads);
      add_weights(params, query, query.list * heads + head, count, sums);
    }
    FOVEAL_UNROLL
    for (int r = 0; r < kOwnRows; ++r) {
      const float sum = sum_over(kRowLanes, sums[r]);
      if (lane_column() == 0) key_values()[block_row(r)] = key_rows()[block_row(r)] < 0 ? 0 : sum;
    }
    __syncthreads();
    const int key = thread_index() * per_entry;
    const i64 entry = (first + key) >> params.key_shift;
    if (key >= kKeys || entry >= params.count) continue;
    auto& result = query.entry<float>(params.per_entry, entry);
    float total = (first & params.last_in_block()) == 0 ? 0 : result;
    for (int i = 0; i < per_entry; ++i) total += key_values()[key + i];
    result = total;
  }
}

}  // namespace foveal::gpu::portable
