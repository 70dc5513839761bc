// The instructions that all kernels use, on NVIDIA's GPUs. amd.cuh has the same for AMD's.
#pragma once

#include "core/basics.h"

#define FOVEAL_DEVICE __device__ __forceinline__

namespace foveal::gpu {

// From Hopper on, programmatic dependent launch starts a kernel while the previous one still runs.

FOVEAL_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// It starts once all blocks have called this, where an SM has room.
FOVEAL_DEVICE void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// A kernel calls this before it touches global memory, so only its prologue overlaps the previous
/// one. PassParams::late_heads is the exception.
FOVEAL_DEVICE void wait_for_earlier_kernels() {
  wait_for_previous_kernel();
  admit_next_kernel();
}

FOVEAL_DEVICE int sm_index() {
  int index;
  asm volatile("mov.u32 %0, %%smid;" : "=r"(index));
  return index;
}

FOVEAL_DEVICE float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

FOVEAL_DEVICE float fast_log2(float x) {
  float y;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

FOVEAL_DEVICE float fast_tanh(float x) {
  float y;
  asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

FOVEAL_DEVICE float fast_reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

}  // namespace foveal::gpu
