// The entry points of foveal/indexer.h: check a call, lower it, and hand it to a back end.
#include "api/indexer.h"

#include <bit>
#include <cmath>

#include "api/checks.h"
#include "api/visibility.h"
#include "cpu/indexer.h"
#include "gpu/families.h"
#include "gpu/indexer/launch.h"

namespace foveal {
namespace api {
namespace {

const char* per_head_name(IndexerPass pass) {
  return pass == IndexerPass::selected_weights ? "lse" : "weights";
}

/// q's batch axis, if it has one, and then these.
Axes after_batch(const Tensor& q, std::initializer_list<std::int64_t> sizes) {
  Axes axes = shape_of(q, 3);
  for (const std::int64_t size : sizes) axes.values.at(axes.rank++) = size;
  return axes;
}

int shift_of(const char* name, std::int64_t block) {
  check_block(name, block);
  return std::countr_zero(static_cast<u64>(block));
}

void check_inputs(const IndexerArguments& given) {
  const Tensor& q = given.q;
  const bool attends = given.pass == IndexerPass::selected_weights;
  check_given("q", q);
  if (q.dtype == DType::float8_e4m3fn) {
    refuse("q has dtype ", q.dtype, "; expected one of 16 bits or more");
  }
  // q, k and a selection follow attention's rules.
  Problem attention;
  attention.q = q;
  attention.k = given.k;
  attention.scale = given.scale;
  attention.value_dim = 1;  // A wide head is too wide for values.
  if (attends) attention.select = {given.indices, given.key_block, given.query_block};
  foveal::validate(attention);
  if (attends) check_given("select.indices", given.indices);
  check_matches("ranges", given.ranges, after_batch(q, {rows_of(q), 2}), DType::int32, q.device);
  check_matches(per_head_name(given.pass), given.per_head, shape_of(q, 1),
                statistics_dtype(q.dtype), q.device);
  if (given.count < 0 || given.count > Shape::kMaxRows) {
    refuse("count is ", given.count, "; expected 0 to ", Shape::kMaxRows);
  }
  if (q.device.kind == DeviceKind::cpu) return;
  const int most = gpu::largest_indexer_head(q.device.kind == DeviceKind::rocm);
  if (!attends && head_size_of(q) > most) {
    refuse("q has head size ", head_size_of(q), "; on ", q.device, " the indexer expects at most ",
           most);
  }
}

Indexing lower(const IndexerArguments& given) {
  check_inputs(given);
  const Tensor& q = given.q;
  const auto view = [&](const Tensor& tensor) { return view_of(tensor, is_packed(q)); };
  const Tensor& lists = given.pass == IndexerPass::selected_weights ? given.indices : given.k;
  return {.pass = given.pass,
          .shape = {.batch = static_cast<int>(batch_of(q)),
                    .q_rows = static_cast<int>(rows_of(q)),
                    .k_rows = static_cast<int>(rows_of(given.k)),
                    .heads = static_cast<int>(heads_of(q)),
                    .kv_heads = static_cast<int>(heads_of(given.k)),
                    .dim = static_cast<int>(head_size_of(q))},
          .lists = static_cast<int>(heads_of(lists)),
          .count = static_cast<int>(given.count),
          .key_shift = shift_of("key_block", given.key_block),
          .query_shift = shift_of("query_block", given.query_block),
          .wide_indices = given.indices.dtype == DType::int64,
          .q = view(q),
          .k = view(given.k),
          .ranges = view(given.ranges),
          .indices = view(given.indices),
          .per_head = view(given.per_head),
          .per_entry = view(given.per_entry),
          .dq = view(given.dq),
          .dk = view(given.dk),
          .dweights = view(given.dweights)};
}

/// What else a back end needs to know.
Call context_of(const IndexerArguments& given, Action action) {
  Call call;
  call.device = given.q.device;
  call.dtype = given.q.dtype;
  call.scale = given.scale.value_or(1 / std::sqrt(head_size_of(given.q)));
  call.deterministic = given.deterministic;
  call.load_only = action == Action::load;
  return call;
}

void check_buffers(const IndexerArguments& given, int lists) {
  const Tensor& q = given.q;
  const DType wide = statistics_dtype(q.dtype);
  const auto check = [&](const char* name, const Tensor& x, Axes shape, DType dtype, bool written) {
    check_matches(name, x, shape, dtype, q.device);
    check_memory(name, x, written ? Access::write : Access::read);
  };
  check_operand("q", q, Access::read);
  check_operand("k", given.k, Access::read);
  check_memory("ranges", given.ranges, Access::read);
  check_memory(per_head_name(given.pass), given.per_head, Access::read);
  const Axes entries = after_batch(q, {rows_of(q), lists, given.count});
  if (given.pass == IndexerPass::selected_weights) {
    check_memory("select.indices", given.indices, Access::read);
    return check("sums", given.per_entry, entries, wide, true);
  }
  const bool forward = given.pass == IndexerPass::top_keys;
  check("indices", given.indices, entries, DType::int32, forward);
  check(forward ? "scores" : "dscores", given.per_entry, entries, wide, forward);
  if (forward) return;
  check("dq", given.dq, shape_of(q), q.dtype, true);
  check("dk", given.dk, shape_of(given.k), wide, true);
  check("dweights", given.dweights, shape_of(q, 1), wide, true);
  check_operand("dq", given.dq, Access::write);
  check_operand("dk", given.dk, Access::write);
}

std::size_t bytes_for(const Call& call, const Indexing& indexing) {
  return call.device.kind == DeviceKind::cpu ? 0 : gpu::workspace_bytes(call, indexing);
}

IndexerArguments arguments_of(IndexerPass pass, const Indexer& indexer, std::int64_t count) {
  return {.pass = pass,
          .q = indexer.q,
          .k = indexer.k,
          .ranges = indexer.ranges,
          .per_head = indexer.weights,
          .count = count,
          .key_block = indexer.key_block,
          .deterministic = indexer.deterministic};
}

std::int64_t count_of(const Tensor& indices) {
  check_given("indices", indices);
  return indices.rank > 0 ? head_size_of(indices) : 0;
}

}  // namespace

std::size_t workspace_bytes(const IndexerArguments& arguments) {
  const Indexing indexing = lower(arguments);
  return bytes_for(context_of(arguments, Action::run), indexing);
}

void run(const IndexerArguments& arguments, const Resources& resources, Action action) {
  const Indexing indexing = lower(arguments);
  const Call call = context_of(arguments, action);
  check_buffers(arguments, indexing.lists);
  check_resources(resources, bytes_for(call, indexing));
  if (call.device.kind == DeviceKind::cpu) return cpu::run(call, indexing, resources);
  gpu::run(call, indexing, resources, gpu::platform_of(call.device, call.backend).target);
}

}  // namespace api

std::size_t top_keys_workspace_bytes(const Indexer& indexer, std::int64_t count) {
  return api::workspace_bytes(api::arguments_of(IndexerPass::top_keys, indexer, count));
}

std::size_t top_keys_backward_workspace_bytes(const Indexer& indexer, std::int64_t count) {
  return api::workspace_bytes(api::arguments_of(IndexerPass::backward, indexer, count));
}

void top_keys(const Indexer& indexer, const TopKeys& top, const Resources& resources) {
  auto arguments = api::arguments_of(IndexerPass::top_keys, indexer, api::count_of(top.indices));
  arguments.indices = top.indices;
  arguments.per_entry = top.scores;
  api::run(arguments, resources);
}

void top_keys_backward(const Indexer& indexer, const Tensor& indices,
                       const IndexerGradients& gradients, const Resources& resources) {
  auto arguments = api::arguments_of(IndexerPass::backward, indexer, api::count_of(indices));
  arguments.indices = indices;
  arguments.per_entry = gradients.dscores;
  arguments.dq = gradients.dq;
  arguments.dk = gradients.dk;
  arguments.dweights = gradients.dweights;
  api::run(arguments, resources);
}

void selected_weights(const AttentionWeights& weights, const Tensor& sums,
                      const Resources& resources) {
  api::run({.pass = IndexerPass::selected_weights,
            .q = weights.q,
            .k = weights.k,
            .ranges = weights.ranges,
            .per_head = weights.lse,
            .indices = weights.select.indices,
            .per_entry = sums,
            .count = api::count_of(weights.select.indices),
            .key_block = weights.select.key_block,
            .query_block = weights.select.query_block,
            .scale = weights.scale},
           resources);
}

}  // namespace foveal
