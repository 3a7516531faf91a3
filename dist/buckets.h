// Where parameters lie in flat buckets, and which rank owns which elements. It needs only names and shapes,
// so a layout can be planned without allocating a model.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <widegrad/core/allocator.h>
#include <widegrad/core/dtype.h>
#include <widegrad/core/shape.h>

namespace wg::dist {

/// Parameters and shards start on multiples of this many elements, which aligns them in every float dtype.
inline constexpr int64_t kSlotElements = kAlignment / 2;
inline constexpr int64_t kDefaultBucketElements = int64_t{1} << 23;

struct ParameterSpec {
  std::string name;
  Shape shape;
  DType grad_dtype = DType::fp32;
  bool frozen = false;
  size_t rule = 0;                  ///< Which of its optimizer's rules updates it.
  std::optional<DType> dtype = {};  ///< Of its weights, if that is not the recipe's.
  double lr_scale = 1;
  std::optional<double> weight_decay = {};  ///< Its group's, if that has one.
};

/// The block that a parameter belongs to, such as "blocks.3" for "blocks.3.mlp.up.weight": its name up to the
/// first word that is a number, or else up to the first that ends in one. Empty if there is none.
std::string_view block_name(std::string_view parameter);

/// A parameter's place.
struct Slot {
  size_t bucket = 0;
  int64_t offset = 0;  ///< In elements.
};

/// Parameters that are reduced and gathered together. They agree in dtypes, rule and being frozen.
struct Bucket {
  std::vector<size_t> parameters;  ///< Indices into Layout::parameters, by rising offset.
  int64_t elements = 0;            ///< With padding, so that it divides into equal, aligned shards.
  DType grad_dtype = DType::fp32;
  bool frozen = false;  ///< It has weights alone.
  size_t rule = 0;
  size_t block = 0;  ///< From 1 in a layout by blocks, where 0 is for what lies outside them.
  std::optional<DType> dtype = {};
};

/// The part of a parameter that one rank owns. It may be empty.
struct Piece {
  int64_t first = 0;   ///< In the parameter.
  int64_t offset = 0;  ///< In the rank's shard of the bucket.
  int64_t count = 0;
};

struct Layout {
  /// A bucket takes parameters until it has `bucket_elements`; a parameter is never cut between two.
  /// With `by_blocks`, each block has buckets of its own, of any size.
  Layout(std::vector<ParameterSpec> specs, int rank_count, int64_t bucket_elements = kDefaultBucketElements,
         bool by_blocks = false);

  int64_t shard_elements(size_t bucket) const { return buckets[bucket].elements / ranks; }
  Piece piece(size_t parameter, int rank) const;
  /// The ranks whose piece is not empty, in order.
  std::vector<int> owners(size_t parameter) const;
  /// The number of parameter elements, without padding.
  int64_t elements() const;

  std::vector<ParameterSpec> parameters;
  std::vector<Slot> slots;  ///< One per parameter.
  /// In the order in which a backward pass completes them, if the forward pass uses `parameters` in order.
  std::vector<Bucket> buckets;
  int ranks;
  size_t blocks = 0;
};

}  // namespace wg::dist
