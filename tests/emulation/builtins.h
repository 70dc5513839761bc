// What Clang builds in for AMD's GPUs, on the emulated machine. It precedes each kernel's source.
#pragma once
#pragma clang system_header

#include "machine.h"

#define FOVEAL_DEVICE inline
#define __global__ __attribute__((visibility("default")))
#define __shared__ __attribute__((section("shared"))) static
#define __launch_bounds__(...)

extern "C" int printf(const char*, ...);
extern "C" __attribute__((weak)) char __start_shared[], __stop_shared[];

extern "C" __global__ void spoil_shared_memory() {
  __builtin_memset(__start_shared, 0xff, __stop_shared - __start_shared);
}

#define __builtin_amdgcn_workitem_id_x() emulation::place().thread
#define __builtin_amdgcn_workgroup_id_x() emulation::place().block
#define __builtin_amdgcn_workgroup_size_x() emulation::place().threads
#define __builtin_amdgcn_grid_size_x() (emulation::place().threads * emulation::place().blocks)
#define __builtin_amdgcn_exp2f __builtin_exp2f
#define __builtin_amdgcn_logf __builtin_log2f
#define __builtin_amdgcn_rcpf(x) (1.0F / (x))
#define __builtin_amdgcn_fence(order, scope)
#define __builtin_amdgcn_s_barrier emulation::barrier
#define __builtin_amdgcn_ballot_w64 emulation::ballot
#define __builtin_amdgcn_ds_bpermute(address, value) emulation::read_lane(value, (address) / 4)
#define __builtin_amdgcn_mfma_f32_16x16x16f16 emulation::mfma_of
#define __builtin_amdgcn_mfma_f32_16x16x16bf16_1k emulation::mfma_of
#define __builtin_amdgcn_mfma_f32_16x16x4f32 emulation::mfma_of

#define __hip_atomic_load(source, order, scope) (*(source))
#define __hip_atomic_exchange(target, value, order, scope) __atomic_exchange_n(target, value, order)
#define __hip_atomic_fetch_add(target, value, order, scope) __atomic_fetch_add(target, value, order)
#define __hip_atomic_fetch_or(target, value, order, scope) __atomic_fetch_or(target, value, order)
#define __hip_atomic_fetch_max(target, value, order, scope) __atomic_fetch_max(target, value, order)
#define __hip_atomic_fetch_min(target, value, order, scope) __atomic_fetch_min(target, value, order)
#define __hip_atomic_compare_exchange_strong(target, expected, value, success, failure, scope) \
  __atomic_compare_exchange_n(target, expected, value, false, success, failure)

namespace emulation {

#ifdef __gfx90a__  // Its 16-bit MFMA takes subnormal numbers for zeros.
inline float widened(_Float16 x) { return __builtin_fabsf(x) < 0x1p-14F ? 0.0F : x; }
#else
inline float widened(_Float16 x) { return x; }
#endif
inline float widened(short bfloat16) { return __builtin_bit_cast(float, bfloat16 * 0x10000); }

template <class Halves, class Floats>
Floats mfma_of(Halves a, Halves b, Floats c, int, int, int) {
  const float wide_a[]{widened(a[0]), widened(a[1]), widened(a[2]), widened(a[3])};
  const float wide_b[]{widened(b[0]), widened(b[1]), widened(b[2]), widened(b[3])};
  float d[]{c[0], c[1], c[2], c[3]};
  mfma(wide_a, wide_b, d);
  return Floats{d[0], d[1], d[2], d[3]};
}

/// V_MFMA_F32_16X16X4F32: A[i][k] is in lane 16 * k + i, B[k][j] in lane 16 * k + j, and D as
/// above.
template <class Floats>
Floats mfma_of(float a, float b, Floats c, int, int, int) {
  const float wide_a[4]{a};
  const float wide_b[4]{b};
  float d[]{c[0], c[1], c[2], c[3]};
  mfma(wide_a, wide_b, d);
  return Floats{d[0], d[1], d[2], d[3]};
}

}  // namespace emulation
