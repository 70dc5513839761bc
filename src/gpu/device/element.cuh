// The variant's 16-bit type. Kernels handle it only in pairs, the first in the low half of a word.
#pragma once

#include "gpu/device/device.cuh"

#if FOVEAL_FLOAT16
#define FOVEAL_ELEMENT "f16"
#else
#define FOVEAL_ELEMENT "bf16"
#endif

namespace foveal::gpu {

using Element = unsigned short;

#ifdef FOVEAL_AMD

FOVEAL_DEVICE u32 pack(float first, float second) {
  const auto rounded = FOVEAL_FLOAT16 ? to_float16 : to_bfloat16;
  return rounded(first) | rounded(second) << 16;
}

FOVEAL_DEVICE float2 unpack(u32 pair) {
  if (FOVEAL_FLOAT16) return {from_float16(pair), from_float16(pair >> 16)};
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000U)};
}

FOVEAL_DEVICE void store_if(bool wanted, Element* target, uint4 pairs) {
  if (wanted) *reinterpret_cast<uint4*>(target) = pairs;
}

#else

FOVEAL_DEVICE u32 pack(float first, float second) {
  u32 pair;
  asm("cvt.rn." FOVEAL_ELEMENT "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

FOVEAL_DEVICE float2 unpack(u32 pair) {
#if FOVEAL_FLOAT16
  float2 values;
  asm("{ .reg .f16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; }"
      : "=f"(values.x), "=f"(values.y)
      : "r"(pair));
  return values;
#else
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000U)};
#endif
}

/// Eight elements. Unlike a branch, the condition does not hold back the loads that feed the store.
FOVEAL_DEVICE void store_if(bool wanted, Element* target, uint4 pairs) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %5, 0; @p st.global.v4.b32 [%0], {%1, %2, %3, %4}; }" ::"l"(
          target),
      "r"(pairs.x), "r"(pairs.y), "r"(pairs.z), "r"(pairs.w), "r"(wanted ? 1 : 0));
}

#endif

/// One element of an array of the variant's type, or of fp32.
FOVEAL_DEVICE void store_value(void* array, i64 index, bool float32, float value) {
  if (float32) {
    static_cast<float*>(array)[index] = value;
  } else {
    static_cast<Element*>(array)[index] = static_cast<Element>(pack(value, 0));
  }
}

/// sum + the dot product of two pairs.
FOVEAL_DEVICE float add_dot(float sum, u32 a, u32 b) {
  const float2 x = unpack(a);
  const float2 y = unpack(b);
  return fmaf(x.y, y.y, fmaf(x.x, y.x, sum));
}

/// The same for four pairs of each.
FOVEAL_DEVICE float add_dots(float sum, uint4 a, uint4 b) {
  return add_dot(add_dot(add_dot(add_dot(sum, a.x, b.x), a.y, b.y), a.z, b.z), a.w, b.w);
}

}  // namespace foveal::gpu
