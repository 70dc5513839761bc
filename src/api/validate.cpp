// The rules for a Problem's shapes, dtypes, devices and options.
#include <limits>

#include "api/checks.h"
#include "api/ring_step.h"
#include "api/visibility.h"
#include "core/fp8.h"
#include "core/view.h"
#include "foveal/attention.h"

namespace foveal {
namespace api {
namespace {

constexpr std::int64_t kMaxHeadSize = 576;
constexpr std::int64_t kMaxValueSize = 512;

void check_limits(const char* name, const Tensor& operand, std::int64_t widest = kMaxHeadSize) {
  if (head_size_of(operand) < 1 || head_size_of(operand) > widest) {
    refuse(name, " has head size ", head_size_of(operand), " (shape ", shape_of(operand),
           "); expected 1 to ", widest);
  }
  if (heads_of(operand) < 1 || heads_of(operand) > Shape::kMaxRows) {
    refuse(name, " has ", heads_of(operand), " heads (shape ", shape_of(operand),
           "); expected 1 to ", Shape::kMaxRows);
  }
  if (greater<i64>(rows_of(operand), 1) > Shape::kMaxRows / greater<i64>(batch_of(operand), 1)) {
    refuse(name, " has shape ", shape_of(operand), "; expected at most ", Shape::kMaxRows,
           " tokens in all");
  }
}

void check_queries(const Tensor& q) {
  check_given("q", q);
  if (q.rank < 3) {
    refuse("q has shape ", shape_of(q), "; expected [batch, tokens, heads, head size], or ",
           "[tokens, heads, head size] for packed input");
  }
  if (is_integer(q.dtype) || q.dtype == DType::boolean || q.dtype == DType::float8_e8m0fnu) {
    refuse("q has dtype ", q.dtype, "; expected bfloat16 or float16, or on a CPU also float32 or ",
           "float64");
  }
  if (q.device.kind != DeviceKind::cpu && element_bytes(q.dtype) > 2) {
    refuse("q has dtype ", q.dtype, "; on a GPU, expected bfloat16 or float16");
  }
  check_limits("q", q);
}

void check_like_queries(const char* name, const Tensor& operand, const Tensor& q) {
  check_given(name, operand);
  if (operand.rank != q.rank) {
    refuse(name, " has shape ", shape_of(operand), "; expected ", q.rank, " axes, like q");
  }
  if (operand.dtype != q.dtype) {
    refuse(name, " has dtype ", operand.dtype, "; expected q's dtype, ", q.dtype);
  }
  check_device(name, operand, q.device);
  if (batch_of(operand) != batch_of(q)) {
    refuse(name, " has batch size ", batch_of(operand), "; expected q's, ", batch_of(q));
  }
}

void check_operands(const Tensor& q, const Tensor& k) {
  check_queries(q);
  check_like_queries("k", k, q);
  check_limits("k", k);
  if (head_size_of(k) != head_size_of(q)) {
    refuse("k has head size ", head_size_of(k), "; expected q's, ", head_size_of(q));
  }
  if (heads_of(q) % heads_of(k) != 0) {
    refuse("k has ", heads_of(k), " heads (shape ", shape_of(k), "); expected a divisor of q's ",
           heads_of(q), ". Heads are the second axis from the end");
  }
}

void check_values_in_keys(const Problem& problem) {
  const i64 size = head_size_of(values_of(problem));
  const i64 most = lesser<i64>(head_size_of(problem.k), kMaxValueSize);
  if (size < 1 || size > most) {
    refuse("value_dim is ", size, problem.value_dim ? "" : " by default", ", for k of head size ",
           head_size_of(problem.k), " and no v; expected 1 to ", most);
  }
  if (problem.v_scale.given()) {
    refuse("fp8 has a v_scale, but there is no v; expected none, since the values have k_scale");
  }
}

void check_values(const Problem& problem) {
  const Tensor& k = problem.k;
  const Tensor& v = problem.v;
  if (!v.given()) return check_values_in_keys(problem);
  if (problem.value_dim) {
    refuse("value_dim is ", *problem.value_dim, " beside v; expected only one of the two");
  }
  check_like_queries("v", v, problem.q);
  check_limits("v", v, kMaxValueSize);
  if (rows_of(v) != rows_of(k) || heads_of(v) != heads_of(k)) {
    refuse("v has shape ", shape_of(v), "; expected k's shape, ", shape_of(k),
           ", on all but the last axis");
  }
}

void check_scale(double scale) {
  using Limits = std::numeric_limits<float>;
  // Kernels work in base 2, so scale * log2(e) must be finite too. NaN is in no range.
  const bool in_range = scale >= Limits::min() && scale <= Limits::max() / 2;
  if (!in_range)
    refuse("scale is ", scale,
           "; expected a number positive and finite in float32, even when doubled");
}

void check_softcap(double softcap) {
  // Far inside float32, since kernels divide the scale and the scores by it.
  constexpr double kLeast = 1e-6;
  constexpr double kMost = 1e6;
  const bool in_range = softcap >= kLeast && softcap <= kMost;
  if (!in_range) {
    refuse("softcap is ", softcap, "; expected ", kLeast, " to ", kMost, ", or none for no cap");
  }
}

void check_bias(const Tensor& bias, const Tensor& q, const Tensor& k) {
  check_given("bias", bias);
  const DType dtype = output_dtype(q.dtype);
  if (bias.dtype != dtype && bias.dtype != DType::float32) {
    refuse("bias has dtype ", bias.dtype, "; expected float32 or ",
           dtype == q.dtype ? "q's dtype, " : "", dtype,
           bias.dtype == DType::boolean ? ". Pass booleans as mask" : "");
  }
  check_per_pair("bias", bias, q, k);
}

void check_dropout(const Problem& problem) {
  const bool in_range = problem.dropout >= 0 && problem.dropout < 1;
  if (!in_range) refuse("dropout is ", problem.dropout, "; expected at least 0 and less than 1");
  if (problem.device_seed.given()) {
    check_matches("device_seed", problem.device_seed, {}, DType::int64, problem.q.device);
  }
  if (problem.device_offsets.given()) {
    check_matches("device_offsets", problem.device_offsets, {1, {2}}, DType::int64,
                  problem.q.device);
  }
  if (problem.batch_offset < 0) {
    refuse("batch_offset is ", problem.batch_offset, "; expected 0 or more");
  }
  if (problem.head_offset < 0) {
    refuse("head_offset is ", problem.head_offset, "; expected 0 or more");
  }
}

void check_one_per_head(const char* name, const Tensor& values, const Tensor& q) {
  check_matches(name, values, {1, {heads_of(q)}}, statistics_dtype(q.dtype), q.device);
}

void check_fp8_scale(const char* name, const Tensor& scale, const Tensor& operand,
                     const Problem& problem, bool in_ring) {
  if (operand.dtype != DType::float8_e4m3fn) {
    if (!scale.given()) return;
    if (in_ring) {
      const Axes heads = is_packed(operand) ? Axes{1, {heads_of(operand)}}
                                            : Axes{2, {operand.shape[0], heads_of(operand)}};
      return check_matches(name, scale, heads, DType::float32, operand.device);
    }
    refuse("fp8 has a ", name, " for input of dtype ", operand.dtype,
           "; expected float8_e4m3fn input, or no scales");
  }
  if (!problem.fp8 || !scale.given()) {
    refuse("q has dtype ", operand.dtype, "; expected fp8 to give q_scale, k_scale and v_scale");
  }
  check_given(name, scale);
  if (is_block_scale(problem.q_scale)) {
    Axes blocks = shape_of(operand);
    blocks.values[operand.rank - 1] = ceil_div<i64>(head_size_of(operand), BlockScales::kColumns);
    return check_matches(name, scale, blocks, DType::float8_e8m0fnu, operand.device);
  }
  if (scale.rank > 0 && shape_of(scale) != Axes{1, {heads_of(operand)}}) {
    refuse(name, " has shape ", shape_of(scale), "; expected [], or [", heads_of(operand),
           "] for one scale per head. Block scales must all be float8_e8m0fnu");
  }
  check_matches(name, scale, shape_of(scale), DType::float32, operand.device);
}

void check_invariant(const Problem& problem) {
  if (problem.dropout > 0) {
    refuse("dropout is ", problem.dropout, " with invariant; expected 0, since its mask follows ",
           "the storage rows");
  }
  if (problem.fp8 && !is_block_scale(problem.q_scale)) {
    refuse("fp8 is given with invariant; expected block scales, since a head's scale spans ",
           "documents");
  }
}

void check_backend(Backend backend, const Device& device) {
  if (backend == Backend::cpu && device.kind != DeviceKind::cpu) {
    refuse("backend is \"cpu\" with q on ", device, "; expected None, or CPU tensors");
  }
  if (backend == Backend::hopper && device.kind != DeviceKind::cuda) {
    refuse("backend is \"hopper\" with q on ", device, "; expected None, or CUDA tensors");
  }
  if (backend == Backend::portable && device.kind == DeviceKind::cpu) {
    refuse("backend is \"portable\" with q on ", device, "; expected None, or GPU tensors");
  }
}

void check_pieces(const char* name, const Tensor& pieces, const Device& device) {
  check_matches(name, pieces, {2, {greater<i64>(pieces.shape[0], 1), 2}}, DType::int32, device);
}

/// The shape that an operand has before sharding.
Tensor unsharded(Tensor operand, const RingStepRows& ring_step) {
  operand.shape[operand.rank - 3] = ring_step.total;
  check_limits("the unsharded input", operand);
  return operand;
}

}  // namespace

void validate(const Problem& problem, const RingStepRows* ring_step) {
  const Tensor& q = problem.q;
  check_operands(q, problem.k);
  check_values(problem);
  const Tensor& all_queries = ring_step ? unsharded(q, *ring_step) : q;
  const Tensor& all_keys = ring_step ? unsharded(problem.k, *ring_step) : problem.k;
  check_visibility(problem, all_queries, all_keys);
  if (problem.scale) check_scale(*problem.scale);
  if (problem.softcap) check_softcap(*problem.softcap);
  if (problem.bias.given()) check_bias(problem.bias, q, all_keys);
  if (problem.alibi.given()) check_one_per_head("alibi", problem.alibi, q);
  if (problem.sink.given()) check_one_per_head("sink", problem.sink, q);
  check_dropout(problem);
  check_fp8_scale("q_scale", problem.q_scale, q, problem, ring_step != nullptr);
  check_fp8_scale("k_scale", problem.k_scale, problem.k, problem, ring_step != nullptr);
  if (problem.v.given()) {
    check_fp8_scale("v_scale", problem.v_scale, problem.v, problem, ring_step != nullptr);
  }
  if (problem.invariant) check_invariant(problem);
  check_backend(problem.backend, q.device);
  if (ring_step != nullptr) {
    check_pieces("query_pieces", ring_step->query_pieces, q.device);
    check_pieces("key_pieces", ring_step->key_pieces, q.device);
  }
}

}  // namespace api

void validate(const Problem& problem) { api::validate(problem, nullptr); }

}  // namespace foveal
