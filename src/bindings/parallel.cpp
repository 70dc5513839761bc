// src/parallel for Python. Runs stay on this side, and cross only as whole tables of int32.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "api/ring_step.h"
#include "bindings/module.h"
#include "parallel/traffic.h"

namespace nb = nanobind;

NB_MAKE_OPAQUE(foveal::parallel::Runs)

namespace foveal::bindings {
namespace {

using parallel::Batch;
using parallel::Placement;
using parallel::Runs;
using parallel::Traffic;

template <class Row>
nb::bytearray bytes_of(const std::vector<Row>& rows) {
  return nb::bytearray(rows.data(), rows.size() * sizeof(Row));
}

std::span<const int> integers_of(const nb::bytes& bytes) {
  return {static_cast<const int*>(bytes.data()), bytes.size() / sizeof(int)};
}

Batch with_spans(const Batch& batch, i64 rows, const nb::bytes& query, const nb::bytes& key) {
  return batch.with_spans(rows, integers_of(query), integers_of(key));
}

Runs joined(const std::vector<const Runs*>& lists) {
  std::size_t size = 0;
  for (const Runs* runs : lists) size += runs->size();
  Runs all;
  all.reserve(size);
  for (const Runs* runs : lists) all.insert(all.end(), runs->begin(), runs->end());
  return all;
}

void make_traffic(Traffic* self, const Placement& placement, const Batch& batch, bool known,
                  bool causal, std::int64_t window_left, std::int64_t window_right,
                  std::optional<std::int64_t> chunk, std::int64_t keep_first) {
  const MaskRule mask = api::mask_of({causal, window_left, window_right, chunk, keep_first});
  if (known) {
    new (self) Traffic(placement, batch, mask);
  } else {
    Batch whole({{batch.total}}, {});
    whole.spans = batch.spans;
    new (self) Traffic(placement, whole, parallel::enclosing(mask));
  }
}

}  // namespace

void bind_parallel(nb::module_& module) {
  using nb::arg;

  // The frameworks' caches keep plans until the process ends, which is no leak.
  nb::set_leak_warnings(false);

  nb::class_<Runs>(module, "Runs")
      .def_static("joined", joined)
      .def("__len__", [](const Runs& self) { return self.size(); })
      .def_prop_ro("rows", parallel::count_rows)
      .def("end_to_end", parallel::end_to_end)
      .def("in_global_order", parallel::in_global_order)
      .def("halves", parallel::halves)
      .def("table", bytes_of<parallel::Run>)
      .def("pieces", [](const Runs& self) { return bytes_of(parallel::pieces(self)); });

  nb::class_<Batch>(module, "Batch")
      .def(nb::init<const parallel::Lengths&, const std::optional<parallel::Lengths>&>(),
           arg("lengths"), arg("seqlens").none())
      .def_ro("total", &Batch::total)
      .def("with_spans", with_spans)
      .def("place", [](const Batch& self, std::string_view layout, i64 ranks, i64 multiple_of) {
        return place(self, parallel::layout_named(layout), ranks, multiple_of);
      });

  nb::class_<Placement>(module, "Placement")
      .def_prop_ro("ranks", &Placement::ranks)
      .def_ro("rows", &Placement::rows)
      .def_ro("stride", &Placement::stride)
      .def("held", [](const Placement& self, int rank) { return self.held.at(rank); })
      .def("pool", parallel::pool);

  nb::class_<Traffic>(module, "Traffic")
      .def("__init__", make_traffic, nb::keep_alive<1, 2>(), arg("placement"), arg("batch"),
           arg("known"), arg("causal"), arg("window_left"), arg("window_right"),
           arg("chunk").none(), arg("keep_first"))
      .def("needed", &Traffic::needed)
      .def("distances", &Traffic::distances);
}

}  // namespace foveal::bindings
