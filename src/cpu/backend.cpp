#include "cpu/backend.h"

#include "cpu/fp8.h"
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
      .forward_workspace_bytes = quantized_bytes,
      .backward_workspace_bytes =
          [](const Call& call) { return quantized_bytes(call) + backward_workspace_bytes(call); },
      .forward =
          [](const Call& call, const ForwardBuffers& buffers, const Resources& resources) {
            Resources rest = resources;
            const Call on_copies = quantized(*fastest, call, rest);
            forward(*fastest, on_copies, buffers, rest);
          },
      .backward =
          [](const Call& call, const BackwardBuffers& buffers, const Resources& resources) {
            Resources rest = resources;
            const Call on_copies = quantized(*fastest, call, rest);
            backward(*fastest, on_copies, buffers, rest);
          },
  };
  return kKernels;
}

}  // namespace foveal::cpu
