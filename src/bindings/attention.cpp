// include/foveal for Python.
#include "foveal/attention.h"

#include <nanobind/stl/string_view.h>

#include <unordered_map>
#include <vector>

#include "api/checks.h"
#include "api/ring_step.h"
#include "bindings/indexer.h"
#include "bindings/module.h"
#include "bindings/problem.h"
#include "bindings/tensors.h"
#include "core/ring_step.h"

namespace nb = nanobind;

namespace foveal::bindings {
namespace {

/// What Python knows as a Problem: a whole one, or a ring step.
struct Checked : Problem {
  std::optional<api::RingStepRows> rows;

  [[nodiscard]] const api::RingStepRows* ring_step() const { return rows ? &*rows : nullptr; }
};

template <class Table>
nb::tuple names_in(Table table) {
  nb::list names;
  Problem unused;
  table(unused, [&](const char* name, auto&) { names.append(name); });
  return nb::tuple(names);
}

/// Calls `read(member, value)` for each field of a named tuple that the table names, unless it is
/// None. To save host time, the names are looked up once for each type of tuple.
template <class Table>
void read_fields(Table table, const nb::tuple& source, Problem& problem, auto&& read) {
  static std::unordered_map<PyObject*, std::vector<std::size_t>> known;
  auto entry = known.find(source.type().ptr());
  if (entry == known.end()) {
    std::vector<std::size_t> positions;
    for (const nb::handle name : names_in(table)) {
      positions.push_back(nb::cast<std::size_t>(source.attr("_fields").attr("index")(name)));
    }
    entry = known.emplace(source.type().inc_ref().ptr(), std::move(positions)).first;
  }
  auto position = entry->second.begin();
  table(problem, [&](const char*, auto& member) {
    const nb::handle value = source[*position++];
    if (!value.is_none()) read(member, value);
  });
}

std::optional<api::RingStepRows> ring_step_from(nb::handle rows) {
  if (rows.is_none()) return {};
  return api::RingStepRows{.query_pieces = tensor_from(rows.attr("query_pieces")),
                           .key_pieces = tensor_from(rows.attr("key_pieces")),
                           .stride = nb::cast<std::int64_t>(rows.attr("stride")),
                           .total = nb::cast<std::int64_t>(rows.attr("total")),
                           .accumulator = tensor_from(rows.attr("accumulator")),
                           .keys_met = tensor_from(rows.attr("keys_met")),
                           .segments = tensor_from(rows.attr("segments")),
                           .corrections = tensor_from(rows.attr("corrections"))};
}

void construct(Checked* self, const nb::tuple& inputs, const nb::tuple& options,
               nb::handle ring_step) {
  new (self) Checked{{}, ring_step_from(ring_step)};
  read_fields(kInputs, inputs, *self,
              [](Tensor& tensor, nb::handle value) { tensor = tensor_from(value); });
  read_fields(kOptions, options, *self, [](auto& option, nb::handle value) {
    decode(option, [&]<class T>(T) { return nb::cast<T>(value); });
  });
  api::validate(*self, self->ring_step());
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
  api::forward(problem, problem.ring_step(), results, resources);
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
  api::backward(problem, problem.ring_step(), results, gradients, resources);
}

api::IndexerArguments indexer_from(const nb::dict& tensors, const nb::tuple& options) {
  return indexer_arguments(
      [&](const char* name) {
        return tensors.contains(name) ? tensor_from(tensors[name]) : Tensor{};
      },
      [&]<class T>(const char* name, T) {
        const nb::object value = options.attr(name);
        return value.is_none() ? std::nullopt : std::optional(nb::cast<T>(value));
      });
}

void run_indexer(const nb::dict& tensors, const nb::tuple& options,
                 const nb::tuple& resource_fields) {
  const api::IndexerArguments arguments = indexer_from(tensors, options);
  const Resources resources = resources_from(resource_fields);
  const nb::gil_scoped_release unlocked;
  api::run(arguments, resources);
}

}  // namespace

void bind_attention(nb::module_& module) {
  using nb::arg;

  nb::enum_<DType> dtypes(module, "DType");
  for (int index = 0; const char* name : api::kDTypeNames) dtypes.value(name, DType(index++));

  module.attr("FIRST_ROCM_DEVICE") = kFirstRocmDevice;
  module.attr("EXCESS_COLUMNS") = RingStep::kExcessColumns;
  module.attr("INPUT_NAMES") = names_in(kInputs);
  module.attr("OPTION_NAMES") = names_in(kOptions);
  module.def("addressable", [](nb::handle tensor) { return addressable(tensor_from(tensor)); });
  module.def("indexer_workspace_bytes", [](const nb::dict& tensors, const nb::tuple& options) {
    return api::workspace_bytes(indexer_from(tensors, options));
  });
  module.def("run_indexer", run_indexer);

  nb::class_<Checked>(module, "Problem")
      .def("__init__", construct, arg("inputs"), arg("options"), arg("ring_step") = nb::none())
      .def("addressable",
           [](const Checked& self) {
             return addressable(self.q) && addressable(self.k) && addressable(api::values_of(self));
           })
      .def("forward_workspace_bytes",
           [](const Checked& self) { return api::forward_workspace_bytes(self, self.ring_step()); })
      .def(
          "backward_workspace_bytes",
          [](const Checked& self) { return api::backward_workspace_bytes(self, self.ring_step()); })
      .def("check_lists", [](const Checked& self,
                             int threads) { api::check_lists(self, self.ring_step(), threads); })
      .def("forward", run_forward, arg("out"), arg("lse"), arg("max_logit").none(),
           arg("resources"))
      .def("backward", run_backward, arg("out"), arg("lse"), arg("dout"), arg("dlse").none(),
           arg("dq"), arg("dk").none(), arg("dv").none(), arg("dsink").none(), arg("dbias").none(),
           arg("resources"));
}

}  // namespace foveal::bindings
