#include "harness.h"

#include <cmath>
#include <random>

#include "cpu/passes.h"
#include "reference.h"

namespace foveal::test {
namespace {

DType statistics_dtype(DType dtype) { return dtype == DType::float64 ? dtype : DType::float32; }

Layout unshared(Layout layout) { return layout == Layout::broadcast ? Layout::contiguous : layout; }

Index per_query(const Shape& shape, int columns) {
  return {shape.batch, shape.q_rows, shape.heads, columns};
}

Index per_key(const Shape& shape, int columns) {
  return {shape.batch, shape.k_rows, shape.kv_heads, columns};
}

IndexArray index_array(const std::vector<i64>& values, int batch_stride = 0) {
  return {values.data(), batch_stride, 1, true, !values.empty()};
}

Boundaries boundaries(const Side& side, int batch, int rows) {
  const int slots = side.cu_seqlens.empty() ? batch : static_cast<int>(side.cu_seqlens.size()) - 1;
  return {index_array(side.cu_seqlens), index_array(side.seqlens),
          index_array(side.segment_ids, rows), rows, slots};
}

SpanArray span_array(const std::vector<i64>& ends, i64 batch, i64 rows) {
  if (ends.empty()) return {};
  const i64 per_row = std::ssize(ends) / (batch * rows);
  return {ends.data(), rows * per_row, per_row, 2, 1, static_cast<int>(per_row / 2), true};
}

UserMask user_mask(const Case& test) {
  const Shape& shape = test.shape;
  const i64 row = shape.k_rows;
  return {
      .query = span_array(test.query_spans, shape.batch, shape.q_rows),
      .key = span_array(test.key_spans, shape.batch, shape.k_rows),
      .booleans = {const_cast<std::uint8_t*>(test.booleans.data()), 0, shape.q_rows * row, row, 1},
      .shape = {1, shape.heads, shape.q_rows, shape.k_rows},
      .has_booleans = !test.booleans.empty()};
}

Call make_call(const Case& test, Tensors& tensors) {
  return {.dtype = tensors.q.dtype(),
          .shape = test.shape,
          .q = tensors.q.view(),
          .k = tensors.k.view(),
          .v = tensors.v.view(),
          .queries = boundaries(test.queries, test.shape.batch, test.shape.q_rows),
          .keys = boundaries(test.key_side(), test.shape.batch, test.shape.k_rows),
          .mask = mask_rule(test.visibility),
          .user_mask = user_mask(test),
          .scale = test.scale,
          .scores = {test.softcap, tensors.alibi.view().data, test.alibi.has_value(),
                     test.raw_max_logit},
          .dropout = test.dropout,
          .sink = test.sink ? tensors.sink.view().data : nullptr};
}

}  // namespace

Tensors::Tensors(const Case& test, DType dtype)
    : q(dtype, per_query(test.shape, test.shape.dim), unshared(test.layout)),
      k(dtype, per_key(test.shape, test.shape.dim), unshared(test.layout)),
      v(dtype, per_key(test.shape, test.shape.dim_v), unshared(test.layout)),
      sink(statistics_dtype(dtype), {1, 1, test.shape.heads, 1}),
      alibi(sink),
      dout(dtype, per_query(test.shape, test.shape.dim_v), test.layout),
      dlse(sink.dtype(), per_query(test.shape, 1), test.layout),
      out(dtype, dout.extent(), unshared(test.layout)),
      lse(sink.dtype(), dlse.extent(), unshared(test.layout)),
      max_logit(sink),
      dq(q),
      dk(k),
      dv(v),
      dsink(sink) {
  std::mt19937 random(1);
  std::normal_distribution<double> normal;
  const auto fill = [&](Array& array, const Side& side) {
    const Tokens tokens(side, test.shape.batch, array.extent().row);
    array.for_each([&](Index index) {
      if (tokens.at(index.batch, index.row).real()) array.set(index, normal(random));
    });
  };
  for (Array* array : {&q, &dout, &dlse}) fill(*array, test.queries);
  for (Array* array : {&k, &v}) fill(*array, test.key_side());
  sink.for_each([&](Index index) { sink.set(index, test.sink.value_or(NAN) + index.head); });
  alibi.for_each(
      [&](Index index) { alibi.set(index, test.alibi.value_or(NAN) / (index.head + 1)); });
}

MaskRule mask_rule(const Visibility& visibility) {
  const auto reach = [](i64 window) { return window < 0 ? MaskRule::kUnbounded : window; };
  return {.left = reach(visibility.window_left),
          .right = reach(visibility.window_right),
          .chunk = visibility.chunk.value_or(0),
          .keep_first = visibility.keep_first,
          .causal = visibility.causal,
          .align_end = visibility.align == Align::end};
}

void run_forward(const cpu::InstructionSet& isa, const Case& test, Tensors& tensors, int threads) {
  cpu::forward(isa, make_call(test, tensors),
               {tensors.out.view(), tensors.lse.view(), tensors.max_logit.view().data},
               {.threads = threads});
}

void run_backward(const cpu::InstructionSet& isa, const Case& test, Tensors& tensors, int threads) {
  const Call call = make_call(test, tensors);
  std::vector<std::byte> workspace(cpu::backward_workspace_bytes(call), std::byte{0xff});
  cpu::backward(isa, call,
                {.out = tensors.out.view(),
                 .lse = tensors.lse.view(),
                 .dout = tensors.dout.view(),
                 .dlse = test.dlse ? tensors.dlse.view() : View{},
                 .dq = tensors.dq.view(),
                 .dk = tensors.dk.view(),
                 .dv = tensors.dv.view(),
                 .dsink = test.sink ? tensors.dsink.view().data : nullptr},
                {workspace.data(), workspace.size(), nullptr, threads});
}

}  // namespace foveal::test
