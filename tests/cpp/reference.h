// Attention as docs/attention.md defines it, pair by pair in float64. It shares no rule with the
// library, on purpose, but for the dropout hash, which the Python tests repeat.
#pragma once

#include <vector>

#include "harness.h"

namespace foveal::test {

/// Whether query `i` sees key `j` in a document of these lengths.
bool sees(const Visibility& visibility, int i, int j, int queries, int keys);

struct Token {
  i64 document = 0;
  int offset = 0;
  int length = 0;  ///< Of its document; 0 for padding.

  [[nodiscard]] bool real() const { return length > 0; }
};

/// What each row of one side holds. Bad boundaries give some harmless answer.
class Tokens {
 public:
  Tokens(const Side& side, int batch, int rows);
  [[nodiscard]] const Token& at(int batch, int row) const { return tokens_[batch * rows_ + row]; }

 private:
  i64 rows_;
  std::vector<Token> tokens_;
};

/// One result, with the squares of the products that were summed into each element.
struct Expected {
  explicit Expected(const Array& like);

  [[nodiscard]] i64 offset(Index index) const;
  void add(Index index, double product, double before_cancelling);

  Index extent;
  std::vector<double> values, squares;
};

class Reference {
 public:
  Reference(const Case& test, const Tensors& inputs);

  /// Fail the running test where a result breaks the accuracy rule, or lacks an exact zero.
  void expect_forward(const Tensors& actual) const;
  void expect_backward(const Tensors& actual) const;

 private:
  struct Seen {
    int row;
    int distance;  ///< From the query's position.
  };

  void attend(const Case& test, Index query, const std::vector<Seen>& keys);
  void expect_sums(const char* name, const Array& actual, const Expected& expected) const;
  void expect_logits(const char* name, const Array& actual, const Expected& expected) const;

  Expected q_, k_, v_, dout_, dlse_, sink_, alibi_;
  Expected out_, lse_, max_logit_, dq_, dk_, dv_, dsink_;
  DType dtype_;
  bool has_sink_;
  double magnitude_ = 0;  ///< The largest |lse| or scale * sum|q * k|.
};

}  // namespace foveal::test
