// Tensors from Python, in two forms.
//
// A framework's tensor is read in place, through DLPack's C exchange API. A plain tuple (address,
// dtype, device, shape, strides) describes a traced one, which has no memory.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>

#include "foveal/tensor.h"

namespace foveal::bindings {

/// A tuple numbers its device -1 for the CPU, from 0 for CUDA and from here for ROCm.
constexpr int kFirstRocmDevice = 1 << 16;

inline void* pointer_to(std::uintptr_t address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

/// None is a tensor that was not given. A rank above Tensor::kMaxRank is kept, for validate() to
/// refuse by name. Raises BufferError for a dtype, a device or a layout that Tensor cannot express.
Tensor tensor_from(nanobind::handle value);

}  // namespace foveal::bindings
