// The score options on a panel. cpu/steps.h says what each step does.
#pragma once

#include "core/scores.h"
#include "cpu/simd/vector.h"
#include "cpu/steps.h"

namespace foveal::cpu::FOVEAL_ISA {

template <class Real>
void cap(Real* scores, int keys, Real limit, Real* derivatives) {
  const Real inverse = 1 / limit;
  for (int at = 0; at < keys * kLanes; at += kWidth<Real>) {
    const Vector<Real> share = hyperbolic_tangent<Real>(load(scores + at) * inverse);
    store(scores + at, share * limit);
    store(derivatives + at, 1 - share * share);
  }
}

template <class Real>
void scale_by(Real* values, int keys, const Real* factors) {
  for (int at = 0; at < keys * kLanes; at += kWidth<Real>) {
    store(values + at, load(values + at) * load(factors + at));
  }
}

template <class Real>
void penalise(Real* __restrict scores, int keys, int first_key, int key_step, const int* own_keys,
              const Real* slopes) {
  for (int row = 0; row < keys; ++row, scores += kLanes) {
    const int key = first_key + row * key_step;
    for (int lane = 0; lane < kLanes; ++lane) {
      // Unsigned, since a stale lane's difference may overflow.
      const auto ahead = static_cast<int>(static_cast<u32>(key) - static_cast<u32>(own_keys[lane]));
      const auto distance = static_cast<Real>(ahead);
      scores[lane] -= slopes[lane] * larger(distance, -distance);
    }
  }
}

/// Flattened, so that it leaves the linker no copy of Dropout's functions.
template <class Real>
[[gnu::flatten]] void drop(Real* __restrict values, int keys, const Dropout& rule,
                           const u32* query_words, const u32* key_words) {
  const auto gain = static_cast<Real>(rule.gain());
  for (int key = 0; key < keys; ++key, values += kLanes) {
    for (int lane = 0; lane < kLanes; ++lane) {
      const Real kept = values[lane] * gain;
      values[lane] = rule.keeps(query_words[lane], key_words[key]) ? kept : 0;
    }
  }
}

}  // namespace foveal::cpu::FOVEAL_ISA
