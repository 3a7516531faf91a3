#include <algorithm>
#include <set>

#include <widegrad/autograd/metrics.h>
#include <widegrad/nn/language_model.h>
#include <widegrad/nn/router.h>

namespace wg::nn {
namespace {

bool is_depthwise(const Variable& x) { return x.rank() > 2 && x.size(-2) == 1; }

void remove_parameters(std::vector<NamedParameter>& all, const std::vector<NamedParameter>& unwanted) {
  const wg::detail::VariableSet set(unwanted);
  std::erase_if(all, [&](const NamedParameter& each) { return set.contains(each.variable); });
}

/// The parameters of each module of this class.
template <class T>
std::vector<NamedParameter> parameters_of_each(const Module& model) {
  std::vector<NamedParameter> found;
  for (const auto& [name, module] : model.modules()) {
    if (dynamic_cast<const T*>(module) != nullptr)
      std::ranges::move(module->parameters(), std::back_inserter(found));
  }
  return found;
}

}  // namespace

std::vector<std::pair<std::string, Linear*>> projections(const Module& model) {
  const auto* const language_model = dynamic_cast<const LanguageModel*>(&model);
  const Module* const head = language_model != nullptr ? &language_model->head() : nullptr;
  std::vector<std::pair<std::string, Linear*>> found;
  for (const auto& [name, module] : model.modules()) {
    auto* const linear = dynamic_cast<Linear*>(module);
    const bool is_inner = !found.empty() && name.starts_with(found.back().first + ".");
    if (linear != nullptr && linear != head && !is_inner) found.emplace_back(name, linear);
  }
  return found;
}

std::vector<NamedParameter> detail::routers_and_kernels(const Module& model) {
  std::vector<NamedParameter> found = model.parameters();
  // transformers calls a router "gate", which elsewhere is half of a SwiGLU. The experts beside it tell them
  // apart.
  std::set<std::string> gates;
  for (const auto& [name, variable] : found) {
    const size_t experts = name.find("experts");
    if (experts != std::string::npos) gates.insert(name.substr(0, experts) + "gate");
  }
  const wg::detail::VariableSet of_routers(parameters_of_each<Router>(model)),
      of_linears(parameters_of_each<Linear>(model));
  std::erase_if(found, [&](const NamedParameter& each) {
    const std::string& name = each.name;
    const bool routes = of_routers.contains(each.variable) || name.find("router") != std::string::npos ||
                        (each.variable.rank() == 2 &&
                         (gates.contains(name) || gates.contains(name.substr(0, name.rfind('.')))));
    return each.variable.rank() < 2 ||
           !(routes || (is_depthwise(each.variable) && !of_linears.contains(each.variable)));
  });
  return found;
}

std::vector<NamedParameter> LanguageModel::hidden_matrices() const {
  std::vector<NamedParameter> matrices = parameters();
  std::erase_if(matrices, [&](const NamedParameter& each) {
    return each.variable.rank() < 2 || each.variable.is_same(head().base_weight());
  });
  remove_parameters(matrices, parameters_of_each<Embedding>(*this));
  remove_parameters(matrices, parameters_of_each<TokenRows>(*this));
  remove_parameters(matrices, detail::routers_and_kernels(*this));
  return matrices;
}

std::vector<NamedParameter> detail::bare_matrices(const Module& model) {
  const auto* const language_model = dynamic_cast<const LanguageModel*>(&model);
  if (language_model == nullptr) return {};
  std::vector<NamedParameter> matrices = language_model->hidden_matrices();
  remove_parameters(matrices, parameters_of_each<Linear>(model));
  return matrices;
}

}  // namespace wg::nn
