#include <algorithm>
#include <vector>

#include <fmt/ranges.h>

#include <widegrad/core/text.h>
#include <widegrad/kernels/moment_codes.h>
#include <widegrad/optim/recipe.h>

namespace wg::optim {
namespace {

constexpr NamedRecipe kRecipePresets[] = {
    {"fp32", {.param_dtype = DType::fp32, .master = Master::none}},
    {"bf16-master", {}},
    {"bf16-wide", {.residual = ResidualDtype::fp32}},
    {"bf16-split", {.master = Master::split}},
    {"bf16-grads", {.grad_dtype = DType::bf16}},
    {"bf16-nomaster", {.master = Master::none}},
    {"bf16-stochastic", {.master = Master::none, .rounding = Rounding::stochastic}},
    {"bf16-lean", {.master = Master::byte, .rounding = Rounding::stochastic, .moment_dtype = DType::int8}},
    {"bf16-kahan", {.grad_dtype = DType::bf16, .master = Master::kahan, .moment_dtype = DType::bf16}},
    {"bf16-pure", {.grad_dtype = DType::bf16, .master = Master::none, .moment_dtype = DType::bf16}},
    {"fp16-master",
     {.param_dtype = DType::fp16, .grad_dtype = DType::fp16, .loss_scaling = LossScaling::dynamic}},
    {"fp8", {.products = Products::fp8}},
};

// In the order of each enum's values.
constexpr std::string_view kMasterNames[] = {"none", "fp32", "split", "kahan", "byte"};
constexpr std::string_view kRoundingNames[] = {"nearest", "stochastic"};
constexpr std::string_view kLossScalingNames[] = {"none", "dynamic"};
constexpr std::string_view kProductsNames[] = {"params", "fp8"};
constexpr std::string_view kResidualNames[] = {"params", "fp32"};

size_t choice_index(std::string_view what, std::span<const std::string_view> choices, std::string_view name) {
  const auto found = std::ranges::find(choices, name);
  WG_REQUIRE(found != choices.end(), "unknown {} '{}'; choose one of {}", what, excerpt(name),
             fmt::to_string(fmt::join(choices, ", ")));
  return found - choices.begin();
}

Recipe preset_recipe(std::string_view name) {
  std::vector<std::string_view> names;
  for (const NamedRecipe& preset : kRecipePresets) names.push_back(preset.name);
  return kRecipePresets[choice_index("precision recipe", names, name)].recipe;
}

void set_recipe_field(Recipe& recipe, std::string_view field, std::string_view value) {
  if (field == "params") {
    recipe.param_dtype = parse_dtype(value);
  } else if (field == "grads") {
    recipe.grad_dtype = parse_dtype(value);
  } else if (field == "master") {
    recipe.master = static_cast<Master>(choice_index("master", kMasterNames, value));
  } else if (field == "rounding") {
    recipe.rounding = static_cast<Rounding>(choice_index("rounding", kRoundingNames, value));
  } else if (field == "moments") {
    recipe.moment_dtype = parse_dtype(value);
  } else if (field == "loss-scaling") {
    recipe.loss_scaling = static_cast<LossScaling>(choice_index("loss scaling", kLossScalingNames, value));
  } else if (field == "products") {
    recipe.products = static_cast<Products>(choice_index("products", kProductsNames, value));
  } else if (field == "residual") {
    const bool as_params = value == to_string(recipe.param_dtype) && value != "fp32";
    recipe.residual =
        static_cast<ResidualDtype>(as_params ? 0 : choice_index("residual dtype", kResidualNames, value));
  } else {
    refuse(
        "unknown recipe field '{}'; choose one of params, grads, master, rounding, moments, loss-scaling, "
        "products, residual",
        excerpt(field));
  }
}

}  // namespace

void Recipe::validate() const {
  const auto need = [&](bool condition, std::string_view reason) {
    WG_REQUIRE(condition, "recipe {}: {}", *this, reason);
  };
  need(is_float(param_dtype) && is_float(grad_dtype) &&
           (is_float(moment_dtype) || moment_dtype == DType::int8),
       "each dtype must be fp32, bf16 or fp16, or int8 for the moments");
  need(param_dtype != DType::fp32 || master == Master::none,
       "fp32 weights are their own master; set master to none");
  need((master != Master::split && master != Master::byte) || param_dtype == DType::bf16,
       "only bf16 is the top half of an fp32, so a split master or a byte needs bf16 weights");
  need(rounding == Rounding::nearest || master == Master::none || master == Master::byte,
       "a master keeps what rounding drops, so stochastic rounding would only add noise; set master to none");
  need(rounding == Rounding::nearest || param_dtype == DType::bf16, "stochastic rounding needs bf16 weights");
  need(moment_dtype != DType::fp16,
       "squared gradients underflow in fp16; keep moments in fp32, bf16 or int8");
  need(loss_scaling == LossScaling::dynamic || (param_dtype != DType::fp16 && grad_dtype != DType::fp16),
       "small gradients underflow in fp16; set loss-scaling to dynamic");
}

Recipe Recipe::with_own(std::optional<DType> dtype) const {
  Recipe own = *this;
  if (!dtype || *dtype == param_dtype) return own;
  own.param_dtype = *dtype;
  own.master = *dtype == DType::fp32 ? Master::none : Master::fp32;
  own.rounding = Rounding::nearest;
  return own;
}

int64_t Recipe::master_bytes(int64_t elements) const {
  return master == Master::none ? 0 : elements * size_of(kernels::master_dtype(master));
}

int64_t Recipe::moment_bytes(int64_t elements) const {
  const int64_t scales = moment_dtype == DType::int8 ? elements / kernels::kMomentGroup : 0;
  return elements * size_of(moment_dtype) + scales * size_of(DType::bf16);
}

std::span<const NamedRecipe> recipe_presets() { return kRecipePresets; }

Recipe parse_recipe(std::string_view text) {
  Recipe recipe;
  for (size_t begin = 0; begin <= text.size();) {
    const std::string_view item = text.substr(begin, text.find(',', begin) - begin);
    const size_t equals = item.find('=');
    if (equals != std::string_view::npos) {
      set_recipe_field(recipe, item.substr(0, equals), item.substr(equals + 1));
    } else {
      WG_REQUIRE(begin == 0, "recipe '{}': after a comma comes FIELD=VALUE, such as master=none",
                 excerpt(text));
      recipe = preset_recipe(item);
    }
    begin += item.size() + 1;
  }
  recipe.validate();
  return recipe;
}

std::string to_string(const Recipe& recipe) {
  for (const NamedRecipe& preset : kRecipePresets) {
    if (preset.recipe == recipe) return std::string(preset.name);
  }
  return fmt::format("params={},grads={},master={},rounding={},moments={},loss-scaling={}{}{}",
                     recipe.param_dtype, recipe.grad_dtype, to_string(recipe.master),
                     to_string(recipe.rounding), recipe.moment_dtype, to_string(recipe.loss_scaling),
                     recipe.products == Products::fp8 ? ",products=fp8" : "",
                     recipe.residual == ResidualDtype::fp32 ? ",residual=fp32" : "");
}

std::string to_string(Master master) { return std::string(kMasterNames[static_cast<int>(master)]); }
std::string to_string(Rounding rounding) { return std::string(kRoundingNames[static_cast<int>(rounding)]); }
std::string to_string(LossScaling scaling) {
  return std::string(kLossScalingNames[static_cast<int>(scaling)]);
}

double bytes_per_parameter(const Recipe& recipe, int ranks, int moments) {
  WG_REQUIRE(ranks >= 1, "bytes_per_parameter: needs at least 1 rank, got {}", ranks);
  const int64_t replicated = size_of(recipe.param_dtype) + size_of(recipe.grad_dtype);
  constexpr int64_t kGroup = kernels::kMomentGroup;
  const int64_t sharded = recipe.master_bytes(kGroup) + moments * recipe.moment_bytes(kGroup);
  return static_cast<double>(replicated) + static_cast<double>(sharded) / kGroup / ranks;
}

StateBytes state_bytes(const dist::Layout& layout, const Recipe& recipe, int moments) {
  StateBytes bytes;
  for (size_t b = 0; b < layout.buckets.size(); ++b) {
    const dist::Bucket& bucket = layout.buckets[b];
    const Recipe own = recipe.with_own(bucket.dtype);
    bytes.weights += bucket.elements * size_of(own.param_dtype);
    if (bucket.frozen) continue;
    bytes.grads += bucket.elements * size_of(bucket.grad_dtype);
    bytes.master += own.master_bytes(layout.shard_elements(b));
    bytes.moments += moments * own.moment_bytes(layout.shard_elements(b));
  }
  return bytes;
}

}  // namespace wg::optim
