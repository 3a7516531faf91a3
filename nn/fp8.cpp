#include <algorithm>

#include <widegrad/autograd/fp8_ops.h>
#include <widegrad/autograd/leaves.h>
#include <widegrad/core/format.h>
#include <widegrad/nn/fp8.h>
#include <widegrad/nn/matrices.h>

namespace wg::nn {
namespace {

class ProductInFp8 final : public Product {
 public:
  ProductInFp8(const Linear& layer, bool exact_peaks)
      : kept_(layer.is_stack() ? layer.base_weight().size(0) : 1) {
    for (Fp8Weight& each : kept_) each.exact_peaks = exact_peaks;
  }

  Variable forward(const Linear& layer, const Variable& x) override {
    return layer.is_training() ? fp8_linear(x, layer.base_weight(), layer.bias(), kept_[0])
                               : Product::forward(layer, x);
  }
  Variable forward_activate(const Linear& layer, Activation kind, const Variable& x) override {
    return layer.is_training() ? fp8_linear_activate(kind, x, layer.base_weight(), layer.bias(), kept_[0])
                               : Product::forward_activate(layer, kind, x);
  }
  Variable forward_grouped(const Linear& layer, const Variable& x, const Groups& groups) override {
    return layer.is_training() ? fp8_grouped_linear(x, layer.base_weight(), groups, kept_)
                               : Product::forward_grouped(layer, x, groups);
  }
  std::optional<wg::detail::Projection> projection(const Linear& layer) override {
    if (!layer.is_training()) return Product::projection(layer);
    if (kept_[0].exact_peaks) return {};  // the fused ops have no pass in which to find them
    return {{layer.base_weight(), layer.bias(), kept_.data()}};
  }
  bool is_fp8() const override { return true; }

 private:
  std::vector<Fp8Weight> kept_;
};

/// The model's projections, or the model if it is one itself.
std::vector<std::pair<std::string, Linear*>> linears_of(Module& model) {
  if (auto* const linear = dynamic_cast<Linear*>(&model)) return {{"the model", linear}};
  return projections(model);
}

}  // namespace

std::vector<std::string> use_fp8(Module& model, bool on) {
  for (const auto& [name, parameter] : model.parameters()) {
    const Device device = parameter.device();
    WG_REQUIRE(!on || kernels::has_fp8(device),
               "{} (sm_{}) has no fp8, which needs sm_89 or later; use the recipe bf16-master",
               device_info(device).name, device_info(device).compute_capability);
  }
  using wg::detail::Fp8Use, wg::detail::fp8_use;
  for (const NamedParameter& each : model.parameters()) fp8_use(each.variable) = Fp8Use::none;
  std::vector<std::string> left;
  for (const auto& [name, linear] : linears_of(model)) {
    if (!linear->suits_fp8()) {
      left.push_back(name);
      continue;
    }
    for (const NamedParameter& each : linear->parameters())
      fp8_use(each.variable) = on ? Fp8Use::on : Fp8Use::off;
    if (on != linear->product().is_fp8())
      linear->set_product(on ? std::make_unique<ProductInFp8>(*linear, false) : std::make_unique<Product>());
  }
  for (const NamedParameter& each : detail::bare_matrices(model)) left.push_back(each.name);
  return left;
}

void detail::use_exact_peaks(Module& model, bool on) {
  for (const auto& [name, linear] : linears_of(model)) {
    if (linear->product().is_fp8()) linear->set_product(std::make_unique<ProductInFp8>(*linear, on));
  }
}

bool uses_fp8(const Module& model) {
  if (const auto* const linear = dynamic_cast<const Linear*>(&model)) return linear->product().is_fp8();
  return std::ranges::any_of(projections(model),
                             [](const auto& each) { return each.second->product().is_fp8(); });
}

std::string describe_left_out_of_fp8(const std::vector<std::string>& names) {
  if (names.empty()) return "";
  return fmt::format(
      "fp8 needs a plain Linear whose sides are multiples of 16, so it leaves out {}, such as {}",
      format_count(std::ssize(names), "projection"), names[0]);
}

}  // namespace wg::nn
