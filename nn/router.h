// Router: chooses a few experts for each token, and keeps their loads even.
#pragma once

#include <widegrad/autograd/group_ops.h>
#include <widegrad/nn/linear.h>

namespace wg::nn {

enum class Scores : uint8_t { softmax, sigmoid };

/// Both ways go by how often each expert was chosen in a whole step, so neither depends on the ranks, the
/// micro-batch or what shares a row.
enum class Balance : uint8_t {
  none,
  /// Each scored token adds rate * experts * the sum over the experts of its probability times their share of
  /// the last step's choices. That is `rate` if the shares are even.
  loss,
  /// A bias is added to the scores for choosing alone. After each step it moves by `rate` towards even
  /// shares.
  bias,
};

struct RouterOptions {
  int64_t experts = 8, top_k = 2;
  Scores scores = Scores::softmax;
  bool normalize = true;  ///< Divides a token's gates by their sum, if it has several.
  float scale = 1;        ///< Then multiplies them.
  Balance balance = Balance::loss;
  float rate = balance == Balance::bias ? 1e-3F : 1e-2F;
};

struct Routing {
  Groups groups;
  Variable gates;  ///< fp32 [..., top_k]
};

/// It has a "weight" [experts, width], which fp8, LoRA and Muon leave alone, and the buffer "shares" or
/// "bias" that its balancing needs. After each step it logs `balance`: the number of experts times the sum of
/// their squared shares, which is 1 if those are even.
class Router : public Module {
 public:
  using Options = RouterOptions;

  explicit Router(int64_t width, const Options& options = {});

  /// For x [..., width]. The scores are in fp32, and of equal ones the first wins.
  Routing forward(const Variable& x);
  void after_step() override;
  std::string details() const override;

 private:
  Options options_;
  Variable weight_;
  const Tensor& counts_;
  const Tensor* state_ = nullptr;  // the shares or the bias
};

}  // namespace wg::nn
