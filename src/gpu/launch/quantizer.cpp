#include "gpu/launch/quantizer.h"

#include <algorithm>
#include <cstdint>
#include <utility>

namespace foveal::gpu {
namespace {

/// What TMA needs of addresses and strides, in bytes.
constexpr i64 kCopyAlignment = 16;

View reserve_target(const Fp8Operand& source, Format format, i64 batch, Workspace& workspace) {
  if (format == Format::transposed) {
    const i64 group = i64{kKeyGroup} * source.columns;
    const i64 head = ceil_div(source.rows, kKeyGroup) * group;
    return {workspace.take<std::byte>(batch * source.heads * head), source.heads * head, group,
            head};
  }
  const i64 size = format == Format::rounded ? 2 : 1;
  const i64 bytes = ceil_div(source.columns * size, kCopyAlignment) * kCopyAlignment;
  return source.dense(workspace.take<std::byte>(batch * source.rows * source.heads * bytes),
                      bytes / size);
}

/// Codes stay where they are if TMA can read them. Masks hide what padding they hold.
bool stays(const QuantizeJob& job, bool encoded) {
  const View& view = job.source.view;
  const auto address = static_cast<i64>(reinterpret_cast<std::uintptr_t>(view.data));
  return encoded && job.format == Format::codes &&
         (address | view.batch_stride | view.row_stride | view.head_stride) % kCopyAlignment == 0;
}

void launch_slabs(const Launcher& launcher, const Helper& helper, const char* kernel,
                  QuantizeParams params, auto wanted) {
  i64 blocks = 0;
  for (QuantizeJob& job : params.jobs) {
    const i64 slabs = i64{params.batch} * ceil_div(job.source.rows, kQuantizeRows);
    job.blocks = wanted(job) ? static_cast<u32>(slabs * job.source.heads) : 0;
    blocks += job.blocks;
  }
  launcher.launch(helper, kernel, {blocks, kQuantizeThreads}, &params);
}

}  // namespace

Quantizer::Quantizer(const Call& call, const Formats& formats, Workspace& workspace)
    : call_(call), on_(call.fp8.on) {
  if (!on_) return;
  const i64 batch = call.shape.batch;
  const bool encoded = call.fp8.encoded;
  params_.batch = call.shape.batch;
  params_.encoded = encoded;
  call_.fp8.decoded = encoded && formats == kRoundedFormats && !call.fp8.blocks;
  const auto add = [&](int index, View& view, HeadScales& scales) {
    const Fp8Operand source = call.fp8_operands().at(index);
    QuantizeJob& job = params_.jobs[index];
    job = {.source = source,
           .format = formats.at(index),
           .without_mantissa = call_.fp8.decoded && index < 2,
           .target = reserve_target(source, formats.at(index), batch, workspace),
           .real = workspace.take<bool>(batch * source.rows),
           .largest = workspace.take<u32>(batch * source.heads),
           .scales = workspace.take<float>(batch * source.heads),
           .blocks = 0};
    if (!stays(job, encoded)) view = job.target;
    if (!encoded) scales = {job.scales, source.heads, 1};
  };
  add(0, call_.q, call_.fp8.q);
  add(1, call_.k, call_.fp8.k);
  add(2, call_.v, call_.fp8.v);
  // The values get a copy of their own, but on the keys' grid.
  if (std::exchange(call_.values_in_keys, false)) params_.jobs[2].largest = params_.jobs[1].largest;
  call_.fp8.on = call_.fp8.encoded = formats != kRoundedFormats;
}

void Quantizer::launch(const Launcher& launcher, const Helper* encoder) const {
  if (!on_) return;
  const Shape& shape = call_.shape;
  const i64 marks = i64{shape.batch} * std::max({shape.q_rows, shape.k_rows, shape.heads});
  launcher.launch(kQuantize, "foveal_mark_tokens",
                  {ceil_div<i64>(marks, kQuantizeThreads), kQuantizeThreads}, &params_);
  launch_slabs(launcher, kQuantize, "foveal_find_largest", params_, [&](const QuantizeJob& job) {
    return !params_.encoded && job.source.scales.data == nullptr;
  });
  launch_slabs(launcher, kQuantize, "foveal_round_operands", params_,
               [](const QuantizeJob& job) { return job.format == Format::rounded; });
  if (!call_.fp8.encoded) return;
  launch_slabs(launcher, *encoder, "foveal_encode_operands", params_, [&](const QuantizeJob& job) {
    return job.format != Format::rounded && !stays(job, params_.encoded);
  });
}

}  // namespace foveal::gpu
