// include/foveal/attention.h for XLA's foreign function interface, on a CPU, CUDA and ROCm.
//
// Everything crosses by name. An option is an attribute, and each buffer has an attribute that
// holds its position among the operands or the results. What was not given has no attribute.
#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <bit>
#include <cstdio>
#include <optional>
#include <stdexcept>
#include <string_view>

#include "api/stage.h"
#include "bindings/module.h"
#include "foveal/attention.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace foveal::bindings {
namespace {

template <class T>
T value_of(ffi::ErrorOr<T> decoded) {
  if (decoded.has_error()) throw std::invalid_argument(decoded.error().message());
  return decoded.value();
}

DType dtype_of(const ffi::AnyBuffer& buffer) {
  switch (buffer.element_type()) {
    case ffi::DataType::F16:
      return DType::float16;
    case ffi::DataType::BF16:
      return DType::bfloat16;
    case ffi::DataType::F32:
      return DType::float32;
    case ffi::DataType::F64:
      return DType::float64;
    case ffi::DataType::S32:
      return DType::int32;
    case ffi::DataType::S64:
      return DType::int64;
    case ffi::DataType::F8E4M3FN:
      return DType::float8_e4m3fn;
    default:
      throw std::invalid_argument("a buffer has a dtype that no argument of attention takes");
  }
}

/// One call from XLA.
struct Frame {
  ffi::RemainingArgs operands;
  ffi::RemainingRets results;
  ffi::Dictionary attributes;
  Device device{};
  void* stream = nullptr;

  template <class T>
  [[nodiscard]] T option(std::string_view name) const {
    return value_of(attributes.get<T>(name));
  }

  template <class T>
  [[nodiscard]] std::optional<T> if_given(std::string_view name) const {
    return attributes.contains(name) ? std::optional(option<T>(name)) : std::nullopt;
  }

  [[nodiscard]] Tensor operand(std::string_view name) const {
    const auto position = if_given<std::int64_t>(name);
    return position ? tensor_of(value_of(operands.get<ffi::AnyBuffer>(*position))) : Tensor{};
  }

  [[nodiscard]] Tensor result(std::string_view name) const {
    const auto position = if_given<std::int64_t>(name);
    return position ? tensor_of(*value_of(results.get<ffi::AnyBuffer>(*position))) : Tensor{};
  }

  /// JAX has int64 only on request, so the seed and the two offsets come as pairs of uint32.
  void set_counters(Problem& problem) const {
    static_assert(std::endian::native == std::endian::little);
    const auto position = if_given<std::int64_t>("counters");
    if (!position) return;
    auto* counters = static_cast<std::int64_t*>(
        value_of(operands.get<ffi::AnyBuffer>(*position)).untyped_data());
    problem.device_seed = {counters, DType::int64, device, 0};
    problem.device_offsets = {counters + 1, DType::int64, device, 1, {2}, {1}};
  }

  [[nodiscard]] Resources resources() const {
    auto workspace = value_of(results.get<ffi::AnyBuffer>(option<std::int64_t>("workspace")));
    return {workspace->untyped_data(), workspace->size_bytes(), stream};
  }

