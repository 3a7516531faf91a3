// Precision recipes: the dtypes of weights, gradients and optimizer state, and the memory that they take.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include <widegrad/dist/buckets.h>
#include <widegrad/kernels/master.h>

namespace wg::optim {

using kernels::Master;
using kernels::Rounding;

enum class LossScaling : uint8_t { none, dynamic };

/// What the projections multiply in. An Optimizer sees no layers, so it only checks that nn::use_fp8()
/// agrees.
enum class Products : uint8_t { params, fp8 };

/// The dtype of a model's residual stream and of its gradient: see nn::Residual.
enum class ResidualDtype : uint8_t { params, fp32 };

/// The fields are independent. The defaults are the preset "bf16-master".
struct Recipe {
  DType param_dtype = DType::bf16;
  DType grad_dtype = DType::fp32;  ///< Unless a parameter has its own.
  Master master = Master::fp32;
  Rounding rounding = Rounding::nearest;
  DType moment_dtype = DType::fp32;  ///< int8 is codes in groups: see kernels/moment_codes.h.
  LossScaling loss_scaling = LossScaling::none;
  Products products = Products::params;
  ResidualDtype residual = ResidualDtype::params;

  bool operator==(const Recipe&) const = default;

  /// Refuses a combination that makes no sense, with the reason.
  void validate() const;
  /// For a parameter with a dtype of its own, if it has one. In 16 bits it gets an fp32 master.
  Recipe with_own(std::optional<DType> dtype) const;
  /// Of a master and of one moment, for this many elements, which fill whole groups.
  int64_t master_bytes(int64_t elements) const;
  int64_t moment_bytes(int64_t elements) const;
};

struct NamedRecipe {
  std::string_view name;
  Recipe recipe;
};

std::span<const NamedRecipe> recipe_presets();

/// Takes a preset's name, fields, or a name and then fields that change it: "bf16-grads,master=none". The
/// fields are params, grads, master, rounding, moments, loss-scaling, products and residual. The result is
/// valid.
Recipe parse_recipe(std::string_view text);
/// The preset's name if there is one, otherwise every field. parse_recipe() reads either.
std::string to_string(const Recipe& recipe);

std::string to_string(Master master);
std::string to_string(Rounding rounding);
std::string to_string(LossScaling scaling);

/// Bytes per parameter on each of `ranks` ranks, for a rule with that many moments: AdamW has two.
double bytes_per_parameter(const Recipe& recipe, int ranks = 1, int moments = 2);

/// The bytes on one rank, padding included. They are the same on every rank.
struct StateBytes {
  int64_t weights = 0;
  int64_t grads = 0;
  int64_t master = 0;
  int64_t moments = 0;

  int64_t total() const { return weights + grads + master + moments; }
};

StateBytes state_bytes(const dist::Layout& layout, const Recipe& recipe, int moments = 2);

}  // namespace wg::optim

template <>
struct fmt::formatter<wg::optim::Recipe> : wg::detail::FormatAsString<wg::optim::Recipe> {};
