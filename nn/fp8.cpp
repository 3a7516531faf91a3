#include <set>
#include <typeinfo>

#include <widegrad/autograd/fp8_ops.h>
#include <widegrad/core/format.h>
#include <widegrad/nn/fp8.h>
#include <widegrad/nn/language_model.h>

namespace wg::nn {
namespace {

bool suits_fp8(const Linear& linear) {
  const Variable& weight = linear.weight();
  return weight.size(0) % kernels::kFp8Multiple == 0 && weight.size(1) % kernels::kFp8Multiple == 0;
}

}  // namespace

Variable Fp8Linear::forward(const Variable& x) {
  return fp8() != nullptr ? fp8_linear(x, weight(), bias(), *fp8()) : Linear::forward(x);
}

Variable Fp8Linear::forward_activate(Activation kind, const Variable& x) {
  return fp8() != nullptr && is_plain() ? fp8_linear_activate(kind, x, weight(), bias(), *fp8())
                                        : Linear::forward_activate(kind, x);
}

std::vector<std::string> use_fp8(Module& model, bool on) {
  for (const auto& [name, parameter] : model.parameters()) {
    const Device device = parameter.device();
    WG_REQUIRE(!on || kernels::has_fp8(device),
               "{} (sm_{}) has no fp8, which needs sm_89 or later; use --precision bf16-master",
               device_info(device).name, device_info(device).compute_capability);
  }
  std::set<const Module*> chosen;
  for (const auto& [name, linear] : projections(model)) {
    if (on && typeid(*linear) == typeid(Linear) && suits_fp8(*linear)) chosen.insert(linear);
  }
  replace_linears(model, [&](const std::string& /*name*/, const Linear& old) {
    return chosen.contains(&old) ? std::make_unique<Fp8Linear>(old) : nullptr;
  });

  std::vector<std::string> left;
  for (const auto& [name, linear] : projections(model)) {
    if (auto* const able = dynamic_cast<Fp8Linear*>(linear); able != nullptr && suits_fp8(*able)) {
      able->fp8_ = on ? std::make_shared<Fp8Weight>() : nullptr;
    } else {
      left.push_back(name);
    }
  }
  return left;
}

std::string describe_left_out_of_fp8(const std::vector<std::string>& names) {
  if (names.empty()) return "";
  return fmt::format(
      "fp8 needs a plain Linear whose sides are multiples of 16, so it leaves out {}, such as {}",
      format_count(std::ssize(names), "projection"), names[0]);
}

}  // namespace wg::nn
