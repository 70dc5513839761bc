#include "cpu/backend.h"

#include "cpu/passes.h"

namespace foveal::cpu {

std::vector<const InstructionSet*> supported_instruction_sets() {
  std::vector<const InstructionSet*> sets;
#ifdef FOVEAL_X86_BUILDS
  // The features that CMakeLists.txt turns on for each set.
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      sets.push_back(&avx512::kInstructionSet);
    }
    sets.push_back(&avx2::kInstructionSet);
  }
#endif
  sets.push_back(&portable::kInstructionSet);
  return sets;
}

const Kernels& kernels() {
  static const InstructionSet* const fastest = supported_instruction_sets().front();
  static constexpr Kernels kKernels{
      .forward_workspace_bytes = [](const Call&) { return std::size_t{0}; },
      .backward_workspace_bytes = backward_workspace_bytes,
      .forward = [](const Call& call, const ForwardBuffers& buffers,
                    const Resources& resources) { forward(*fastest, call, buffers, resources); },
      .backward = [](const Call& call, const BackwardBuffers& buffers,
                     const Resources& resources) { backward(*fastest, call, buffers, resources); },
  };
  return kKernels;
}

}  // namespace foveal::cpu
