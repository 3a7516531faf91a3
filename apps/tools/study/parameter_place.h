// Where in a model a parameter is, going by its name.
#pragma once

#include <string>

namespace wg::study {

/// "blocks.3.mlp.up.weight" is "mlp.up.weight" in "blocks.3".
struct ParameterPlace {
  explicit ParameterPlace(const std::string& name) : part(name) {
    for (size_t begin = 0, end = 0; (end = name.find('.', begin)) != std::string::npos; begin = end + 1) {
      if (end == begin || name.find_first_not_of("0123456789", begin) != end) continue;
      block = name.substr(0, end);
      part = name.substr(end + 1);
      return;
    }
  }

  std::string block;  ///< Up to the name's first number. Empty if it has none.
  std::string part;
};

}  // namespace wg::study
