// The rules for a Problem's shapes, dtypes, devices and options.
#include <limits>

#include "api/checks.h"
#include "api/ring_step.h"
#include "core/view.h"
#include "foveal/attention.h"

namespace foveal {
namespace api {
namespace {

constexpr std::int64_t kMaxHeadSize = 576;
constexpr std::int64_t kMaxValueSize = 512;

bool is_integer(DType dtype) { return dtype == DType::int32 || dtype == DType::int64; }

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
  if (is_integer(q.dtype) || q.dtype == DType::boolean) {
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

void check_index_array(const char* name, const Tensor& array, const Device& device) {
  check_given(name, array);
  if (!is_integer(array.dtype)) {
    refuse(name, " has dtype ", array.dtype, "; expected int32 or int64");
  }
  check_device(name, array, device);
}

void check_segment_ids(const char* side, const Documents& documents, const Tensor& operand) {
  if (documents.cu_seqlens.given() || documents.seqlens.given()) {
    refuse("segment_ids is given beside ", documents.cu_seqlens.given() ? "cu_seqlens" : "seqlens",
           "; expected only one of the two");
  }
  check_index_array("segment_ids", documents.segment_ids, operand.device);
  const Axes expected = shape_of(operand, 2);
  if (shape_of(documents.segment_ids) != expected) {
    refuse("segment_ids has shape ", shape_of(documents.segment_ids), " for the ", side,
           "; expected ", expected, ", one id per token");
  }
}

void check_cu_seqlens(const char* side, const Tensor& offsets, const Tensor& operand) {
  if (!is_packed(operand)) {
    refuse("cu_seqlens is given with batched ", side, " of shape ", shape_of(operand),
           "; expected packed input [tokens, heads, head size], or else seqlens or segment_ids");
  }
  check_index_array("cu_seqlens", offsets, operand.device);
  if (offsets.rank != 1 || offsets.shape[0] < 1 || offsets.shape[0] > Shape::kMaxRows) {
    refuse("cu_seqlens has shape ", shape_of(offsets), " for the ", side,
           "; expected [N + 1] offsets for N documents");
  }
}

void check_seqlens(const char* side, const Documents& documents, const Tensor& operand) {
  if (is_packed(operand) && !documents.cu_seqlens.given()) {
    refuse("seqlens is given alone with packed input; expected cu_seqlens beside it");
  }
  check_index_array("seqlens", documents.seqlens, operand.device);
  const Axes expected{1,
                      {is_packed(operand) ? documents.cu_seqlens.shape[0] - 1 : batch_of(operand)}};
  if (shape_of(documents.seqlens) != expected) {
    refuse("seqlens has shape ", shape_of(documents.seqlens), " for the ", side, "; expected ",
           expected, ", one length per ", is_packed(operand) ? "document" : "batch row");
  }
}

void check_side(const char* side, const Documents& documents, const Tensor& operand) {
  if (documents.segment_ids.given()) check_segment_ids(side, documents, operand);
  if (documents.cu_seqlens.given()) check_cu_seqlens(side, documents.cu_seqlens, operand);
  if (documents.seqlens.given()) check_seqlens(side, documents, operand);
}

void check_both_sides(const char* name, const Tensor& of_queries, const Tensor& of_keys) {
  if (of_queries.given() != of_keys.given()) {
    refuse(name, " is given for the ", of_queries.given() ? "queries" : "keys",
           " only; expected it for both queries and keys");
  }
}

void check_documents(const Problem& problem, const Tensor& q, const Tensor& k) {
  const Documents& queries = problem.query_documents;
  const Documents& keys = problem.key_documents;
  check_both_sides("segment_ids", queries.segment_ids, keys.segment_ids);
  check_both_sides("cu_seqlens", queries.cu_seqlens, keys.cu_seqlens);
  check_side("queries", queries, q);
  check_side("keys", keys, k);
  if (queries.cu_seqlens.given() && queries.cu_seqlens.shape[0] != keys.cu_seqlens.shape[0]) {
    refuse("cu_seqlens has ", queries.cu_seqlens.shape[0], " offsets for the queries and ",
           keys.cu_seqlens.shape[0], " for the keys; expected the same number");
  }
}

void check_visibility(const Visibility& visibility) {
  if (visibility.window_left < -1 || visibility.window_right < -1) {
    refuse("window is (", visibility.window_left, ", ", visibility.window_right,
           "); expected each side to be 0 or more, or -1 for unbounded");
  }
  if (visibility.chunk && *visibility.chunk < 1) {
    refuse("chunk is ", *visibility.chunk, "; expected 1 or more");
  }
  if (visibility.keep_first < 0) {
    refuse("keep_first is ", visibility.keep_first, "; expected 0 or more");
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

/// For a bias, or a mask of booleans.
void check_per_pair(const char* name, const Tensor& values, const Tensor& q, const Tensor& k) {
  check_device(name, values, q.device);
  const Axes scores = is_packed(q) ? Axes{3, {heads_of(q), rows_of(q), rows_of(k)}}
                                   : Axes{4, {batch_of(q), heads_of(q), rows_of(q), rows_of(k)}};
  bool fits = values.rank <= scores.rank;
  for (int from_end = 1; fits && from_end <= values.rank; ++from_end) {
    const std::int64_t size = values.shape[values.rank - from_end];
    fits = size == 1 || size == scores.values[scores.rank - from_end];
  }
  if (!fits) {
    refuse(name, " has shape ", shape_of(values), "; expected one that broadcasts to ", scores,
           ": [", is_packed(q) ? "" : "batch, ", "heads, queries, keys]");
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

void check_query_spans(const Tensor& spans, const Tensor& q) {
  check_index_array("mask.query", spans, q.device);
  Axes one = shape_of(q);
  one.values[q.rank - 2] = 1;
  one.values[q.rank - 1] = 2;
  Axes two = one;
  two.values[q.rank - 2] = 2;
  if (shape_of(spans) != one && shape_of(spans) != two) {
    refuse("mask.query has shape ", shape_of(spans), "; expected ", one, " or ", two,
           ": one or two (begin, end) ranges of keys for each query");
  }
}

void check_key_spans(const Tensor& spans, const Tensor& k) {
  check_index_array("mask.key", spans, k.device);
  Axes expected = shape_of(k, 1);
  expected.values[expected.rank - 1] = 2;
  if (shape_of(spans) != expected) {
    refuse("mask.key has shape ", shape_of(spans), "; expected ", expected,
           ": one (begin, end) range of queries for each key");
  }
}

void check_mask(const Mask& mask, const Tensor& q, const Tensor& k) {
  if (mask.query_spans.given()) check_query_spans(mask.query_spans, q);
  if (mask.key_spans.given()) check_key_spans(mask.key_spans, k);
  if (!mask.booleans.given()) return;
  if (mask.query_spans.given() || mask.key_spans.given()) {
    refuse("mask has booleans beside spans; expected only one of the two");
  }
  check_given("mask", mask.booleans);
  if (mask.booleans.dtype != DType::boolean) {
    refuse("mask has dtype ", mask.booleans.dtype, "; expected bool, with True visible, or spans. ",
           "Pass an additive mask as bias");
  }
  check_per_pair("mask", mask.booleans, q, k);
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

void check_fp8_scale(const char* name, const Tensor& scale, const Tensor& operand, bool fp8,
                     bool in_ring) {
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
  if (!fp8 || !scale.given()) {
    refuse("q has dtype ", operand.dtype, "; expected fp8 to give q_scale, k_scale and v_scale");
  }
  check_given(name, scale);
  if (scale.rank > 0 && shape_of(scale) != Axes{1, {heads_of(operand)}}) {
    refuse(name, " has shape ", shape_of(scale), "; expected [], or [", heads_of(operand),
           "] for one scale per head");
  }
  check_matches(name, scale, shape_of(scale), DType::float32, operand.device);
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
  check_documents(problem, all_queries, all_keys);
  check_visibility(problem.visibility);
  check_mask(problem.mask, q, all_keys);
  if (problem.scale) check_scale(*problem.scale);
  if (problem.softcap) check_softcap(*problem.softcap);
  if (problem.bias.given()) check_bias(problem.bias, q, all_keys);
  if (problem.alibi.given()) check_one_per_head("alibi", problem.alibi, q);
  if (problem.sink.given()) check_one_per_head("sink", problem.sink, q);
  check_dropout(problem);
  check_fp8_scale("q_scale", problem.q_scale, q, problem.fp8, ring_step != nullptr);
  check_fp8_scale("k_scale", problem.k_scale, problem.k, problem.fp8, ring_step != nullptr);
  if (problem.v.given()) {
    check_fp8_scale("v_scale", problem.v_scale, problem.v, problem.fp8, ring_step != nullptr);
  }
  check_backend(problem.backend, q.device);
  if (ring_step != nullptr) {
    check_pieces("query_pieces", ring_step->query_pieces, q.device);
    check_pieces("key_pieces", ring_step->key_pieces, q.device);
  }
}

}  // namespace api

void validate(const Problem& problem) { api::validate(problem, nullptr); }

}  // namespace foveal
