// src/parallel for Python. A Run crosses as a tuple (local, global, rows).
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "api/stage.h"
#include "bindings/module.h"
#include "parallel/traffic.h"

namespace nb = nanobind;

namespace foveal::bindings {
namespace {

using parallel::Batch;
using parallel::Placement;
using parallel::Traffic;

nb::list list_of(const std::vector<parallel::Run>& runs) {
  nb::list list;
  for (const auto [local, global, rows] : runs) list.append(nb::make_tuple(local, global, rows));
  return list;
}

void construct(Traffic* self, const Placement& placement, const Batch& batch, bool known,
               bool causal, std::int64_t window_left, std::int64_t window_right,
               std::optional<std::int64_t> chunk, std::int64_t keep_first) {
  const MaskRule mask = api::mask_of({causal, window_left, window_right, chunk, keep_first});
  if (known) {
    new (self) Traffic(placement, batch, mask);
  } else {
    new (self) Traffic(placement, Batch({{batch.total}}, {}), parallel::enclosing(mask));
  }
}

}  // namespace

void bind_parallel(nb::module_& module) {
  using nb::arg;

  // The frameworks' caches keep plans until the process ends, which is no leak.
  nb::set_leak_warnings(false);

  nb::class_<Batch>(module, "Batch")
      .def(nb::init<const parallel::Lengths&, const std::optional<parallel::Lengths>&>(),
           arg("lengths"), arg("seqlens").none())
      .def_ro("total", &Batch::total)
      .def("place", [](const Batch& self, std::string_view layout, i64 ranks, i64 multiple_of) {
        return place(self, parallel::layout_named(layout), ranks, multiple_of);
      });

  nb::class_<Placement>(module, "Placement")
      .def_prop_ro("ranks", &Placement::ranks)
      .def_ro("rows", &Placement::rows)
      .def_ro("step", &Placement::step)
      .def("held", [](const Placement& self, int rank) { return list_of(self.held.at(rank)); })
      .def("pool", parallel::pool);

  nb::class_<Traffic>(module, "Traffic")
      .def("__init__", construct, nb::keep_alive<1, 2>(), arg("placement"), arg("batch"),
           arg("known"), arg("causal"), arg("window_left"), arg("window_right"),
           arg("chunk").none(), arg("keep_first"))
      .def("needed", [](const Traffic& self, int receiver,
                        int owner) { return list_of(self.needed(receiver, owner)); })
      .def("distances", &Traffic::distances);
}

}  // namespace foveal::bindings
