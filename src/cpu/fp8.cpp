// fp8 on a CPU: the ordinary passes run on copies of q, k and v that hold the quantised values.
#include <algorithm>
#include <vector>

#include "cpu/passes.h"
#include "cpu/rows.h"
#include "cpu/threads.h"

namespace foveal::cpu {
namespace {

std::size_t copy_bytes(const Call& call, const Fp8Operand& operand) {
  constexpr i64 kAlignment = 16;
  const i64 size = call.dtype == DType::float64 ? 8 : 4;
  const i64 bytes = i64{call.shape.batch} * operand.rows * operand.heads * operand.columns * size;
  return static_cast<std::size_t>(ceil_div(bytes, kAlignment) * kAlignment);
}

/// Copies one head of one batch row at a time. Padding stays unwritten, as no result depends on it.
template <class Real>
class HeadCopier {
 public:
  HeadCopier(const Call& call, const Fp8Operand& operand, const std::vector<bool>& real,
             const View& copy, const Arithmetic<Real>& steps)
      : call_(call),
        operand_(operand),
        real_(real),
        source_(operand.view, operand.columns, steps.codec),
        copy_(copy, operand.columns, steps.native),
        row_(operand.columns) {}

  void operator()(i64 item) {
    head_ = {.batch = static_cast<int>(item / operand_.heads),
             .head = static_cast<int>(item % operand_.heads)};
    call_.fp8.encoded ? decode() : round();
  }

 private:
  void each_token(const auto& visit) const {
    for (Place place = head_; place.row < operand_.rows; ++place.row) {
      if (real_[i64{place.batch} * operand_.rows + place.row]) visit(place);
    }
  }

  u32 largest_magnitude() {
    const HeadScales& given = operand_.scales;
    if (given.data != nullptr) return e4m3::magnitude(given.at(head_.batch, head_.head));
    u32 largest = 0;
    each_token([&](Place place) {
      source_.load(place, row_.data());
      for (const Real x : row_) largest = std::max(largest, e4m3::magnitude(static_cast<float>(x)));
    });
    return largest;
  }

  void round() {
    const e4m3::Grid grid(largest_magnitude(), call_.dtype == DType::float16);
    each_token([&](Place place) {
      source_.load(place, row_.data());
      for (Real& x : row_) x = grid.rounded(static_cast<float>(x));
      copy_.store(place, row_.data());
    });
  }

  void decode() {
    const View& view = operand_.view;
    each_token([&](Place place) {
      const auto* codes = view.at<const unsigned char>(place.batch, place.row, place.head);
      for (int i = 0; i < operand_.columns; ++i) {
        row_[i] = e4m3::decode(codes[i * view.column_stride]);
      }
      if (!call_.fp8.blocks)
        return copy_.store(place, row_.data(), operand_.scales.at(place.batch, place.head));
      for (int i = 0; i < operand_.columns; ++i) {
        row_[i] *= operand_.blocks.at(place.batch, place.row, place.head, i);
      }
      copy_.store(place, row_.data());
    });
  }

  const Call& call_;
  const Fp8Operand& operand_;
  const std::vector<bool>& real_;
  TensorRows<Real> source_, copy_;
  std::vector<Real> row_;
  Place head_;
};

View copy_of(const InstructionSet& isa, const Call& call, const Fp8Operand& operand,
             const Resources& resources) {
  const int batches = call.shape.batch;
  std::vector<bool> real;
  for (int batch = 0; batch < batches; ++batch) {
    for (int row = 0; row < operand.rows; ++row) real.push_back(operand.real.holds(batch, row));
  }
  const View copy = operand.dense(resources.workspace, operand.columns);
  with_arithmetic(isa, call.dtype, [&](const auto& steps) {
    for_each_item(resources.threads, i64{batches} * operand.heads,
                  [&] { return HeadCopier(call, operand, real, copy, steps); });
  });
  return copy;
}

}  // namespace

std::size_t quantized_bytes(const Call& call) {
  if (!call.fp8.on) return 0;
  const auto [q, k, v] = call.fp8_operands();
  return copy_bytes(call, q) + copy_bytes(call, k) +
         (call.values_in_keys ? 0 : copy_bytes(call, v));
}

Call quantized(const InstructionSet& isa, const Call& call, Resources& resources) {
  if (!call.fp8.on) return call;
  const auto copy = [&](const Fp8Operand& operand) {
    const View view = copy_of(isa, call, operand, resources);
    resources.workspace = static_cast<std::byte*>(resources.workspace) + copy_bytes(call, operand);
    resources.workspace_bytes -= copy_bytes(call, operand);
    return view;
  };
  const auto [q, k, v] = call.fp8_operands();
  Call on_copies = call;
  on_copies.q = copy(q);
  on_copies.k = copy(k);
  on_copies.v = call.values_in_keys ? on_copies.k : copy(v);
  return on_copies;
}

}  // namespace foveal::cpu
