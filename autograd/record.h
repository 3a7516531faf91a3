// Writing a differentiable op: compute the value, then record() it with a backward function.
//
//   Variable square(const Variable& x) {
//     return record("square", kernels::map(Square{}, x.value()), {x},
//                   [x = x.value()](const Tensor& dy, Sinks& grad) {
//                     if (grad[0]) kernels::map_into(grad[0], SquareBackward{}, dy, x);
//                   });
//   }
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include <widegrad/autograd/variable.h>
#include <widegrad/kernels/sink.h>

namespace wg {

namespace detail {
class BiasClaims;
}

/// The destinations of an op's input gradients, in the order in which the inputs were recorded.
class Sinks {
 public:
  /// Where the gradient of input `i` goes; empty if it needs none. A sink has its input's shape, but its own
  /// dtype: for a parameter it is the .grad itself. A backward function that asks for a sink writes all of
  /// it.
  const Sink& operator[](size_t i);

  /// Whether input `i` needs a gradient. Unlike operator[], asking commits to nothing.
  bool wanted(size_t i) const;

  /// Hands `gradient` to input `i` unchanged, summed over any broadcast dimensions. Where it can, this shares
  /// the memory instead of copying it, so do not write to `gradient` afterwards. It adds to any term that is
  /// in the sink already.
  void pass(size_t i, const Tensor& gradient);

 private:
  friend struct detail::Node;
  friend class detail::BiasClaims;
  Sinks(detail::Node& node, detail::BiasClaims& biases);
  void drop_unwritten();
  void check_written() const;

  struct Claim {
    Sink sink;
    uint64_t version;
  };
  detail::Node& node_;
  detail::BiasClaims& biases_;
  std::vector<std::optional<Claim>> claims_;
};

/// Gets the gradient of the op's result, which is contiguous and must not be written to. It should capture
/// tensors (`x.value()`), not variables; they are freed as soon as it has run.
using Backward = std::function<void(const Tensor& dy, Sinks& grad)>;

/// Wraps an op's result. Returns a constant when gradients are off or no input needs one. Inputs may be
/// undefined. Writing to an input or to the result before the backward pass is an error.
Variable record(const char* op, const Tensor& value, const std::vector<Variable>& inputs, Backward backward);

/// Maps a tensor shaped like a view's source to the part that the view covers.
using ViewMap = std::function<Tensor(const Tensor&)>;

/// Wraps a view or a cast of `source`. It needs no backward function and no gradient of its own: later ops
/// write through `map`, straight into the source's gradient and in its dtype.
Variable record_view(const char* op, const Tensor& value, const Variable& source, ViewMap map);

/// Whether record() would keep a backward function for these inputs.
bool needs_grad(const std::vector<Variable>& inputs);

}  // namespace wg
