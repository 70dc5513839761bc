// Finds the scales of q, k and v, and writes their quantised values in 16 bits.
#include "gpu/common/quantize.cuh"

namespace foveal::gpu {
namespace {

FOVEAL_DEVICE u32 larger_magnitude(u32 pair) {
  const float2 x = unpack(pair);
  return greater(e4m3::magnitude(x.x), e4m3::magnitude(x.y));
}

FOVEAL_DEVICE void round_slab(const Slab& slab) {
  const e4m3::Grid grid = slab.grid();
  const auto round = [&](u32 pair) {
    const float2 x = unpack(pair);
    return pack(grid.rounded(x.x), grid.rounded(x.y));
  };
  slab.each<Element, uint4>([&](uint4 x, u32 row, u32 column) {
    slab.store<Element>(row, column, uint4{round(x.x), round(x.y), round(x.z), round(x.w)});
  });
}

FOVEAL_DEVICE void decode_slab(const Slab& slab) {
  const HeadScales& scales = slab.job.source.scales;
  const bool by_head = scales.data != nullptr;
  float scale = by_head ? scales.at(slab.batch, slab.head) : 0.0F;
  if (by_head && slab.job.without_mantissa) scale /= scales.mantissa(slab.batch, slab.head);
  const auto decode = [&](u32 codes) {
    return pack(e4m3::decode(codes) * scale, e4m3::decode(codes >> 8) * scale);
  };
  slab.each<unsigned char, uint2>([&](uint2 x, u32 row, u32 column) {
    if (!by_head) scale = slab.block_scale(row, column);
    slab.store<Element>(row, column,
                        uint4{decode(x.x), decode(x.x >> 16), decode(x.y), decode(x.y >> 16)});
  });
}

}  // namespace

/// A thread for each row, and for each head of a batch row.
extern "C" __global__ __launch_bounds__(kQuantizeThreads) void foveal_mark_tokens(
    const __grid_constant__ QuantizeParams params) {
  wait_for_earlier_kernels();
  const i64 index = i64{blockIdx.x} * kQuantizeThreads + threadIdx.x;
  for (const QuantizeJob& job : params.jobs) {
    const int rows = job.source.rows;
    const int heads = job.source.heads;
    if (index < i64{params.batch} * heads) {
      const HeadScales& given = job.source.scales;
      job.largest[index] =
          given.data == nullptr ? 0 : e4m3::magnitude(given.at(index / heads, index % heads));
    }
    if (index < i64{params.batch} * rows) {
      const auto row = static_cast<int>(index);
      job.real[row] = job.source.real.holds(row / rows, row % rows);
    }
  }
}

extern "C" __global__ __launch_bounds__(kQuantizeThreads) void foveal_find_largest(
    const __grid_constant__ QuantizeParams params) {
  __shared__ u32 of_block;
  if (threadIdx.x == 0) of_block = 0;
  const Slab slab(params, blockIdx.x);
  wait_for_earlier_kernels();
  __syncthreads();
  u32 largest = 0;
  slab.each<Element, uint4>([&](uint4 x, u32, u32) {
    largest = greater(largest, greater(larger_magnitude(x.x), larger_magnitude(x.y)));
    largest = greater(largest, greater(larger_magnitude(x.z), larger_magnitude(x.w)));
  });
  atomicMax(&of_block, largest);
  __syncthreads();
  if (threadIdx.x == 0) atomicMax(&slab.job.largest[slab.head_index()], of_block);
}

extern "C" __global__ __launch_bounds__(kQuantizeThreads) void foveal_round_operands(
    const __grid_constant__ QuantizeParams params) {
  const Slab slab = Slab::in_reverse(params);
  wait_for_earlier_kernels();
  params.encoded ? decode_slab(slab) : round_slab(slab);
}

}  // namespace foveal::gpu
