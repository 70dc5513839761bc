// One description of a test case, and the inputs and results that follow from it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "array.h"
#include "core/mask.h"
#include "core/scores.h"
#include "cpu/steps.h"
#include "foveal/attention.h"

namespace foveal::test {

/// The documents of the queries or of the keys. An empty list was not given.
struct Side {
  std::vector<i64> cu_seqlens;
  std::vector<i64> seqlens;
  std::vector<i64> segment_ids;  ///< [batch, rows].
};

struct Case {
  std::string name;
  Shape shape;
  Side queries;
  std::optional<Side> keys;  ///< As the queries if not given.
  Visibility visibility;
  double scale = 0.2;
  std::optional<double> sink;  ///< Head h has this plus h.
  double softcap = 0;
  bool raw_max_logit = false;
  std::optional<double> alibi;  ///< Head h has this over h + 1.
  Dropout dropout;
  bool dlse = false;
  Layout layout = Layout::contiguous;  ///< If broadcast, of dout and dlse alone.
  // The mask. An empty list was not given.
  std::vector<i64> query_spans;        ///< [batch, q_rows, 1 or 2, 2].
  std::vector<i64> key_spans;          ///< [batch, k_rows, 2].
  std::vector<std::uint8_t> booleans;  ///< [heads, q_rows, k_rows].

  [[nodiscard]] const Side& key_side() const { return keys ? *keys : queries; }
};

/// Unit-normal inputs with NaN in their padding, and results full of NaN.
struct Tensors {
  Tensors(const Case& test, DType dtype);

  [[nodiscard]] std::vector<const Array*> results() const {
    return {&out, &lse, &max_logit, &dq, &dk, &dv, &dsink};
  }

  Array q, k, v, sink, alibi, dout, dlse;
  Array out, lse, max_logit, dq, dk, dv, dsink;
};

MaskRule mask_rule(const Visibility& visibility);

/// Run the CPU back end directly, with workspace full of NaN.
void run_forward(const cpu::InstructionSet& isa, const Case& test, Tensors& tensors, int threads);
void run_backward(const cpu::InstructionSet& isa, const Case& test, Tensors& tensors, int threads);

}  // namespace foveal::test
