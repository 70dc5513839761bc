// include/foveal/attention.h for Python.
#include "foveal/attention.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>

#include <stdexcept>
#include <string>

#include "api/stage.h"
#include "bindings/module.h"
#include "bindings/tensors.h"

namespace nb = nanobind;

namespace foveal::bindings {
namespace {

Align align_from(std::string_view name) {
  if (name == "end") return Align::end;
  if (name == "start") return Align::start;
  throw std::invalid_argument("align is \"" + std::string(name) +
                              R"("; expected "end" or "start")");
}

/// What Python knows as a Problem: a whole one, or a stage.
struct Checked : Problem {
  std::optional<api::StageRows> rows;

  [[nodiscard]] const api::StageRows* stage() const { return rows ? &*rows : nullptr; }
};

std::optional<api::StageRows> stage_from(nb::handle description) {
  if (description.is_none()) return {};
  const auto fields = nb::cast<nb::tuple>(description);
  if (fields.size() != 7) {
    throw nb::type_error(
        "expected a tuple (query pieces, key pieces, step, total, sums, keys met, segments)");
  }
  return api::StageRows{tensor_from(fields[0]),
                        tensor_from(fields[1]),
                        nb::cast<std::int64_t>(fields[2]),
                        nb::cast<std::int64_t>(fields[3]),
                        tensor_from(fields[4]),
                        tensor_from(fields[5]),
                        tensor_from(fields[6])};
}

void construct(Checked* self, nb::handle q, nb::handle k, nb::handle v, nb::handle sink,
               nb::handle bias, nb::handle cu_seqlens_q, nb::handle cu_seqlens_k,
               nb::handle seqlens_q, nb::handle seqlens_k, nb::handle segment_ids_q,
               nb::handle segment_ids_k, nb::handle alibi, nb::handle device_seed,
               nb::handle q_scale, nb::handle k_scale, nb::handle v_scale, bool causal,
               std::int64_t window_left, std::int64_t window_right,
               std::optional<std::int64_t> chunk, std::int64_t keep_first, std::string_view align,
               bool fp8, std::optional<double> scale, std::optional<double> softcap, double dropout,
               std::int64_t seed, std::int64_t batch_offset, std::int64_t head_offset,
               std::optional<std::string_view> backend, bool deterministic, nb::handle stage) {
  const Problem problem{
      .q = tensor_from(q),
      .k = tensor_from(k),
      .v = tensor_from(v),
      .query_documents = {tensor_from(cu_seqlens_q), tensor_from(seqlens_q),
                          tensor_from(segment_ids_q)},
      .key_documents = {tensor_from(cu_seqlens_k), tensor_from(seqlens_k),
                        tensor_from(segment_ids_k)},
      .visibility = {causal, window_left, window_right, chunk, keep_first, align_from(align)},
      .scale = scale,
      .softcap = softcap,
      .bias = tensor_from(bias),
      .alibi = tensor_from(alibi),
      .sink = tensor_from(sink),
      .dropout = dropout,
      .seed = static_cast<std::uint64_t>(seed),
      .device_seed = tensor_from(device_seed),
      .batch_offset = batch_offset,
      .head_offset = head_offset,
      .device_offsets = {},
      .deterministic = deterministic,
      .backend = backend_from(backend),
      .fp8 = fp8,
      .q_scale = tensor_from(q_scale),
      .k_scale = tensor_from(k_scale),
      .v_scale = tensor_from(v_scale)};
  new (self) Checked{problem, stage_from(stage)};
  api::validate(*self, self->stage());
}

Resources resources_from(const nb::tuple& fields) {
  if (fields.size() != 4) {
    throw nb::type_error("expected a tuple (workspace address, its bytes, stream, threads)");
  }
  return {.workspace = pointer_to(nb::cast<std::uintptr_t>(fields[0])),
          .workspace_bytes = nb::cast<std::size_t>(fields[1]),
          .stream = pointer_to(nb::cast<std::uintptr_t>(fields[2])),
          .threads = nb::cast<int>(fields[3])};
}

void run_forward(const Checked& problem, nb::handle out, nb::handle lse, nb::handle max_logit,
                 const nb::tuple& resource_fields) {
  const Results results{tensor_from(out), tensor_from(lse), tensor_from(max_logit)};
  const Resources resources = resources_from(resource_fields);
  const nb::gil_scoped_release unlocked;
  api::forward(problem, problem.stage(), results, resources);
}

void run_backward(const Checked& problem, nb::handle out, nb::handle lse, nb::handle dout,
                  nb::handle dlse, nb::handle dq, nb::handle dk, nb::handle dv, nb::handle dsink,
                  nb::handle dbias, const nb::tuple& resource_fields) {
  const Results results{tensor_from(out), tensor_from(lse), {}};
  const Gradients gradients{tensor_from(dout), tensor_from(dlse), tensor_from(dq),
                            tensor_from(dk),   tensor_from(dv),   tensor_from(dsink),
                            tensor_from(dbias)};
  const Resources resources = resources_from(resource_fields);
  const nb::gil_scoped_release unlocked;
  api::backward(problem, problem.stage(), results, gradients, resources);
}

}  // namespace

Backend backend_from(std::optional<std::string_view> name) {
  if (!name) return Backend::automatic;
  if (name == "cpu") return Backend::cpu;
  if (name == "hopper") return Backend::hopper;
  if (name == "portable") return Backend::portable;
  throw std::invalid_argument("backend is \"" + std::string(*name) +
                              R"("; expected None, "cpu", "hopper" or "portable")");
}

void bind_attention(nb::module_& module) {
  using nb::arg;

  nb::enum_<DType>(module, "DType")
      .value("float16", DType::float16)
      .value("bfloat16", DType::bfloat16)
      .value("float32", DType::float32)
      .value("float64", DType::float64)
      .value("int32", DType::int32)
      .value("int64", DType::int64)
      .value("float8_e4m3fn", DType::float8_e4m3fn);

  module.attr("FIRST_ROCM_DEVICE") = kFirstRocmDevice;
  module.def("addressable", [](nb::handle tensor) { return addressable(tensor_from(tensor)); });

  nb::class_<Checked>(module, "Problem")
      .def("__init__", construct, arg("q"), arg("k"), arg("v"), arg("sink").none(),
           arg("bias").none(), arg("cu_seqlens_q").none(), arg("cu_seqlens_k").none(),
           arg("seqlens_q").none(), arg("seqlens_k").none(), arg("segment_ids_q").none(),
           arg("segment_ids_k").none(), arg("alibi").none(), arg("device_seed").none(),
           arg("q_scale").none(), arg("k_scale").none(), arg("v_scale").none(), arg("causal"),
           arg("window_left"), arg("window_right"), arg("chunk").none(), arg("keep_first"),
           arg("align"), arg("fp8"), arg("scale").none(), arg("softcap").none(), arg("dropout"),
           arg("seed"), arg("batch_offset"), arg("head_offset"), arg("backend").none(),
           arg("deterministic"), arg("stage") = nb::none())
      .def("addressable",
           [](const Checked& self) {
             return addressable(self.q) && addressable(self.k) && addressable(self.v);
           })
      .def("forward_workspace_bytes",
           [](const Checked& self) { return api::forward_workspace_bytes(self, self.stage()); })
      .def("backward_workspace_bytes",
           [](const Checked& self) { return api::backward_workspace_bytes(self, self.stage()); })
      .def("forward", run_forward, arg("out"), arg("lse"), arg("max_logit").none(),
           arg("resources"))
      .def("backward", run_backward, arg("out"), arg("lse"), arg("dout"), arg("dlse").none(),
           arg("dq"), arg("dk"), arg("dv"), arg("dsink").none(), arg("dbias").none(),
           arg("resources"));
}

}  // namespace foveal::bindings
