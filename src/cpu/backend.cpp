#include "cpu/backend.h"

#include "cpu/mask/selection.h"
#include "cpu/passes.h"

namespace foveal::cpu {
namespace {

template <auto pass, class Buffers>
void run(const Call& call, const Buffers& buffers, const Resources& resources) {
  static const InstructionSet* const fastest = supported_instruction_sets().front();
  Resources rest = resources;
  const Call on_copies = quantized(*fastest, call, rest);
  pass(*fastest, on_copies, buffers, rest);
}

}  // namespace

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

void check_lists(const Call& call, int threads) { check_lists(call, Plan(call), threads); }

const Kernels& kernels() {
  static constexpr Kernels kKernels{
      .forward_workspace_bytes = quantized_bytes,
      .backward_workspace_bytes =
          [](const Call& call) { return quantized_bytes(call) + backward_workspace_bytes(call); },
      .forward = run<forward>,
      .backward = run<backward>,
  };
  return kKernels;
}

}  // namespace foveal::cpu
