// Which programs exist, and their kernels once loaded on a device.
#pragma once

#include <map>
#include <string>

#include "foveal/tensor.h"
#include "gpu/compiler.h"
#include "gpu/schedule.h"
#include "gpu/stream.h"

namespace foveal::gpu {

struct PlanKernels {
  Function documents, work;
};

struct RowwiseKernels {
  Function statistics, round_dq, round_dk_dv, sink_gradient;
};

struct BiasRowKernels {
  Function spans, sums;
};

struct QuantizeKernels {
  Function mark, largest, round;
};

// Each compiles, or reads the cache, on its first use for a device.
const PlanKernels& plan_kernels(const Stream& stream);
const RowwiseKernels& rowwise_kernels(const Stream& stream, DType dtype);
const BiasRowKernels& bias_row_kernels(const Stream& stream, DType dtype);
const QuantizeKernels& quantize_kernels(const Stream& stream, DType dtype);
Function encode_kernel(const Stream& stream, DType dtype);
Function hopper_kernel(const Stream& stream, DType dtype, const hopper::Tiling& tiling,
                       Options options);
Function portable_kernel(const Stream& stream, DType dtype, const portable::Tiling& tiling,
                         Options options);

/// Every program that a call can need there, by a name such as "forward-128x128-bf16-softcap".
std::map<std::string, Program> all_programs(const Target& target);

}  // namespace foveal::gpu
