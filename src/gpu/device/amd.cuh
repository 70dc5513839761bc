// The part of CUDA C++ that the shared kernels use, on AMD's GPUs, from Clang's built-ins alone.
//
// A *warp* here is either half of a 64-lane wave, and no function below reads from the other half.
// The names are in Foveal's namespace, where they hide those that hipRTC declares.
#pragma once

#include "core/basics.h"

#ifdef __HIP__
#undef __global__
#undef __shared__
#undef __launch_bounds__
#undef __grid_constant__
#define __global__ __attribute__((global))
#define __shared__ __attribute__((shared))
#define __launch_bounds__(threads, ...) __attribute__((amdgpu_flat_work_group_size(1, threads)))
#define __grid_constant__
#define FOVEAL_DEVICE __attribute__((device, always_inline)) inline

extern "C" __attribute__((device)) int printf(const char*, ...);
#endif

namespace foveal::gpu {

// clang-format off
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(16) int4 { int x, y, z, w; };
struct alignas(8) uint2 { u32 x, y; };
struct alignas(16) uint4 { u32 x, y, z, w; };
// clang-format on

/// Grids and blocks have one axis.
struct Axis {
  u32 x;
};
#undef threadIdx
#undef blockIdx
#undef gridDim
#define threadIdx (Axis{__builtin_amdgcn_workitem_id_x()})
#define blockIdx (Axis{__builtin_amdgcn_workgroup_id_x()})
#define gridDim (Axis{__builtin_amdgcn_grid_size_x() / __builtin_amdgcn_workgroup_size_x()})

FOVEAL_DEVICE int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
FOVEAL_DEVICE u32 __float_as_uint(float x) { return __builtin_bit_cast(u32, x); }
FOVEAL_DEVICE float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
FOVEAL_DEVICE float __uint_as_float(u32 x) { return __builtin_bit_cast(float, x); }
FOVEAL_DEVICE int __ffs(int x) { return __builtin_ffs(x); }
FOVEAL_DEVICE int __popc(u32 x) { return __builtin_popcount(x); }
FOVEAL_DEVICE float fabsf(float x) { return __builtin_fabsf(x); }
FOVEAL_DEVICE float fmaxf(float a, float b) { return __builtin_fmaxf(a, b); }
FOVEAL_DEVICE float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }

FOVEAL_DEVICE float fast_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
FOVEAL_DEVICE float fast_log2(float x) { return __builtin_amdgcn_logf(x); }
FOVEAL_DEVICE float fast_reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }

/// Near 0 the closed form would cancel, so Taylor's series stands in.
FOVEAL_DEVICE float fast_tanh(float x) {
  const float square = x * x;
  const float series = fmaf(fmaf(square, 2.0F / 15, -1.0F / 3) * square, x, x);
  const float closed = 1 - 2 * fast_reciprocal(fast_exp2(x * 2.8853900817779268F) + 1);
  return square < 1.0F / 64 ? series : closed;
}

FOVEAL_DEVICE u32 to_float16(float x) {
  return __builtin_bit_cast(unsigned short, static_cast<_Float16>(x));
}

FOVEAL_DEVICE float from_float16(u32 bits) {
  return __builtin_bit_cast(_Float16, static_cast<unsigned short>(bits));
}

/// To nearest, and ties to even.
FOVEAL_DEVICE u32 to_bfloat16(float x) {
  const u32 bits = __float_as_uint(x);
  return __builtin_isnan(x) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

/// Kernels of a stream never overlap.
FOVEAL_DEVICE void wait_for_earlier_kernels() {}

/// Compute units have no consecutive numbers, so none can be reserved by number.
FOVEAL_DEVICE int sm_index() { return 0; }

FOVEAL_DEVICE void __threadfence() { __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "agent"); }

FOVEAL_DEVICE void __syncthreads() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

template <class T>
FOVEAL_DEVICE T __ldg(const T* source) {
  return *source;
}

template <class T>
FOVEAL_DEVICE T __ldcg(const T* source) {
  return __hip_atomic_load(source, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

template <class T>
FOVEAL_DEVICE T atomicAdd(T* target, T value) {
  return __hip_atomic_fetch_add(target, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

template <class T>
FOVEAL_DEVICE T atomicMax(T* target, T value) {
  return __hip_atomic_fetch_max(target, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

template <class T>
FOVEAL_DEVICE T atomicMin(T* target, T value) {
  return __hip_atomic_fetch_min(target, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

FOVEAL_DEVICE u32 atomicOr(u32* target, u32 value) {
  return __hip_atomic_fetch_or(target, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

FOVEAL_DEVICE int atomicExch(int* target, int value) {
  return __hip_atomic_exchange(target, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

FOVEAL_DEVICE int atomicCAS(int* target, int expected, int value) {
  __hip_atomic_compare_exchange_strong(target, &expected, value, __ATOMIC_RELAXED, __ATOMIC_RELAXED,
                                       __HIP_MEMORY_SCOPE_AGENT);
  return expected;
}

/// The value that `lane` of the whole wave holds.
template <class T>
FOVEAL_DEVICE T from_wave_lane(T value, u32 lane) {
  const int address = static_cast<int>(lane % 64 * 4);
  return __builtin_bit_cast(T,
                            __builtin_amdgcn_ds_bpermute(address, __builtin_bit_cast(int, value)));
}

template <class T>
FOVEAL_DEVICE T __shfl_sync(u32, T value, int lane) {
  return from_wave_lane(value, (threadIdx.x & 32) | (lane & 31));
}

template <class T>
FOVEAL_DEVICE T __shfl_xor_sync(u32, T value, int bits) {
  return from_wave_lane(value, threadIdx.x ^ bits);
}

template <class T>
FOVEAL_DEVICE T __shfl_up_sync(u32, T value, u32 distance) {
  return from_wave_lane(value, threadIdx.x - (threadIdx.x % 32 < distance ? 0 : distance));
}

FOVEAL_DEVICE u32 __ballot_sync(u32, bool vote) {
  return static_cast<u32>(__builtin_amdgcn_ballot_w64(vote) >> (threadIdx.x & 32));
}

FOVEAL_DEVICE int __reduce_max_sync(u32 lanes, int x) {
  for (int bit = 1; bit < 32; bit *= 2) x = greater(x, __shfl_xor_sync(lanes, x, bit));
  return x;
}

FOVEAL_DEVICE int __reduce_min_sync(u32 lanes, int x) { return ~__reduce_max_sync(lanes, ~x); }

}  // namespace foveal::gpu
