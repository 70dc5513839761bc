#include "reference.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>

namespace foveal::test {
namespace {

constexpr double kNothing = -std::numeric_limits<double>::infinity();

double roundoff(DType dtype) {
  if (dtype == DType::float16) return 0x1p-11;
  if (dtype == DType::bfloat16) return 0x1p-8;
  return dtype == DType::float32 ? 0x1p-24 : 0x1p-53;
}

/// The error allowed per unit of a score.
double score_roundoff(DType dtype) { return dtype == DType::float64 ? 0x1p-48 : 0x1p-21; }

Expected values_of(const Array& array) {
  Expected copy(array);
  array.for_each([&](Index index) { copy.values[copy.offset(index)] = array.get(index); });
  return copy;
}

struct Dot {
  Dot(const Expected& a, Index a_row, const Expected& b, Index b_row) {
    const double* x = &a.values[a.offset(a_row)];
    const double* y = &b.values[b.offset(b_row)];
    for (int i = 0; i < a.extent.column; ++i) {
      value += x[i] * y[i];
      absolute += std::abs(x[i] * y[i]);
      squares += x[i] * y[i] * x[i] * y[i];
    }
  }

  double value = 0, absolute = 0, squares = 0;
};

/// to[row] += weight * from[source]. `size` is the weight before its own terms cancelled.
void add_row(Expected& to, Index row, const Expected& from, Index source, double weight,
             double size) {
  const double* values = &from.values[from.offset(source)];
  for (row.column = 0; row.column < to.extent.column; ++row.column) {
    to.add(row, weight * values[row.column], size * values[row.column]);
  }
}

bool mask_shows(const Case& test, Index query, int key) {
  const Shape& shape = test.shape;
  const auto in_a_span = [&](const std::vector<i64>& ends, i64 rows, int row, int other) {
    if (ends.empty()) return true;
    const i64 per_row = std::ssize(ends) / (shape.batch * rows);
    const i64* own = &ends[(query.batch * rows + row) * per_row];
    return (own[0] <= other && other < own[1]) ||
           (per_row == 4 && own[2] <= other && other < own[3]);
  };
  const i64 pair = (i64{query.head} * shape.q_rows + query.row) * shape.k_rows + key;
  return in_a_span(test.query_spans, shape.q_rows, query.row, key) &&
         in_a_span(test.key_spans, shape.k_rows, key, query.row) &&
         (test.booleans.empty() || test.booleans[pair] != 0);
}

std::string describe(const char* name, Index index) {
  return (testing::Message() << name << "[" << index.batch << ", " << index.row << ", "
                             << index.head << ", " << index.column << "]")
      .GetString();
}

}  // namespace

bool sees(const Visibility& visibility, int i, int j, int queries, int keys) {
  const int p = visibility.align == Align::end ? i + keys - queries : i;
  if (visibility.causal && j > p) return false;
  if (j < visibility.keep_first) return true;
  if (visibility.window_left >= 0 && j < p - visibility.window_left) return false;
  if (visibility.window_right >= 0 && j > p + visibility.window_right) return false;
  if (!visibility.chunk) return true;
  const auto chunk = static_cast<double>(*visibility.chunk);
  return std::floor(j / chunk) == std::floor(p / chunk);
}

Tokens::Tokens(const Side& side, int batch, int rows) : rows_(rows), tokens_(batch * rows_) {
  const auto mark = [&](i64 document, i64 first, i64 length) {
    if (first < 0 || first + length > std::ssize(tokens_)) return;
    for (int i = 0; i < length; ++i) tokens_[first + i] = {document, i, static_cast<int>(length)};
  };
  if (!side.segment_ids.empty()) {
    const std::vector<i64>& ids = side.segment_ids;
    for (i64 first = 0, end = 1; end <= std::ssize(ids); ++end) {
      if (end % rows != 0 && ids[end] == ids[first]) continue;
      if (ids[first] != 0) mark(ids[first], first, end - first);
      first = end;
    }
    return;
  }
  std::vector<i64> offsets = side.cu_seqlens;
  for (int i = 0; side.cu_seqlens.empty() && i <= batch; ++i) offsets.push_back(i * rows_);
  for (i64 i = 0; i + 1 < std::ssize(offsets); ++i) {
    mark(i, offsets[i], side.seqlens.empty() ? offsets[i + 1] - offsets[i] : side.seqlens[i]);
  }
}

Expected::Expected(const Array& like)
    : extent(like.extent()), values(offset({.batch = extent.batch})), squares(values.size()) {}

i64 Expected::offset(Index index) const {
  const i64 row = static_cast<i64>(index.batch) * extent.row + index.row;
  return (row * extent.head + index.head) * extent.column + index.column;
}

void Expected::add(Index index, double product, double before_cancelling) {
  values[offset(index)] += product;
  squares[offset(index)] += before_cancelling * before_cancelling;
}

Reference::Reference(const Case& test, const Tensors& inputs)
    : q_(values_of(inputs.q)),
      k_(values_of(inputs.k)),
      v_(values_of(inputs.v)),
      dout_(values_of(inputs.dout)),
      dlse_(values_of(inputs.dlse)),
      sink_(values_of(inputs.sink)),
      alibi_(values_of(inputs.alibi)),
      out_(inputs.out),
      lse_(inputs.lse),
      max_logit_(inputs.max_logit),
      dq_(inputs.dq),
      dk_(inputs.dk),
      dv_(inputs.dv),
      dsink_(inputs.dsink),
      dtype_(inputs.q.dtype()),
      has_sink_(test.sink.has_value()) {
  std::fill(lse_.values.begin(), lse_.values.end(), kNothing);
  std::fill(max_logit_.values.begin(), max_logit_.values.end(), kNothing);
  const Shape& shape = test.shape;
  const Tokens queries(test.queries, shape.batch, shape.q_rows);
  const Tokens keys(test.key_side(), shape.batch, shape.k_rows);
  for (int batch = 0; batch < shape.batch; ++batch) {
    for (int row = 0; row < shape.q_rows; ++row) {
      const Token query = queries.at(batch, row);
      std::vector<Seen> seen;
      for (int key_row = 0; key_row < shape.k_rows; ++key_row) {
        const Token key = keys.at(batch, key_row);
        if (query.real() && key.real() && key.document == query.document &&
            sees(test.visibility, query.offset, key.offset, query.length, key.length)) {
          const int shift = test.visibility.align == Align::end ? key.length - query.length : 0;
          seen.push_back({key_row, std::abs(query.offset + shift - key.offset)});
        }
      }
      for (int head = 0; head < shape.heads; ++head) {
        const Index index{batch, row, head};
        std::vector<Seen> shown = seen;
        std::erase_if(shown, [&](Seen key) { return !mask_shows(test, index, key.row); });
        if (!shown.empty()) attend(test, index, shown);
      }
    }
  }
}

void Reference::attend(const Case& test, Index query, const std::vector<Seen>& keys) {
  const auto key = [&](std::size_t j) {
    return Index{query.batch, keys[j].row, query.head / (test.shape.heads / test.shape.kv_heads)};
  };
  const Dropout& dropout = test.dropout;
  const u64 stream = dropout.key_stream();
  const u32 word = Dropout::word(dropout.query_stream(stream, query.batch, query.head), query.row);
  const double slope = test.alibi ? alibi_.values[query.head] : 0;
  std::vector<double> scores, derivatives, keep;
  double& max_logit = max_logit_.values[query.head];
  for (std::size_t j = 0; j < keys.size(); ++j) {
    const Dot dot(q_, query, k_, key(j));
    const double share = test.softcap > 0 ? std::tanh(test.scale * dot.value / test.softcap) : 0;
    const double capped = test.softcap > 0 ? test.softcap * share : test.scale * dot.value;
    scores.push_back(capped - slope * keys[j].distance);
    max_logit = std::max(max_logit, test.raw_max_logit ? test.scale * dot.value : scores.back());
    derivatives.push_back(1 - share * share);
    keep.push_back(dropout.keeps(word, Dropout::word(stream, keys[j].row)) ? dropout.gain() : 0);
    magnitude_ = std::max(magnitude_, test.scale * dot.absolute);
  }
  const double max = *std::max_element(scores.begin(), scores.end());

  double sink = kNothing;
  if (has_sink_) sink = sink_.values[query.head];
  const double shift = std::max(max, sink);
  double sum = std::exp(sink - shift);
  for (const double score : scores) sum += std::exp(score - shift);
  const double lse = shift + std::log(sum);
  lse_.values[lse_.offset(query)] = lse;
  magnitude_ = std::max(magnitude_, std::abs(lse));

  const auto probability = [&](double score) { return std::exp(score - shift) / sum; };
  for (std::size_t j = 0; j < keys.size(); ++j) {
    const double p = keep[j] * probability(scores[j]);
    add_row(out_, query, v_, key(j), p, p);
    add_row(dv_, key(j), dout_, query, p, p);
  }

  const double dlse = test.dlse ? dlse_.values[dlse_.offset(query)] : 0;
  const Dot mean(dout_, query, out_, query);
  const double squares = mean.squares + dlse * dlse;
  for (std::size_t j = 0; j < keys.size(); ++j) {
    const Dot dp(dout_, query, v_, key(j));
    const double weight = test.scale * derivatives[j] * probability(scores[j]);
    const double dscore = weight * (keep[j] * dp.value - mean.value + dlse);
    const double size = weight * std::sqrt(keep[j] * keep[j] * dp.squares + squares);
    add_row(dq_, query, k_, key(j), dscore, size);
    add_row(dk_, key(j), q_, query, dscore, size);
  }
  dsink_.add({.head = query.head}, probability(sink) * (dlse - mean.value),
             probability(sink) * std::sqrt(squares));
}

void Reference::expect_sums(const char* name, const Array& actual, const Expected& expected) const {
  double size = 0;
  for (std::size_t i = 0; i < expected.values.size(); ++i) {
    size = std::max({size, std::abs(expected.values[i]), std::sqrt(expected.squares[i])});
  }
  const double tolerance = (3 * roundoff(dtype_) + score_roundoff(dtype_) * magnitude_) * size +
                           (dtype_ == DType::float16 ? 0x1p-24 : 0);
  int failures = 0;
  actual.for_each([&](Index index) {
    const i64 at = expected.offset(index);
    const double allowed = expected.squares[at] == 0 ? 0 : tolerance;
    if (std::abs(actual.get(index) - expected.values[at]) <= allowed || failures++ > 0) return;
    EXPECT_NEAR(actual.get(index), expected.values[at], allowed) << describe(name, index);
  });
}

void Reference::expect_logits(const char* name, const Array& actual,
                              const Expected& expected) const {
  const double tolerance = score_roundoff(dtype_) * (1 + magnitude_);
  int failures = 0;
  actual.for_each([&](Index index) {
    const double got = actual.get(index);
    const double wanted = expected.values[expected.offset(index)];
    if (got == wanted || std::abs(got - wanted) <= tolerance || failures++ > 0) return;
    EXPECT_NEAR(got, wanted, tolerance) << describe(name, index);
  });
}

void Reference::expect_forward(const Tensors& actual) const {
  expect_sums("out", actual.out, out_);
  expect_logits("lse", actual.lse, lse_);
  expect_logits("max_logit", actual.max_logit, max_logit_);
}

void Reference::expect_backward(const Tensors& actual) const {
  expect_sums("dq", actual.dq, dq_);
  expect_sums("dk", actual.dk, dk_);
  expect_sums("dv", actual.dv, dv_);
  if (has_sink_) expect_sums("dsink", actual.dsink, dsink_);
}

}  // namespace foveal::test
