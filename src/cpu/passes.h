// The two passes, on an instruction set of the caller's choice.
#pragma once

#include <cstddef>
#include <vector>

#include "core/call.h"
#include "cpu/steps.h"

namespace foveal::cpu {

/// Those that this processor can run, fastest first.
std::vector<const InstructionSet*> supported_instruction_sets();

std::size_t backward_workspace_bytes(const Call& call);

void forward(const InstructionSet& isa, const Call& call, const ForwardBuffers& buffers,
             const Resources& resources);
void backward(const InstructionSet& isa, const Call& call, const BackwardBuffers& buffers,
              const Resources& resources);

}  // namespace foveal::cpu
