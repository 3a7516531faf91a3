// Running a model's projections in fp8. Its parameters, their gradients and its checkpoints stay as they are.
#pragma once

#include <widegrad/nn/linear.h>

namespace wg {
class Fp8Weight;
}

namespace wg::nn {

/// Ties the weight and bias of `base`. While it is training and use_fp8() has it on, its products are in fp8.
class Fp8Linear : public Linear {
 public:
  explicit Fp8Linear(const Linear& base) : Linear(base.weight(), base.bias()) {}

  Variable forward(const Variable& x) override;
  Variable forward_activate(Activation kind, const Variable& x) override;
  std::string details() const override { return fp8_ ? "fp8" : ""; }

 protected:
  /// Null unless the products are to be in fp8 now.
  Fp8Weight* fp8() const { return is_training() && !is_replaced() ? fp8_.get() : nullptr; }

 private:
  friend std::vector<std::string> use_fp8(Module& model, bool on);
  std::shared_ptr<Fp8Weight> fp8_;
};

/// Turns fp8 on or off in each plain Linear and each LoRA base, other than a language model's head. Returns
/// the names of the projections that it cannot be on in: other subclasses, and those with a side that is not
/// a multiple of 16. Refuses a GPU without fp8. Call it after add_lora(); a Trainer does, as its recipe says.
std::vector<std::string> use_fp8(Module& model, bool on = true);

/// One sentence on those names, for a log. Empty if there are none.
std::string describe_left_out_of_fp8(const std::vector<std::string>& names);

}  // namespace wg::nn
