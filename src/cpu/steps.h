// The arithmetic of the CPU kernels, as tables of functions: one table per instruction set.
//
// simd/ includes this file, so it must define no function. See simd/steps.cpp.
#pragma once

#include <cstdint>

namespace foveal {
class Dropout;
}

namespace foveal::cpu {

/// A panel is a matrix with this many columns, or lanes: one per query. With queries side by side
/// in a vector, softmax never reduces across one, and keys can start and end at any row.
constexpr int kLanes = 32;

/// Rows in scratch memory are padded to a multiple of this, a whole number of any set's vectors.
constexpr int kRowPadding = 16;

template <class Real>
struct Matrix {
  Real* data;
  int pitch;  ///< Elements from one row to the next.
};

/// c[rows, columns] = a[rows, depth] * b[depth, columns], where `columns` is rounded up to whole
/// vectors.
template <class Real>
struct Gemm {
  const Real* a;
  int a_row_stride;
  int a_depth_stride;
  Matrix<Real> b;
  Matrix<Real> c;
  int rows;
  int columns;
  int depth;
  bool accumulate = false;      ///< Add to what c holds...
  const Real* decay = nullptr;  ///< ...after multiplying its columns by these, if given.
};

/// Moves one row of `count` elements, times `factor`, between a tensor and scratch memory.
template <class Real>
struct RowCodec {
  int element_bytes;
  void (*load)(const void* from, std::int64_t stride, int count, Real factor, Real* to);
  void (*store)(const Real* from, int count, Real factor, void* to, std::int64_t stride);
};

/// The score options of one panel. Those that are off are 0 or null.
template <class Real>
struct ScoreTerms {
  Real softcap;
  Real* capped;         ///< A panel that receives each tanh.
  const Real* bias;     ///< A panel.
  const Real* slopes;   ///< ALiBi's, of each lane,
  const int* own_keys;  ///< and the key at that lane's position.
  int first_key;
  int key_stride;
};

/// Sets the bits `lanes` in the element of `seen_by` of each key whose boolean is not 0.
using MarkLanes = void(const std::uint8_t* booleans, std::int64_t stride, int keys,
                       std::uint32_t lanes, std::uint32_t* seen_by);

template <class Real>
struct Steps {
  RowCodec<Real> native;  ///< For tensors of Real.
  RowCodec<Real> single;  ///< For tensors of float32.
  void (*add_row)(const Real* from, int count, Real* to, std::int64_t stride);

  /// `rows` and `columns` are those of `from`, and are rounded up to multiples of 4.
  void (*transpose)(Matrix<Real> from, int rows, int columns, Matrix<Real> to);
  void (*multiply)(const Gemm<Real>& gemm);

  /// The dot product of two panels, lane by lane, rounded exactly as `multiply` would.
  void (*dot_lanes)(const Real* a, const Real* b, int depth, Real* dots);

  /// Turns scaled dot products into logits, by core/score_function.h.
  void (*to_logits)(Real* scores, int keys, const ScoreTerms<Real>& terms);

  /// Takes the logits' gradients back through a softcap. `capped` is as to_logits() left it.
  void (*through_cap)(Real* gradients, int keys, const Real* capped);

  /// Zeroes the values that `rule` drops, and multiplies the others by its gain.
  void (*drop)(Real* values, int keys, const Dropout& rule, const std::uint32_t* query_words,
               const std::uint32_t* key_words);

  /// Sets to -inf the scores outside each lane's [begin, end). The panel's rows are the keys
  /// [first_key, end_key).
  void (*hide)(Real* scores, int first_key, int end_key, const int* begin, const int* end);

  MarkLanes* mark_lanes;

  /// Sets to -inf the scores of the lanes whose bit is clear in their key's element of `seen_by`.
  void (*hide_lanes)(Real* scores, int keys, const std::uint32_t* seen_by);

  /// Raises each lane's `max` to its largest of `dots`, among those whose logit is not -inf.
  void (*raise_to_visible)(const Real* dots, const Real* logits, int keys, Real* max);

  /// One step of the online softmax. Turns scores into weights relative to the updated `max`, adds
  /// them to `sum`, and gives the `decay` that brings earlier weights to the same maximum.
  void (*softmax)(Real* scores, int keys, Real* max, Real* sum, Real* decay);

  /// Turns scores into probabilities p, and `gradients` from dL/dp into dL/dscore.
  void (*softmax_gradient)(Real* scores, Real* gradients, int keys, const Real* lse,
                           const Real* delta);
};

struct InstructionSet {
  const char* name;
  Steps<float> float32;
  Steps<double> float64;
  RowCodec<float> float16;
  RowCodec<float> bfloat16;
};

namespace portable {
extern const InstructionSet kInstructionSet;
}
namespace avx2 {
extern const InstructionSet kInstructionSet;
}
namespace avx512 {
extern const InstructionSet kInstructionSet;
}

}  // namespace foveal::cpu
