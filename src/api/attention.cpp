// The public entry points: check a call, lower it to the canonical form, and hand it to a back end.
#include "foveal/attention.h"

#include <bit>
#include <cmath>

#include "api/checks.h"
#include "api/ring_step.h"
#include "core/call.h"
#include "cpu/backend.h"
#include "gpu/backend.h"

namespace foveal {
namespace {

using api::Access;
using api::is_packed;
using api::RingStepRows;
using api::view_of;

IndexArray index_array_of(const Tensor& array) {
  if (!array.given()) return {};
  return {.data = array.data,
          .batch_stride = array.rank == 2 ? array.strides[0] : 0,
          .stride = array.strides[array.rank - 1],
          .wide = array.dtype == DType::int64,
          .given = true};
}

Boundaries boundaries_of(const Documents& documents, int batch, int rows) {
  const Tensor& offsets = documents.cu_seqlens;
  return {.cu_seqlens = index_array_of(offsets),
          .seqlens = index_array_of(documents.seqlens),
          .segment_ids = index_array_of(documents.segment_ids),
          .rows = rows,
          .slots = offsets.given() ? static_cast<int>(offsets.shape[0] - 1) : batch};
}

/// The length of a bias along its last axis for 1, the one before it for 2, and so on.
int bias_length(const Tensor& bias, int from_end) {
  return from_end <= bias.rank ? static_cast<int>(bias.shape[bias.rank - from_end]) : 1;
}

BiasView bias_view_of(const Tensor& bias) {
  if (!bias.given() || api::is_empty(bias)) return {};
  const auto stride = [&](int from_end) -> i64 {
    return bias_length(bias, from_end) > 1 ? bias.strides[bias.rank - from_end] : 0;
  };
  return {bias.data, stride(4), stride(3), stride(2), stride(1)};
}

BiasShape bias_shape_of(const Tensor& bias) {
  return {bias_length(bias, 4), bias_length(bias, 3), bias_length(bias, 2), bias_length(bias, 1)};
}

Bias bias_of(const Tensor& bias) {
  if (!bias.given()) return {};
  return {.view = bias_view_of(bias),
          .shape = bias_shape_of(bias),
          .given = true,
          .float32 = bias.dtype == DType::float32};
}

/// The queries' have an axis that counts a row's spans, and the keys' have none.
SpanArray spans_of(const Tensor& spans, bool packed, bool of_queries) {
  if (!spans.given()) return {};
  const int rows = packed ? 0 : 1;
  return {.data = spans.data,
          .batch_stride = packed ? 0 : spans.strides[0],
          .row_stride = spans.strides[rows],
          .span_stride = of_queries ? spans.strides[rows + 1] : 0,
          .end_stride = spans.strides[spans.rank - 1],
          .count = of_queries ? static_cast<int>(spans.shape[rows + 1]) : 1,
          .wide = spans.dtype == DType::int64};
}

UserMask user_mask_of(const Mask& mask, bool packed) {
  return {.query = spans_of(mask.query_spans, packed, true),
          .key = spans_of(mask.key_spans, packed, false),
          .booleans = bias_view_of(mask.booleans),
          .shape = bias_shape_of(mask.booleans),
          .has_booleans = mask.booleans.given()};
}

KeySelection selection_of(const Selection& select, bool packed) {
  const Tensor& indices = select.indices;
  if (!indices.given()) return {};
  const int lists = packed ? 0 : 1;
  const int groups = static_cast<int>(indices.shape[lists + 1]);
  return {.data = indices.data,
          .batch_stride = packed ? 0 : indices.strides[0],
          .list_stride = indices.strides[lists],
          .group_stride = groups > 1 ? indices.strides[lists + 1] : 0,
          .entry_stride = indices.strides[lists + 2],
          .groups = groups,
          .count = static_cast<int>(indices.shape[lists + 2]),
          .key_shift = std::countr_zero(static_cast<u64>(select.key_block)),
          .query_shift = std::countr_zero(static_cast<u64>(select.query_block)),
          .wide = indices.dtype == DType::int64};
}

const void* data_of(const Tensor& tensor) { return tensor.given() ? tensor.data : nullptr; }

HeadScales scales_of(const Tensor& scale) {
  return {static_cast<const float*>(data_of(scale)), scale.rank == 2 ? scale.strides[0] : 0,
          scale.rank > 0 ? scale.strides[scale.rank - 1] : 0};
}

Fp8 fp8_of(const Problem& problem) {
  if (api::is_block_scale(problem.q_scale)) return {.on = true, .encoded = true, .blocks = true};
  return {problem.fp8, problem.q.dtype == DType::float8_e4m3fn, scales_of(problem.q_scale),
          scales_of(problem.k_scale),
          scales_of(problem.v.given() ? problem.v_scale : problem.k_scale)};
}

std::array<BlockScales, 3> block_scales_of(const Problem& problem) {
  if (!api::is_block_scale(problem.q_scale)) return {};
  const auto of = [](const Tensor& scale) { return BlockScales{view_of(scale, is_packed(scale))}; };
  return {of(problem.q_scale), of(problem.k_scale),
          of(problem.v.given() ? problem.v_scale : problem.k_scale)};
}

RowMap row_map_of(const Tensor& pieces, i64 stride) {
  return {static_cast<const Piece*>(pieces.data), static_cast<int>(pieces.shape[0]),
          static_cast<int>(stride)};
}

RingStep ring_step_of(const RingStepRows* ring_step) {
  if (ring_step == nullptr) return {};
  return {.queries = row_map_of(ring_step->query_pieces, ring_step->stride),
          .keys = row_map_of(ring_step->key_pieces, ring_step->stride),
          .accumulator = {}};
}

Call lower(const Problem& problem, const RingStepRows* ring_step) {
  api::validate(problem, ring_step);
  const auto global = [&](int rows) {
    return ring_step ? static_cast<int>(ring_step->total) : rows;
  };
  const bool packed = is_packed(problem.q);
  const Tensor values = api::values_of(problem);
  const Shape shape{.batch = static_cast<int>(api::batch_of(problem.q)),
                    .q_rows = static_cast<int>(api::rows_of(problem.q)),
                    .k_rows = static_cast<int>(api::rows_of(problem.k)),
                    .heads = static_cast<int>(api::heads_of(problem.q)),
                    .kv_heads = static_cast<int>(api::heads_of(problem.k)),
                    .dim = static_cast<int>(api::head_size_of(problem.q)),
                    .dim_v = static_cast<int>(api::head_size_of(values))};
  return {
      .device = problem.q.device,
      .dtype = api::output_dtype(problem.q.dtype),
      .shape = shape,
      .q = view_of(problem.q, packed),
      .k = view_of(problem.k, packed),
      .v = view_of(problem.v.given() ? problem.v : problem.k, packed),
      .values_in_keys = !problem.v.given(),
      .dv_in_dk = !problem.v.given(),
      .queries = boundaries_of(problem.query_documents, shape.batch, global(shape.q_rows)),
      .keys = boundaries_of(problem.key_documents, shape.batch, global(shape.k_rows)),
      .ring_step = ring_step_of(ring_step),
      .mask = api::mask_of(problem.visibility),
      .user_mask = user_mask_of(problem.mask, packed),
      .selection = selection_of(problem.select, packed),
      .scale = problem.scale.value_or(1 / std::sqrt(shape.dim)),
      .scores = {.softcap = problem.softcap.value_or(0),
                 .alibi = data_of(problem.alibi),
                 .has_alibi = problem.alibi.given(),
                 .raw_max_logit = problem.raw_max_logit},
      .bias = bias_of(problem.bias),
      .dropout = {problem.dropout, problem.seed,
                  static_cast<const i64*>(data_of(problem.device_seed)), problem.batch_offset,
                  problem.head_offset, static_cast<const i64*>(data_of(problem.device_offsets))},
      .sink = data_of(problem.sink),
      .deterministic = problem.deterministic || problem.invariant,
      .invariant = problem.invariant,
      .precise = problem.precise,
      .fp8 = fp8_of(problem),
      .block_scales = block_scales_of(problem),
      .backend = problem.backend};
}

const Kernels& kernels_for(const Call& call) {
  return call.device.kind == DeviceKind::cpu ? cpu::kernels() : gpu::kernels();
}

/// A ring step adds to accumulators, which are never 16-bit.
DType sum_dtype(const Call& call, DType plain) {
  return call.ring_step.given() ? api::statistics_dtype(call.dtype) : plain;
}

void check_input_memory(const Problem& problem) {
  api::check_operand("q", problem.q, Access::read);
  api::check_operand("k", problem.k, Access::read);
  api::check_operand(problem.v.given() ? "v" : "k up to value_dim", api::values_of(problem),
                     Access::read);
  api::check_memory("bias", problem.bias, Access::read);
  api::check_memory("mask.query", problem.mask.query_spans, Access::read);
  api::check_memory("mask.key", problem.mask.key_spans, Access::read);
  api::check_memory("mask", problem.mask.booleans, Access::read);
  api::check_memory("select.indices", problem.select.indices, Access::read);
  api::check_per_head("alibi", problem.alibi);
  api::check_per_head("sink", problem.sink);
  api::check_memory("device_seed", problem.device_seed, Access::read);
  api::check_per_head("device_offsets", problem.device_offsets);
  api::check_memory("q_scale", problem.q_scale, Access::read);
  api::check_memory("k_scale", problem.k_scale, Access::read);
  api::check_memory("v_scale", problem.v_scale, Access::read);
  for (const Documents* documents : {&problem.query_documents, &problem.key_documents}) {
    api::check_memory("cu_seqlens", documents->cu_seqlens, Access::read);
    api::check_memory("seqlens", documents->seqlens, Access::read);
    api::check_memory("segment_ids", documents->segment_ids, Access::read);
  }
}

// Each of the next five checks one of the caller's buffers, and returns it as kernels take it.

View gradient_buffer(const char* name, const Tensor& tensor, const Tensor& operand, DType dtype) {
  api::check_matches(name, tensor, api::shape_of(operand), dtype, operand.device);
  api::check_operand(name, tensor, Access::write);
  return view_of(tensor, is_packed(operand));
}

View output_buffer(const char* name, const Tensor& tensor, const Problem& problem, DType dtype,
                   Access access) {
  const Tensor& q = problem.q;
  api::Axes shape = api::shape_of(q);
  shape.values[q.rank - 1] = api::head_size_of(api::values_of(problem));
  api::check_matches(name, tensor, shape, dtype, q.device);
  api::check_operand(name, tensor, access);
  return view_of(tensor, is_packed(q));
}

View per_row_buffer(const char* name, const Tensor& tensor, const Problem& problem, Access access) {
  const Tensor& q = problem.q;
  api::check_matches(name, tensor, api::shape_of(q, 1), api::statistics_dtype(q.dtype), q.device);
  api::check_memory(name, tensor, access);
  return view_of(tensor, is_packed(q));
}

void* per_head_buffer(const char* name, const Tensor& tensor, const Call& call) {
  if (!tensor.given()) return nullptr;
  api::check_matches(name, tensor, {1, {call.shape.heads}}, api::statistics_dtype(call.dtype),
                     call.device);
  api::check_per_head(name, tensor);
  return tensor.data;
}

BiasView dbias_buffer(const Tensor& dbias, const Tensor& bias, DType dtype) {
  if (!dbias.given()) return {};
  if (!bias.given()) refuse("dbias is given alone; expected a bias beside it");
  api::check_matches("dbias", dbias, api::shape_of(bias), dtype, bias.device);
  api::check_memory("dbias", dbias, Access::write);
  return bias_view_of(dbias);
}

/// `result` is out or dq.
void attach_notes(Call& call, const RingStepRows* ring_step, const Tensor& result) {
  if (ring_step == nullptr) return;
  call.ring_step.accumulator =
      gradient_buffer("accumulator", ring_step->accumulator, result, sum_dtype(call, call.dtype));
  const api::Axes rows = api::shape_of(result, 2);
  api::check_matches("keys_met", ring_step->keys_met, rows, DType::int32, call.device);
  call.ring_step.keys_met = static_cast<int*>(ring_step->keys_met.data);
  if (ring_step->segments.data == nullptr) return;
  const api::Axes runs{2, {1 + call.shape.batch * ring_step->total, 4}};
  api::check_matches("segments", ring_step->segments, runs, DType::int32, call.device);
  call.ring_step.segments = static_cast<int*>(ring_step->segments.data);
}

void attach_corrections(Call& call, const Tensor& corrections, const Gradients& gradients) {
  api::Axes shape = api::shape_of(gradients.dq);
  shape.values[shape.rank - 1] += RingStep::kExcessColumns;
  api::check_matches("corrections", corrections, shape, sum_dtype(call, call.dtype), call.device);
  call.ring_step.corrections = view_of(corrections, is_packed(corrections));
  call.ring_step.sweep = gradients.dk.given() ? Sweep::second : Sweep::first;
}

}  // namespace

MaskRule api::mask_of(const Visibility& visibility) {
  const auto limit = [](i64 value) {
    return value < 0 ? MaskRule::kUnbounded : lesser(value, MaskRule::kUnbounded);
  };
  return {.left = limit(visibility.window_left),
          .right = limit(visibility.window_right),
          .chunk = limit(visibility.chunk.value_or(0)),
          .keep_first = limit(visibility.keep_first),
          .causal = visibility.causal,
          .align_end = visibility.align == Align::end};
}

std::size_t api::forward_workspace_bytes(const Problem& problem, const RingStepRows* ring_step) {
  const Call call = lower(problem, ring_step);
  return kernels_for(call).forward_workspace_bytes(call);
}

std::size_t api::backward_workspace_bytes(const Problem& problem, const RingStepRows* ring_step) {
  const Call call = lower(problem, ring_step);
  return kernels_for(call).backward_workspace_bytes(call);
}

void api::check_lists(const Problem& problem, const RingStepRows* ring_step, int threads) {
  const Call call = lower(problem, ring_step);
  if (call.device.kind != DeviceKind::cpu) return;
  check_input_memory(problem);
  cpu::check_lists(call, threads);
}

void api::forward(const Problem& problem, const RingStepRows* ring_step, const Results& results,
                  const Resources& resources, Action action) {
  Call call = lower(problem, ring_step);
  call.load_only = action == Action::load;
  check_input_memory(problem);
  const ForwardBuffers buffers{
      .out = output_buffer("out", results.out, problem, call.dtype, Access::write),
      .lse = per_row_buffer("lse", results.lse, problem, Access::write),
      .max_logit = per_head_buffer("max_logit", results.max_logit, call)};
  if (buffers.max_logit == nullptr) call.scores.raw_max_logit = false;
  attach_notes(call, ring_step, results.out);
  const Kernels& kernels = kernels_for(call);
  api::check_resources(resources, kernels.forward_workspace_bytes(call));
  kernels.forward(call, buffers, resources);
}

void api::backward(const Problem& problem, const RingStepRows* ring_step, const Results& results,
                   const Gradients& gradients, const Resources& resources, Action action) {
  Call call = lower(problem, ring_step);
  call.load_only = action == Action::load;
  check_input_memory(problem);
  if (gradients.dsink.given() && !problem.sink.given()) {
    refuse("dsink is given alone; expected a sink beside it");
  }
  if (gradients.dv.given() && call.dv_in_dk) {
    refuse("dv is given without v; expected only dk, which gets the sum of both");
  }
  if (ring_step != nullptr && call.precise)
    attach_corrections(call, ring_step->corrections, gradients);
  const auto key_buffer = [&](const char* name, const Tensor& tensor, const Tensor& operand) {
    if (call.ring_step.sweep == Sweep::first) return View{};
    return gradient_buffer(name, tensor, operand, sum_dtype(call, call.dtype));
  };
  const BackwardBuffers buffers{
      .out = output_buffer("out", results.out, problem, call.dtype, Access::read),
      .lse = per_row_buffer("lse", results.lse, problem, Access::read),
      .dout = output_buffer("dout", gradients.dout, problem, call.dtype, Access::read),
      .dlse = gradients.dlse.given() ? per_row_buffer("dlse", gradients.dlse, problem, Access::read)
                                     : View{},
      .dq = gradient_buffer("dq", gradients.dq, problem.q, call.dtype),
      .dk = key_buffer("dk", gradients.dk, problem.k),
      .dv = call.dv_in_dk ? view_of(gradients.dk, is_packed(problem.k))
                          : key_buffer("dv", gradients.dv, problem.v),
      .dsink = per_head_buffer("dsink", gradients.dsink, call),
      .dbias = dbias_buffer(gradients.dbias, problem.bias, sum_dtype(call, problem.bias.dtype))};
  attach_notes(call, ring_step, gradients.dq);
  const Kernels& kernels = kernels_for(call);
  api::check_resources(resources, kernels.backward_workspace_bytes(call));
  kernels.backward(call, buffers, resources);
}

std::size_t forward_workspace_bytes(const Problem& problem) {
  return api::forward_workspace_bytes(problem, nullptr);
}

std::size_t backward_workspace_bytes(const Problem& problem) {
  return api::backward_workspace_bytes(problem, nullptr);
}

void forward(const Problem& problem, const Results& results, const Resources& resources) {
  api::forward(problem, nullptr, results, resources);
}

void backward(const Problem& problem, const Results& results, const Gradients& gradients,
              const Resources& resources) {
  api::backward(problem, nullptr, results, gradients, resources);
}

}  // namespace foveal
