// fp8 on a CPU: the ordinary passes run on copies of q, k and v that hold the quantised values.
#pragma once

#include <cstddef>

#include "core/call.h"
#include "cpu/steps.h"

namespace foveal::cpu {

/// Of the copies; 0 without fp8.
std::size_t quantized_bytes(const Call& call);

/// The call on the copies, which have the statistics dtype. They take the front of the workspace,
/// and `resources` keeps the rest.
Call quantized(const InstructionSet& isa, const Call& call, Resources& resources);

}  // namespace foveal::cpu
