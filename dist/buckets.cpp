#include <algorithm>
#include <map>
#include <optional>

#include <widegrad/dist/buckets.h>

namespace wg::dist {

std::string_view block_name(std::string_view parameter) {
  std::string_view ends_in_digit;
  for (size_t begin = 0; begin < parameter.size();) {
    const size_t end = std::min(parameter.find('.', begin), parameter.size());
    const std::string_view word = parameter.substr(begin, end - begin);
    const size_t letter = word.find_last_not_of("0123456789");
    if (!word.empty() && letter == std::string_view::npos) return parameter.substr(0, end);
    if (ends_in_digit.empty() && letter + 1 < word.size()) ends_in_digit = parameter.substr(0, end);
    begin = end + 1;
  }
  return ends_in_digit;
}

Layout::Layout(std::vector<ParameterSpec> specs, int rank_count, int64_t bucket_elements, bool by_blocks)
    : parameters(std::move(specs)), slots(parameters.size()), ranks(rank_count) {
  WG_REQUIRE(ranks >= 1, "layout: needs at least 1 rank, got {}", ranks);
  WG_REQUIRE(bucket_elements >= 1, "layout: bucket_elements is {}; it must be at least 1", bucket_elements);
  int64_t room = int64_t{1} << 56;  // Keeps every count of bytes within int64_t.

  std::map<std::string_view, size_t> numbers = {{"", 0}};
  std::vector<size_t> block_of(parameters.size());
  for (size_t p = 0; by_blocks && p < parameters.size(); ++p)
    block_of[p] = numbers.emplace(block_name(parameters[p].name), numbers.size()).first->second;
  blocks = numbers.size() - 1;

  // The backward pass meets the last parameter first. For each dtype of weights, one bucket is open for each
  // grad dtype and rule, and one for frozen parameters.
  std::map<std::pair<std::optional<DType>, std::optional<std::pair<DType, size_t>>>, size_t> open;
  for (size_t p = parameters.size(); p-- > 0;) {
    const ParameterSpec& spec = parameters[p];
    room -= spec.shape.numel();
    WG_REQUIRE(room >= 0, "layout: '{}' of shape {} brings the model past 2^56 parameters", spec.name,
               spec.shape);
    if (p + 1 < parameters.size() && block_of[p] != block_of[p + 1]) open.clear();
    const auto [entry, fresh] = open.emplace(
        std::pair(spec.dtype,
                  spec.frozen ? std::nullopt : std::optional(std::pair(spec.grad_dtype, spec.rule))),
        buckets.size());
    if (fresh) buckets.push_back({{}, 0, spec.grad_dtype, spec.frozen, spec.rule, block_of[p], spec.dtype});
    Bucket& bucket = buckets[entry->second];
    bucket.parameters.push_back(p);
    slots[p].offset = bucket.elements;
    bucket.elements += round_up(spec.shape.numel(), kSlotElements);
    if (bucket.block == 0 && bucket.elements >= bucket_elements) open.erase(entry);
  }

  std::ranges::sort(buckets, std::greater(), [](const Bucket& bucket) { return bucket.parameters.back(); });
  for (size_t b = 0; b < buckets.size(); ++b) {
    buckets[b].elements = round_up(std::max<int64_t>(buckets[b].elements, 1), kSlotElements * ranks);
    for (const size_t p : buckets[b].parameters) slots[p].bucket = b;
  }
}

Piece Layout::piece(size_t parameter, int rank) const {
  const Slot& slot = slots.at(parameter);
  const int64_t shard = shard_elements(slot.bucket);
  const int64_t begin = std::max(slot.offset, rank * shard);
  const int64_t end = std::min(slot.offset + parameters[parameter].shape.numel(), (rank + 1) * shard);
  if (begin >= end) return {};
  return {.first = begin - slot.offset, .offset = begin - rank * shard, .count = end - begin};
}

std::vector<int> Layout::owners(size_t parameter) const {
  std::vector<int> found;
  for (int rank = 0; rank < ranks; ++rank) {
    if (piece(parameter, rank).count > 0) found.push_back(rank);
  }
  return found;
}

int64_t Layout::elements() const {
  int64_t total = 0;
  for (const ParameterSpec& spec : parameters) total += spec.shape.numel();
  return total;
}

}  // namespace wg::dist
