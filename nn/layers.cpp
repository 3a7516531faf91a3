#include <cmath>

#include <widegrad/autograd/ops.h>
#include <widegrad/nn/layers.h>

namespace wg::nn {

Embedding::Embedding(int64_t count, int64_t width, Init init) {
  WG_REQUIRE(count > 0 && width > 0, "Embedding: sizes have to be positive, got {} by {}", count, width);
  weight_ = add_parameter("weight", {count, width}, init);
}

Residual& Residual::operator+=(const Variable& branch) {
  WG_REQUIRE(branch.shape() == sum_.shape(), "Residual: a branch has to have the stream's shape {}, got {}",
             sum_.shape(), branch.shape());
  value();
  pending_ = branch;
  return *this;
}

const Variable& Residual::value() {
  if (pending_.defined()) {
    // Like add_norm(), this keeps the stream's dtype whatever the branch's is.
    sum_ = cast(sum_ + pending_, sum_.dtype());
    pending_ = {};
  }
  return sum_;
}

Norm::Norm(NormKind kind, int64_t width, float epsilon, bool affine) : kind_(kind), epsilon_(epsilon) {
  WG_REQUIRE(width > 0, "Norm: the width has to be positive, got {}", width);
  WG_REQUIRE(epsilon > 0 && std::isfinite(epsilon), "Norm: epsilon has to be positive, got {}", epsilon);
  if (!affine) return;
  weight_ = add_parameter("weight", {width}, Init::constant(1));
  if (kind == NormKind::layer) bias_ = add_parameter("bias", {width}, Init::constant(0));
}

Variable Norm::forward(const Variable& x) {
  Residual stream(x);
  return (*this)(stream);
}

Variable Norm::operator()(Residual& stream) {
  const AddNormResult result = add_norm(kind_, stream.sum_, stream.pending_, weight_, bias_, epsilon_);
  stream = Residual(result.sum);
  return result.normalized;
}

std::string Norm::details() const {
  return fmt::format("{}, epsilon {}", kind_ == NormKind::layer ? "layer" : "rms", epsilon_);
}

Dropout::Dropout(float probability) : probability_(probability) {
  WG_REQUIRE(probability >= 0 && probability < 1, "dropout has to be at least 0 and below 1, got {}",
             probability);
}

Variable Dropout::forward(const Variable& x) {
  return is_training() && probability_ > 0 ? dropout(x, probability_) : x;
}

std::string Dropout::details() const { return fmt::format("probability {}", probability_); }

}  // namespace wg::nn
