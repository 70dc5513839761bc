// include/foveal for XLA's foreign function interface, on a CPU, CUDA and ROCm.
//
// Everything crosses by name. An option is an attribute, and each buffer has an attribute that
// holds its position among the operands or the results. What was not given has no attribute.
#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <bit>
#include <cstdio>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>

#include "api/ring_step.h"
#include "bindings/indexer.h"
#include "bindings/module.h"
#include "bindings/problem.h"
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
  using enum ffi::DataType;
  // In the order of DType.
  constexpr std::array kTypes{F16, BF16, F32, F64, S32, S64, F8E4M3FN, PRED};
  const auto index = std::ranges::find(kTypes, buffer.element_type()) - kTypes.begin();
  if (index < std::ssize(kTypes)) return static_cast<DType>(index);
  throw std::invalid_argument("a buffer has a dtype that no argument of attention takes");
}

/// One call from XLA.
struct Frame {
  ffi::RemainingArgs operands;
  ffi::RemainingRets results;
  ffi::Dictionary attributes;
  Device device{};
  void* stream = nullptr;
  api::Action action = api::Action::run;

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
  kInputs(problem, [&](const char* name, Tensor& tensor) { tensor = frame.operand(name); });
  kOptions(problem, [&](const char* name, auto& option) {
    if (!frame.attributes.contains(name)) return;
    decode(option, [&]<class T>(T) { return frame.option<T>(name); });
  });
  frame.set_counters(problem);
  return problem;
}

/// A ring step's results share their memory with operands, which hold the accumulators so far.
std::optional<api::RingStepRows> ring_step_of(const Frame& frame, std::string_view accumulator) {
  const auto total = frame.if_given<std::int64_t>("total");
  if (!total) return {};
  return api::RingStepRows{.query_pieces = frame.operand("query_pieces"),
                           .key_pieces = frame.operand("key_pieces"),
                           .stride = frame.option<std::int64_t>("stride"),
                           .total = *total,
                           .accumulator = frame.result(accumulator),
                           .keys_met = frame.result("keys_met"),
                           .segments = frame.result("segments"),
                           .corrections = frame.result("corrections")};
}

void run_forward(const Frame& frame) {
  const Results results{frame.result("out"), frame.result("lse"), frame.result("max_logit")};
  const auto ring_step = ring_step_of(frame, "out_sums");
  api::forward(problem_of(frame), ring_step ? &*ring_step : nullptr, results, frame.resources(),
               frame.action);
}

void run_backward(const Frame& frame) {
  const Results results{frame.operand("out"), frame.operand("lse"), {}};
  const Gradients gradients{frame.operand("dout"), frame.operand("dlse"), frame.result("dq"),
                            frame.result("dk"),    frame.result("dv"),    frame.result("dsink"),
                            frame.result("dbias")};
  const auto ring_step = ring_step_of(frame, "dq_sums");
  api::backward(problem_of(frame), ring_step ? &*ring_step : nullptr, results, gradients,
                frame.resources(), frame.action);
}

/// An array is a result in one pass and an operand in another, so results have names of their own.
void run_indexer(const Frame& frame) {
  const auto tensor = [&](const std::string& name) {
    return frame.attributes.contains(name) ? frame.operand(name) : frame.result(name + "_result");
  };
  const auto option = [&]<class T>(const char* name, T) { return frame.if_given<T>(name); };
  api::run(indexer_arguments(tensor, option), frame.resources(), frame.action);
}

using Stage = ffi::ExecutionStage;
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

template <Stage stage = Stage::kExecute>
auto binding() {
  return ffi::Ffi::Bind<stage>().RemainingArgs().RemainingRets().Attrs();
}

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

/// XLA initialises a whole program before it executes any of it, so no collective of it is running.
template <DeviceKind kind, Pass pass, Stage stage>
XLA_FFI_Error* on_gpu(XLA_FFI_CallFrame* call) {
  static const auto* const handler =
      binding<stage>()
          .template Ctx<ffi::DeviceOrdinal>()
          .template Ctx<ffi::PlatformStream<void*>>()
          .To([](ffi::RemainingArgs operands, ffi::RemainingRets results,
                 ffi::Dictionary attributes, std::int32_t ordinal, void* stream) {
            const Device device{kind, ordinal};
            const auto action = stage == Stage::kExecute ? api::Action::run : api::Action::load;
            return guarded(pass, {operands, results, attributes, device, stream, action});
          })
          .release();
  return handler->Call(call);
}

nanobind::capsule capsule_of(XLA_FFI_Handler* handler) {
  return {reinterpret_cast<void*>(handler)};
}

template <DeviceKind kind, Pass pass>
nanobind::dict gpu_handlers() {
  nanobind::dict stages;
  stages["initialize"] = capsule_of(on_gpu<kind, pass, Stage::kInitialize>);
  stages["execute"] = capsule_of(on_gpu<kind, pass, Stage::kExecute>);
  return stages;
}

template <Pass pass>
nanobind::object handler_for(std::string_view platform) {
  if (platform == "cuda") return gpu_handlers<DeviceKind::cuda, pass>();
  if (platform == "rocm") return gpu_handlers<DeviceKind::rocm, pass>();
  return capsule_of(on_cpu<pass>);
}

}  // namespace

void bind_xla(nanobind::module_& module) {
  module.def("xla_handlers", [](std::string_view platform) {
    nanobind::dict handlers;
    handlers["forward"] = handler_for<run_forward>(platform);
    handlers["backward"] = handler_for<run_backward>(platform);
    handlers["indexer"] = handler_for<run_indexer>(platform);
    return handlers;
  });
}

}  // namespace foveal::bindings
