// Tensors whose memory is there only when it is needed: weights that are gathered for a block, gradients that
// are about to be reduced, and parameters that have no values yet. Internal.
#pragma once

#include <memory>

#include <widegrad/core/tensor.h>

namespace wg::detail {

/// Provides the memory of a tensor and of its views. The address may change from one op to the next.
class Lender : Scoped {
 public:
  virtual ~Lender() = default;

  /// Makes the memory present if it is not.
  virtual std::byte* data() = 0;
  /// An op is about to use it. Unlike data(), this is never called in the middle of a launch.
  virtual void before_op() {}
  /// An op that used it has ended, so nothing holds a pointer to any lent memory.
  virtual void after_op() {}
  /// Whether it takes the memory back between uses, in which case nothing should keep a copy.
  virtual bool takes_back() const { return false; }
};

struct Loan {
  static Tensor tensor(std::shared_ptr<Lender> lender, const Shape& shape, DType dtype, Device device);
  // None of these makes the memory present.
  static Loan of(const Tensor& tensor);
  static std::shared_ptr<Lender> lender_of(const WriteWatch& watch);
  static void count_write(const Tensor& tensor);

  Lender* lender = nullptr;  ///< Null for a tensor that is not lent.
  int64_t offset = 0;        ///< Of its first element, in bytes.
};

inline void before_op(const Tensor& tensor) {
  if (Lender* const lender = Loan::of(tensor).lender) lender->before_op();
}

}  // namespace wg::detail
