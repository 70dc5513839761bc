// Compiled once per instruction set, with FOVEAL_ISA naming it.
//
// Code in this directory calls no inline function or template from outside its own namespace, the
// standard library's included. The linker keeps one copy of each, and might hand the AVX-512 copy
// to callers on any processor. A flattened function may, as it leaves no copy.
#include "cpu/steps.h"

#include "cpu/simd/gemm.h"
#include "cpu/simd/rows.h"
#include "cpu/simd/scores.h"
#include "cpu/simd/softmax.h"

#define FOVEAL_QUOTE(text) #text
#define FOVEAL_NAME_OF(macro) FOVEAL_QUOTE(macro)

namespace foveal::cpu::FOVEAL_ISA {

template <class Real>
constexpr Steps<Real> kSteps{
    .native = kCodec<Native<Real>>,
    .single = kCodec<Native<Real, float>>,
    .add_row = add_row<Real>,
    .transpose = transpose<Real>,
    .multiply = multiply<Real>,
    .dot_lanes = dot_lanes<Real>,
    .to_logits = to_logits<Real>,
    .through_cap = through_cap<Real>,
    .drop = drop<Real>,
    .hide = hide<Real>,
    .mark_lanes = mark_lanes,
    .hide_lanes = hide_lanes<Real>,
    .raise_to_visible = raise_to_visible<Real>,
    .softmax = softmax<Real>,
    .softmax_gradient = softmax_gradient<Real>,
};

// Constant, so that none of this file's code runs while the library loads.
constinit const InstructionSet kInstructionSet{
    .name = FOVEAL_NAME_OF(FOVEAL_ISA),
    .float32 = kSteps<float>,
    .float64 = kSteps<double>,
    .float16 = kCodec<Float16>,
    .bfloat16 = kCodec<BFloat16>,
};

}  // namespace foveal::cpu::FOVEAL_ISA
