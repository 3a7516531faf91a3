#include <cmath>

#include <widegrad/autograd/leaves.h>
#include <widegrad/autograd/ops.h>
#include <widegrad/core/shapes_only.h>
#include <widegrad/nn/layers.h>

namespace wg::nn {

Embedding::Embedding(int64_t count, int64_t width, Init init) {
  WG_REQUIRE(count > 0 && width > 0, "Embedding: sizes have to be positive, got {} by {}", count, width);
  weight_ = add_parameter("weight", {count, width}, init);
}

Variable Embedding::forward(const Variable& ids) {
  const Variable x = embedding(weight_, ids.value());
  return has_rows() ? rows_->replace(x, ids.value()) : x;
}

Residual& Residual::operator+=(const Variable& branch) {
  WG_REQUIRE(branch.shape() == sum_.shape(), "Residual: a branch has to have the stream's shape {}, got {}",
             sum_.shape(), branch.shape());
  whole_sum();
  pending_ = branch;
  return *this;
}

void Residual::add_product(const std::function<Variable(const Variable&)>& branch) {
  // On the CPU it would save nothing. A wider stream's gradient has to be rounded for the product's.
  if (planned_device(sum_.device()).is_cuda() && sum_.dtype() == dtype_) {
    sum_ = branch(whole_sum());
  } else {
    *this += branch({});
  }
}

const Variable& Residual::whole_sum() {
  if (pending_.defined()) {
    // Like add_norm(), this keeps the stream's dtype whatever the branch's is.
    sum_ = cast(sum_ + pending_, sum_.dtype());
    pending_ = {};
  }
  return sum_;
}

const Variable& Residual::value() {
  if (whole_sum().dtype() == dtype_) return sum_;
  return narrowed_ = cast(sum_, dtype_);
}

void Residual::widen() { sum_ = cast(sum_, DType::fp32); }

void use_wide_residual(const Module& model, bool on) {
  for (const NamedParameter& each : model.parameters()) wg::detail::wide_stream(each.variable) = on;
}

Norm::Norm(int64_t width, const NormOptions& options) : options_(options) {
  WG_REQUIRE(width > 0, "Norm: the width has to be positive, got {}", width);
  WG_REQUIRE(epsilon() > 0 && std::isfinite(epsilon()), "Norm: epsilon has to be positive, got {}",
             epsilon());
  if (!options.affine) return;
  weight_ = add_parameter("weight", {width}, Init::constant(options.offset ? 0 : 1));
  if (options.kind == NormKind::layer) bias_ = add_parameter("bias", {width}, Init::constant(0));
}

Variable Norm::gain() const {
  return options_.offset && options_.affine ? cast(weight_, DType::fp32) + 1 : weight_;
}

Variable Norm::forward(const Variable& x) {
  Residual stream(x);
  return normalize(stream);
}

Residual& Norm::widened(Residual& stream) const {
  if (weight_.defined() && wg::detail::wide_stream(weight_)) stream.widen();
  return stream;
}

Variable Norm::operator()(Residual& stream) { return normalize(widened(stream)); }

Variable Norm::operator()(Residual& stream, const Linear& reader) {
  const auto projection = reader.projection();
  return normalize(widened(stream), projection && projection->fp8 != nullptr);
}

Variable Norm::normalize(Residual& stream, bool for_fp8) const {
  const AddNormResult result =
      add_norm(options_.kind, stream.sum_, stream.pending_, gain(), bias_, epsilon(), stream.dtype_, for_fp8);
  stream.sum_ = result.sum;
  stream.pending_ = {};
  return result.normalized;
}

std::string Norm::details() const {
  return fmt::format("{}, epsilon {}{}", options_.kind == NormKind::layer ? "layer" : "rms", epsilon(),
                     options_.offset ? ", gain 1 + weight" : "");
}

Mlp::Mlp(const MlpOptions& o, int64_t stack)
    : activation_(o.activation),
      up_(add_module<Linear>(
          "up", o.width, o.hidden * (is_gated(o.activation) ? 2 : 1),
          {o.bias, o.init,
           is_gated(o.activation) ? std::vector<RowPart>{{"gate", o.hidden}, {"up", o.hidden}}
                                  : std::vector<RowPart>(),
           stack})),
      down_(add_module<Linear>("down", o.hidden, o.width, {o.bias, o.down_init, {}, stack})) {}

std::optional<std::array<wg::detail::Projection, 2>> Mlp::projections() const {
  const auto up = up_.projection(), down = down_.projection();
  if (!up || !down || (up->fp8 == nullptr) != (down->fp8 == nullptr) ||
      up->weight.dtype() != down->weight.dtype())
    return {};
  return {{*up, *down}};
}

Variable Mlp::forward(const Variable& x) {
  if (const auto both = projections()) return wg::detail::mlp(activation_, x, both->front(), both->back());
  return down_.forward_to_stream(up_.forward_activate(activation_, x));
}

void Mlp::add_to_stream(Residual& stream, Norm& norm) {
  const Variable x = norm(stream, up_);
  if (const auto both = projections()) {
    stream.add_product([&](const Variable& residual) {
      return wg::detail::mlp(activation_, x, both->front(), both->back(), residual);
    });
  } else {
    stream += Mlp::forward(x);
  }
}

Variable Mlp::forward_grouped(const Variable& x, const Groups& groups) {
  return down_.forward_grouped(activate(activation_, up_.forward_grouped(x, groups)), groups);
}

std::string Mlp::details() const {
  return activation_ == Activation::gelu ? "GELU" : activation_ == Activation::swiglu ? "SwiGLU" : "GeGLU";
}

Dropout::Dropout(float probability) : probability_(probability) {
  WG_REQUIRE(probability >= 0 && probability < 1, "dropout has to be at least 0 and below 1, got {}",
             probability);
}

Variable Dropout::forward(const Variable& x) { return is_identity() ? x : dropout(x, probability_); }

std::string Dropout::details() const { return fmt::format("probability {}", probability_); }

}  // namespace wg::nn
