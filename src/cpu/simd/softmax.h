// The element-wise steps on a panel of scores. cpu/steps.h says what each does.
#pragma once

#include "cpu/simd/vector.h"
#include "cpu/steps.h"

namespace foveal::cpu::FOVEAL_ISA {

template <class Real>
constexpr int kPanelVectors = kLanes / kWidth<Real>;

template <class Real>
void dot_lanes(const Real* a, const Real* b, int depth, Real* dots) {
  Vector<Real> sums[kPanelVectors<Real>] = {};
  for (int step = 0; step < depth; ++step, a += kLanes, b += kLanes) {
    for (int v = 0; v < kPanelVectors<Real>; ++v) {
      sums[v] += load(a + v * kWidth<Real>) * load(b + v * kWidth<Real>);
    }
  }
  for (int v = 0; v < kPanelVectors<Real>; ++v) store(dots + v * kWidth<Real>, sums[v]);
}

template <class Real>
void hide(Real* __restrict scores, int first_key, int end_key, const int* begin, const int* end) {
  for (int key = first_key; key < end_key; ++key, scores += kLanes) {
    for (int lane = 0; lane < kLanes; ++lane) {
      // One unsigned comparison tests both ends.
      const bool visible =
          static_cast<unsigned>(key - begin[lane]) < static_cast<unsigned>(end[lane] - begin[lane]);
      const Real score = scores[lane];
      scores[lane] = visible ? score : -kInfinity<Real>;
    }
  }
}

inline void mark_lanes(const std::uint8_t* booleans, std::int64_t stride, int keys,
                       std::uint32_t lanes, std::uint32_t* __restrict seen_by) {
  const auto mark = [&](std::int64_t step) {
    for (int key = 0; key < keys; ++key) seen_by[key] |= booleans[key * step] != 0 ? lanes : 0;
  };
  stride == 1 ? mark(1) : mark(stride);  // Only the first is vectorised.
}

template <class Real>
void hide_lanes(Real* __restrict scores, int keys, const std::uint32_t* seen_by) {
  std::uint32_t bits[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) bits[lane] = 1U << lane;
  for (int key = 0; key < keys; ++key, scores += kLanes) {
    for (int lane = 0; lane < kLanes; ++lane) {
      const Real score = scores[lane];
      scores[lane] = (seen_by[key] & bits[lane]) != 0 ? score : -kInfinity<Real>;
    }
  }
}

template <class Real>
void raise_to_visible(const Real* dots, const Real* logits, int keys, Real* max) {
  for (int lane = 0; lane < kLanes; lane += kWidth<Real>) {
    Vector<Real> top = load(max + lane);
    for (int at = lane; at < keys * kLanes; at += kLanes) {
      top = load(logits + at) == -kInfinity<Real> ? top : larger(load(dots + at), top);
    }
    store(max + lane, top);
  }
}

template <class Real>
void softmax(Real* scores, int keys, Real* max, Real* sum, Real* decay) {
  Real* const end = scores + keys * kLanes;
  Vector<Real> tops[kPanelVectors<Real>];
  for (int v = 0; v < kPanelVectors<Real>; ++v) tops[v] = load(max + v * kWidth<Real>);
  for (const Real* row = scores; row != end; row += kLanes) {
    for (int v = 0; v < kPanelVectors<Real>; ++v) {
      tops[v] = larger(load(row + v * kWidth<Real>), tops[v]);
    }
  }

  for (int v = 0; v < kPanelVectors<Real>; ++v) {
    const int lane = v * kWidth<Real>;
    // A lane that has seen no key yet must not compute -inf - -inf.
    const Vector<Real> shift = tops[v] == -kInfinity<Real> ? Vector<Real>{} : tops[v];
    Vector<Real> total{};
    for (Real* row = scores; row != end; row += kLanes) {
      const Vector<Real> weight = exponential<Real>(load(row + lane) - shift);
      store(row + lane, weight);
      total += weight;
    }
    const Vector<Real> factor = exponential<Real>(load(max + lane) - shift);
    store(decay + lane, factor);
    store(sum + lane, load(sum + lane) * factor + total);
    store(max + lane, tops[v]);
  }
}

template <class Real>
void softmax_gradient(Real* scores, Real* gradients, int keys, const Real* lse, const Real* delta) {
  for (int lane = 0; lane < kLanes; lane += kWidth<Real>) {
    const Vector<Real> shift = load(lse + lane);
    const Vector<Real> mean = load(delta + lane);
    for (int at = lane; at < keys * kLanes; at += kLanes) {
      const Vector<Real> probability = exponential<Real>(load(scores + at) - shift);
      store(scores + at, probability);
      store(gradients + at, probability * (load(gradients + at) - mean));
    }
  }
}

}  // namespace foveal::cpu::FOVEAL_ISA