  /// Buffers are dense and row-major. A rank that is too high is kept, for validate() to refuse.
  [[nodiscard]] Tensor tensor_of(const ffi::AnyBuffer& buffer) const {
    Tensor tensor{.data = buffer.untyped_data(),
                  .dtype = dtype_of(buffer),
                  .device = device,
                  .rank = static_cast<int>(buffer.dimensions().size())};
    std::int64_t stride = 1;
    for (int axis = std::min(tensor.rank, Tensor::kMaxRank) - 1; axis >= 0; --axis) {
      tensor.shape[axis] = buffer.dimensions()[axis];
      tensor.strides[axis] = stride;
      stride *= tensor.shape[axis];
    }
    return tensor;
  }
};

Problem problem_of(const Frame& frame) {
  Problem problem;
  problem.q = frame.operand("q");
  problem.k = frame.operand("k");
  problem.v = frame.operand("v");
  problem.query_documents = {frame.operand("cu_seqlens_q"), frame.operand("seqlens_q"),
                             frame.operand("segment_ids_q")};
  problem.key_documents = {frame.operand("cu_seqlens_k"), frame.operand("seqlens_k"),
                           frame.operand("segment_ids_k")};
  problem.visibility = {
      .causal = frame.option<bool>("causal"),
      .window_left = frame.option<std::int64_t>("window_left"),
      .window_right = frame.option<std::int64_t>("window_right"),
      .chunk = frame.if_given<std::int64_t>("chunk"),
      .keep_first = frame.option<std::int64_t>("keep_first"),
      .align = frame.option<std::string_view>("align") == "start" ? Align::start : Align::end};
  problem.scale = frame.if_given<double>("scale");
  problem.softcap = frame.if_given<double>("softcap");
  problem.bias = frame.operand("bias");
  problem.alibi = frame.operand("alibi");
  problem.sink = frame.operand("sink");
  problem.dropout = frame.option<double>("dropout");
  frame.set_counters(problem);
  problem.deterministic = frame.option<bool>("deterministic");
  problem.fp8 = frame.option<bool>("fp8");
  problem.q_scale = frame.operand("q_scale");
  problem.k_scale = frame.operand("k_scale");
  problem.v_scale = frame.operand("v_scale");
  problem.backend = backend_from(frame.if_given<std::string_view>("backend"));
  return problem;
}

/// The results of a stage share their memory with operands, which hold the sums so far.
std::optional<api::StageRows> stage_of(const Frame& frame, std::string_view sums) {
  const auto total = frame.if_given<std::int64_t>("total");
  if (!total) return {};
  return api::StageRows{frame.operand("query_pieces"),
                        frame.operand("key_pieces"),
                        frame.option<std::int64_t>("step"),
                        *total,
                        frame.result(sums),
                        frame.result("keys_met"),
                        frame.result("segments")};
}

void run_forward(const Frame& frame) {
  const Results results{frame.result("out"), frame.result("lse"), frame.result("max_logit")};
  const auto stage = stage_of(frame, "out_sums");
  api::forward(problem_of(frame), stage ? &*stage : nullptr, results, frame.resources());
}

void run_backward(const Frame& frame) {
  const Results results{frame.operand("out"), frame.operand("lse"), {}};
  const Gradients gradients{frame.operand("dout"), frame.operand("dlse"), frame.result("dq"),
                            frame.result("dk"),    frame.result("dv"),    frame.result("dsink"),
                            frame.result("dbias")};
  const auto stage = stage_of(frame, "dq_sums");
  api::backward(problem_of(frame), stage ? &*stage : nullptr, results, gradients,
                frame.resources());
}

using Pass = void (*)(const Frame&);

/// No exception may cross into XLA.
ffi::Error guarded(Pass pass, const Frame& frame) {
  try {
    pass(frame);
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(error.what());
  } catch (const std::exception& error) {
    return ffi::Error::Internal(error.what());
  }
}

auto binding() { return ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs(); }

template <Pass pass>
XLA_FFI_Error* on_cpu(XLA_FFI_CallFrame* call) {
  static const auto* const handler =
      binding()
          .To([](ffi::RemainingArgs operands, ffi::RemainingRets results,
                 ffi::Dictionary attributes) {
            ffi::Error error = guarded(pass, {operands, results, attributes});
            // While other devices wait in a collective, XLA ends the process and loses the cause.
            if (error.failure()) std::fprintf(stderr, "foveal: %s\n", error.message().c_str());
            return error;
          })
          .release();
  return handler->Call(call);
}

template <DeviceKind kind, Pass pass>
XLA_FFI_Error* on_gpu(XLA_FFI_CallFrame* call) {
  static const auto* const handler =
      binding()
          .Ctx<ffi::DeviceOrdinal>()
          .Ctx<ffi::PlatformStream<void*>>()
          .To([](ffi::RemainingArgs operands, ffi::RemainingRets results,
                 ffi::Dictionary attributes, std::int32_t ordinal, void* stream) {
            const Device device{kind, ordinal};
            return guarded(pass, {operands, results, attributes, device, stream});
          })
          .release();
  return handler->Call(call);
}

template <Pass pass>
nanobind::capsule handler_for(std::string_view platform) {
  XLA_FFI_Handler* handler = on_cpu<pass>;
  if (platform == "cuda") handler = on_gpu<DeviceKind::cuda, pass>;
  if (platform == "rocm") handler = on_gpu<DeviceKind::rocm, pass>;
  return {reinterpret_cast<void*>(handler)};
}

}  // namespace

void bind_xla(nanobind::module_& module) {
  module.def("xla_handlers", [](std::string_view platform) {
    nanobind::dict handlers;
    handlers["forward"] = handler_for<run_forward>(platform);
    handlers["backward"] = handler_for<run_backward>(platform);
    return handlers;
  });
}

}  // namespace foveal::bindings
