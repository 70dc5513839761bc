// Exact, fused attention. docs/attention.md defines every option.
//
// Nothing here allocates device memory or waits for a device: the caller supplies results,
// workspace and a stream. A bad argument throws std::invalid_argument before any work starts, and a
// missing or failing driver or compiler throws std::runtime_error. All functions are thread-safe.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "foveal/tensor.h"

namespace foveal {

/// Where the documents lie among the queries, or among the keys. Each array is int32 or int64.
struct Documents {
  Tensor cu_seqlens;   ///< Packed only: [N+1] ascending offsets. Rows before the first are padding.
  Tensor seqlens;      ///< Real lengths: [N] beside cu_seqlens, or [B] for a batch.
  Tensor segment_ids;  ///< In place of those two: [T] or [B,S]; 0 is padding, so count from 1.
};

/// Which tokens line up where a document's query and key counts differ.
enum class Align : std::uint8_t { end, start };

/// Which keys of its own document a query sees.
struct Visibility {
  bool causal = false;
  std::int64_t window_left = -1;   ///< Inclusive; -1 is unbounded.
  std::int64_t window_right = -1;  ///< Inclusive; -1 is unbounded.
  std::optional<std::int64_t> chunk;
  std::int64_t keep_first = 0;
  Align align = Align::end;
};

/// Hides more pairs: by spans of one or both sides, or else by booleans. A span is a half-open
/// range of the other side's storage rows, int32 or int64. Any values are safe, and any strides do.
struct Mask {
  Tensor query_spans{};  ///< [B,Sq,n,2] or packed [Tq,n,2], n 1 or 2: a query sees only these keys.
  Tensor key_spans{};    ///< [B,Sk,2] or packed [Tk,2]: only these queries see the key.
  Tensor booleans{};     ///< Broadcasts as the bias does. True is visible.
};

/// Each query sees only the blocks of keys that its list names. Index n is the keys from
/// n * key_block on, counted from the first key of the query's document. An index that is negative
/// or past the document's end names nothing. A list must not name a key twice: a CPU throws, and on
/// a GPU the results that the query adds to are unspecified. Any values are safe, and any strides
/// do.
struct Selection {
  /// [B, ceil(Sq / query_block), G, K], or packed without B. int32 or int64. G is 1 or Hkv.
  Tensor indices{};
  std::int64_t key_block = 1;    ///< A power of two up to 128.
  std::int64_t query_block = 1;  ///< Likewise. That many consecutive storage rows share a list.
};

enum class Backend : std::uint8_t { automatic, cpu, hopper, portable };

/// The inputs of one attention call. "Statistics dtype" below is float64 for float64 input and
/// float32 otherwise. Beside e4m3 input, "q's dtype" is bfloat16.
struct Problem {
  Tensor q;  ///< [B,Sq,H,D], or packed [Tq,H,D].
  Tensor k;  ///< [B,Sk,Hkv,D], or packed.
  Tensor v;  ///< [B,Sk,Hkv,Dv], or packed. Optional: see value_dim.
  Documents query_documents;
  Documents key_documents;
  Visibility visibility;
  std::optional<double> scale;  ///< D^-0.5 if not given.
  std::optional<double> softcap;
  /// Optional: broadcasts to [B,H,Sq,Sk], or packed [H,Tq,Tk]. q's dtype or float32; any strides.
  Tensor bias;
  Tensor alibi;        ///< Optional: [H] slopes, contiguous, statistics dtype.
  Tensor sink;         ///< Optional: [H], contiguous, statistics dtype.
  double dropout = 0;  ///< backward() needs the seeds and offsets that forward() had.
  std::uint64_t seed = 0;
  Tensor device_seed;  ///< Optional: an int64 scalar on q's device, which kernels add to seed.
  std::int64_t batch_offset = 0;  ///< Of the first batch row, in the unsharded problem.
  std::int64_t head_offset = 0;   ///< Of the first query head, likewise.
  Tensor device_offsets;          ///< Optional: [2] int64 on q's device, added to those two.
  bool deterministic = false;     ///< Make gradients bitwise repeatable. The forward always is.
  Backend backend = Backend::automatic;
  bool fp8 = false;  ///< Quantise q, k and v to e4m3, unless they are that already.
  /// With e4m3 input, and only then: what its values are multiplied by. float32, of shape [] or one
  /// per head of the operand. dq, dk and dv are the gradients of the scaled values.
  /// For MX input, all three are float8_e8m0fnu instead, with one scale for each 32 columns of
  /// every row and head.
  Tensor q_scale{}, k_scale{}, v_scale{};
  /// Results::max_logit is the largest visible scale * dot(q, k), before softcap, bias and ALiBi.
  bool raw_max_logit = false;
  Mask mask{};
  /// Without v, and only then: the values are this many first columns of k, by default all. They
  /// have k's scale, and their gradient is added to dk.
  std::optional<std::int64_t> value_dim{};
  /// Implies `deterministic`. A document's results have the same bits whatever else the call holds.
  /// A query's out and lse are the same in training, chunked prefill and decoding. Refuses dropout,
  /// and fp8 without block scales.
  bool invariant = false;
  /// backward() removes the error that dq and dk get from the rounding of out, which keys and
  /// values with a large common part magnify. It takes longer. forward() ignores it.
  bool precise = false;
  Selection select{};
};

/// What forward() writes and backward() reads.
struct Results {
  Tensor out;        ///< q's shape with Dv last, q's dtype.
  Tensor lse;        ///< q's shape without the last axis, statistics dtype.
  Tensor max_logit;  ///< Optional: [H], contiguous, statistics dtype. backward() ignores it.
};

/// Each gradient has the shape and dtype of the tensor that it belongs to.
struct Gradients {
  Tensor dout;   ///< Read.
  Tensor dlse;   ///< Read; optional.
  Tensor dq;     ///< Written.
  Tensor dk;     ///< Written.
  Tensor dv;     ///< Written; only beside v.
  Tensor dsink;  ///< Written; optional, and only beside a sink.
  Tensor dbias;  ///< Written; optional, and only beside a bias.
};

/// What a call may use.
struct Resources {
  void* workspace = nullptr;  ///< On q's device, aligned to 16 bytes; its contents do not matter.
  std::size_t workspace_bytes = 0;
  void* stream = nullptr;  ///< The CUDA or HIP stream.
  int threads = 0;         ///< CPU threads; 0 is OpenMP's default.
};

/// Checks shapes, dtypes, devices and options. Reads no data pointer or stride.
void validate(const Problem& problem);

/// Whether kernels can use the view in place as q, k, v, out or a gradient of those. On a CPU they
/// always can. A GPU needs a contiguous last axis, and its length, the other strides and the
/// address to be multiples of 8 elements.
[[nodiscard]] bool addressable(const Tensor& tensor);

/// Workspace sizes follow from shapes, dtypes, options and the GPU model alone.
[[nodiscard]] std::size_t forward_workspace_bytes(const Problem& problem);
[[nodiscard]] std::size_t backward_workspace_bytes(const Problem& problem);

/// Both write every element of every result that is given.
void forward(const Problem& problem, const Results& results, const Resources& resources);
void backward(const Problem& problem, const Results& results, const Gradients& gradients,
              const Resources& resources);

}  // namespace foveal
