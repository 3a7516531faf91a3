#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

#include <fmt/ranges.h>

#include <widegrad/apps/jobs/groups.h>
#include <widegrad/core/text.h>

namespace wg::train {
namespace {

constexpr std::array<std::string_view, 3> kOptimizerNames = {"adamw", "sgd", "muon"};

std::string_view without_spaces(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(' '), text.size()));
  return text.substr(0, text.find_last_not_of(' ') + 1);
}

void take_group_setting(Group& group, std::string_view key, std::string_view value) {
  const auto number = [&] {
    double x = NAN;
    const char* const end = value.data() + value.size();
    WG_REQUIRE(std::from_chars(value.data(), end, x).ptr == end && x >= 0 && std::isfinite(float(x)),
               "{0} needs a number from 0 up, as in {0}=0.5", key);
    return x;
  };
  const auto dtype = [&] {
    WG_REQUIRE(value == "fp32" || value == "bf16" || value == "fp16", "{} is fp32, bf16 or fp16", key);
    return parse_dtype(value);
  };
  if (key == "frozen") {
    WG_REQUIRE(value.empty() || value == "true", "frozen takes no value; match only what is to be frozen");
    group.frozen = true;
  } else if (key == "lr-scale") {
    group.lr_scale = number();
  } else if (key == "weight-decay") {
    group.weight_decay = number();
  } else if (key == "optimizer") {
    const auto* const found = std::ranges::find(kOptimizerNames, value);
    WG_REQUIRE(found != kOptimizerNames.end(), "optimizer is one of {}",
               fmt::to_string(fmt::join(kOptimizerNames, ", ")));
    group.optimizer = static_cast<OptimizerKind>(found - kOptimizerNames.begin());
  } else if (key == "grad-dtype") {
    group.grad_dtype = dtype();
  } else if (key == "param-dtype") {
    group.param_dtype = dtype();
  } else {
    refuse(
        "'{}' is no setting; choose from frozen, lr-scale, weight-decay, optimizer, grad-dtype and "
        "param-dtype",
        excerpt(key));
  }
}

}  // namespace

Group parse_group(std::string_view text) try {
  const size_t colon = text.rfind(':');
  WG_REQUIRE(colon != text.npos && colon > 0, "write PATTERN:SETTING,... such as 'blocks.0.*:frozen'");
  Group group{std::string(without_spaces(text.substr(0, colon)))};
  for (size_t begin = colon + 1; begin <= text.size();) {
    const std::string_view item = text.substr(begin, text.find(',', begin) - begin);
    const size_t equals = std::min(item.find('='), item.size());
    take_group_setting(group, without_spaces(item.substr(0, equals)),
                       without_spaces(item.substr(std::min(equals + 1, item.size()))));
    begin += item.size() + 1;
  }
  return group;
} catch (const InputError& error) {
  refuse("--group '{}': {}", excerpt(text), error.what());
}

std::string to_string(const Group& group) {
  std::vector<std::string> settings(group.frozen ? 1 : 0, "frozen");
  if (group.lr_scale) settings.push_back(fmt::format("lr-scale={}", *group.lr_scale));
  if (group.weight_decay) settings.push_back(fmt::format("weight-decay={}", *group.weight_decay));
  if (group.optimizer) settings.push_back("optimizer=" + to_string(*group.optimizer));
  if (group.grad_dtype) settings.push_back(fmt::format("grad-dtype={}", *group.grad_dtype));
  if (group.param_dtype) settings.push_back(fmt::format("param-dtype={}", *group.param_dtype));
  return fmt::format("{}:{}", group.pattern, fmt::join(settings, ","));
}

std::string to_string(OptimizerKind kind) {
  return std::string(kOptimizerNames.at(static_cast<size_t>(kind)));
}

}  // namespace wg::train
