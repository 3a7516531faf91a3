#include <algorithm>
#include <cmath>

#include <widegrad/apps/data/mixed_dataset.h>
#include <widegrad/apps/data/order.h>

namespace wg::data {
namespace {

std::string layout_text(const ExampleLayout& layout) {
  std::string text = fmt::format("input {}{}, target {}{}", layout.input_dtype, layout.input_shape,
                                 layout.target_dtype, layout.target_shape);
  for (const auto& [name, field] : layout.fields)
    text += fmt::format(", {} {}{}", name, field.dtype, field.shape);
  return text;
}

}  // namespace

MixedDataset::MixedDataset(std::vector<Part> parts) : parts_(std::move(parts)) {
  WG_REQUIRE(!parts_.empty(), "MixedDataset: needs at least one part");
  double largest = 0;
  for (const auto& [data, weight] : parts_) {
    const size_t number = starts_.size();
    WG_REQUIRE(data && data->size() > 0, "MixedDataset: part {} has no examples", number);
    WG_REQUIRE(weight > 0 && std::isfinite(weight),
               "MixedDataset: the weight of part {} must be finite and above 0, got {}", number, weight);
    const std::string first = layout_text(parts_[0].data->layout()), own = layout_text(data->layout());
    WG_REQUIRE(own == first, "MixedDataset: part 1 has {}, but part {} has {}", first, number, own);
    starts_.push_back(starts_.back() + data->size());
    largest = std::max(largest, weight);
  }
  // Whole numbers make the order the same on every machine, and for 3 and 1 as for 0.3 and 0.1.
  for (const Part& part : parts_) {
    const int64_t units = std::llround(part.weight / largest * 0x1p32);
    weight_sums_.push_back(weight_sums_.back() + std::max<int64_t>(units, 1));
  }
}

// The parts are halved again and again. Of the first n positions that fall to a group, its first half gets
// its share of n, rounded. So a position belongs to the half whose count it raises, and that count is its
// position within the half. Saved runs depend on this exact order.
int64_t MixedDataset::example_at(int64_t position, uint64_t seed) const {
  WG_REQUIRE(position >= 0, "MixedDataset: position {} is negative", position);
  size_t first = 0;
  for (size_t end = parts_.size(); end - first > 1;) {
    const size_t middle = (first + end) / 2;
    const int64_t half = weight_sums_[middle] - weight_sums_[first],
                  whole = weight_sums_[end] - weight_sums_[first];
    const auto in_first_half = [&](int64_t n) {
      return static_cast<int64_t>((__extension__ __int128{n} * half + whole / 2) / whole);
    };
    const int64_t before = in_first_half(position);
    if (in_first_half(position + 1) > before) {
      position = before;
      end = middle;
    } else {
      position -= before;
      first = middle;
    }
  }
  // Parts of one size must not be shuffled alike.
  constexpr uint64_t kSeedStride = 0x9E3779B97F4A7C15;
  const EpochOrder order(starts_[first + 1] - starts_[first], seed + first * kSeedStride);
  return starts_[first] + order[position];
}

double MixedDataset::share(size_t part) const {
  WG_REQUIRE(part < parts_.size(), "MixedDataset: there is no part {} among {}", part, parts_.size());
  return double(weight_sums_[part + 1] - weight_sums_[part]) / double(weight_sums_.back());
}

std::pair<const Dataset*, int64_t> MixedDataset::locate(int64_t index) const {
  WG_REQUIRE(index >= 0 && index < size(), "example {} is outside a data set of {}", index, size());
  const auto part = std::ranges::upper_bound(starts_, index) - starts_.begin() - 1;
  return {parts_[part].data.get(), index - starts_[part]};
}

void MixedDataset::read(int64_t index, const Tensor& input, const Tensor& target) const {
  const auto [part, own] = locate(index);
  part->read(own, input, target);
}

int64_t MixedDataset::target_count(int64_t index) const {
  const auto [part, own] = locate(index);
  return part->target_count(own);
}

void MixedDataset::read_fields(int64_t index, const Fields& fields) const {
  const auto [part, own] = locate(index);
  part->read_fields(own, fields);
}

Fingerprint MixedDataset::fingerprint() const {
  Fingerprint facts;
  for (size_t i = 0; i < parts_.size(); ++i) {
    const std::string prefix = fmt::format("source_{}.", i + 1);
    for (const auto& [key, value] : parts_[i].data->fingerprint()) facts[prefix + key] = value;
    facts[prefix + "share"] = fmt::format("{:.10g}", share(i));
  }
  return facts;
}

std::vector<int64_t> examples_at(const Dataset& data, uint64_t seed, int64_t first, int64_t count) {
  const auto* mixed = dynamic_cast<const MixedDataset*>(&data);
  if (mixed == nullptr) return EpochOrder(data.size(), seed).indices(first, count);
  std::vector<int64_t> indices(count);
  for (int64_t& index : indices) index = mixed->example_at(first++, seed);
  return indices;
}

}  // namespace wg::data
