// Basics for all device code.
#pragma once

#include "core/basics.h"

#ifdef FOVEAL_AMD
#include "gpu/device/amd.cuh"
#else
#include "gpu/device/nvidia.cuh"
#endif

#define FOVEAL_UNROLL _Pragma("unroll")

namespace foveal::gpu {

constexpr u32 kAllLanes = 0xffffffffU;
constexpr float kLog2E = 1.4426950408889634F;
constexpr float kLn2 = 0.6931471805599453F;

/// The host gives every field of the variant as one of these.
struct Field {
  int value;

  template <class T>
  // NOLINTNEXTLINE(google-explicit-constructor)
  requires(!__is_class(T)) FOVEAL_DEVICE constexpr operator T() const {
    return static_cast<T>(value);
  }
};

FOVEAL_DEVICE float infinity() { return __int_as_float(0x7f800000); }
FOVEAL_DEVICE float not_a_number() { return __int_as_float(0x7fffffff); }

FOVEAL_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
FOVEAL_DEVICE int lane_index() { return static_cast<int>(threadIdx.x % 32); }

/// Tells the compiler that all lanes hold the same value, so that it may use uniform registers.
FOVEAL_DEVICE int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

/// Reductions over the lanes whose indices differ only in the bits [first, last).
FOVEAL_DEVICE float sum_over_lanes(float x, int first, int last) {
  for (int bit = first; bit < last; bit *= 2) x += __shfl_xor_sync(kAllLanes, x, bit);
  return x;
}

FOVEAL_DEVICE float max_over_lanes(float x, int first, int last) {
  for (int bit = first; bit < last; bit *= 2) x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, bit));
  return x;
}

/// Floats order like signed integers where positive, and against unsigned ones where negative.
FOVEAL_DEVICE void atomic_max(float* target, float value) {
  if (__float_as_int(value) >= 0) {
    atomicMax(reinterpret_cast<int*>(target), __float_as_int(value));
  } else {
    atomicMin(reinterpret_cast<u32*>(target), __float_as_uint(value));
  }
}

}  // namespace foveal::gpu
