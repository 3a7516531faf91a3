// A family's names for a model's parameters.
#include <widegrad/nn/family_files.h>
#include <widegrad/nn/hf_layout.h>

namespace wg::nn::detail {

std::vector<HfTensor> family_tensors(const Family& family, const LanguageModel& model,
                                     const LanguageModel& standard, bool wrapped) {
  std::map<std::string, Tensor> values;
  for (const auto& [name, variable] : model.parameters()) values[name] = variable.value();

  std::vector<HfTensor> tensors;
  for (const auto& [name, parameter] : standard.parameters()) {
    const Shape& shape = parameter.shape();
    const Tensor& value = values[name];
    WG_REQUIRE(value.defined() && value.shape() == shape,
               "Hugging Face's weights need a parameter '{}' of shape {}, which a custom layer has replaced",
               name, shape);
    if (name == "head.weight") {
      tensors.push_back({kHfHead, value});
      continue;
    }
    // The name is [blocks.N.]LAYER.KIND.
    const bool in_block = name.starts_with("blocks.");
    const size_t index = name.find('.'), begin = in_block ? name.find('.', index + 1) + 1 : 0,
                 end = name.rfind('.');
    std::string prefix = family.model_name + (wrapped ? ".language_model." : ".");
    if (in_block) prefix += family.blocks_name + name.substr(index, begin - index);
    const auto add = [&](const std::string& key, const std::string& kind, const Tensor& rows) {
      WG_REQUIRE(family.names.contains(key), "the family '{}' has no name for '{}'", family.type, key);
      tensors.push_back({fmt::format("{}{}{}", prefix, family.names.at(key), kind),
                         family.transposed && in_block && shape.rank() == 2 ? rows.t() : rows});
    };

    const std::string layer = name.substr(begin, end - begin), kind = name.substr(end);
    if (family.names.contains(name.substr(begin))) {
      add(name.substr(begin), "", value);
    } else if (family.names.contains(layer) || parameter.row_parts().empty()) {
      add(layer, kind, value);
    } else {
      int64_t row = 0;
      for (const RowPart& part : parameter.row_parts()) {
        add(fmt::format("{}.{}", layer, part.name), kind, value.slice(0, row, row + part.rows));
        row += part.rows;
      }
    }
  }
  return tensors;
}

}  // namespace wg::nn::detail
