#include "api/visibility.h"

#include <bit>

#include "api/checks.h"
#include "core/selection.h"
#include "core/view.h"

namespace foveal::api {
namespace {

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

void check_rule(const Visibility& visibility) {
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

void check_selection(const Selection& select, const Tensor& q, const Tensor& k) {
  const Tensor& indices = select.indices;
  if (!indices.given()) {
    if (select.key_block == 1 && select.query_block == 1) return;
    refuse("select has a block size but no indices; expected indices beside it");
  }
  check_block("select.key_block", select.key_block);
  check_block("select.query_block", select.query_block);
  check_index_array("select.indices", indices, q.device);
  Axes lists = shape_of(q, 2);
  lists.values[lists.rank - 1] = ceil_div<i64>(rows_of(q), select.query_block);
  if (indices.rank != q.rank || shape_of(indices, 2) != lists ||
      (heads_of(indices) != 1 && heads_of(indices) != heads_of(k))) {
    refuse("select.indices has shape ", shape_of(indices), "; expected ", lists,
           " and then [G, K]: for each query_block (", select.query_block, ") of q's ", rows_of(q),
           " rows, G lists of K indices, where G is 1 or k's number of heads, ", heads_of(k));
  }
  if (head_size_of(indices) > Shape::kMaxRows) {
    refuse("select.indices has shape ", shape_of(indices), "; expected at most ", Shape::kMaxRows,
           " indices in a list");
  }
}

}  // namespace

void check_block(const char* name, std::int64_t size) {
  if (size < 1 || size > KeySelection::kMaxBlock || !std::has_single_bit(static_cast<u64>(size))) {
    refuse(name, " is ", size, "; expected a power of two up to ", KeySelection::kMaxBlock);
  }
}

void check_visibility(const Problem& problem, const Tensor& all_queries, const Tensor& all_keys) {
  check_documents(problem, all_queries, all_keys);
  check_rule(problem.visibility);
  check_mask(problem.mask, problem.q, all_keys);
  check_selection(problem.select, problem.q, problem.k);
}

}  // namespace foveal::api
