// Several data sets as one, each with its share of the examples that training takes.
#pragma once

#include <memory>
#include <vector>

#include <widegrad/apps/data/dataset.h>

namespace wg::data {

/// Its examples are those of the first part, then those of the second, and so on. The weights act through
/// example_at(), which the trainer follows in place of an EpochOrder.
class MixedDataset : public Dataset {
 public:
  struct Part {
    std::shared_ptr<const Dataset> data;
    double weight = 1;  ///< Above 0. Only the ratios matter.
  };

  /// The parts have examples, and one layout.
  explicit MixedDataset(std::vector<Part> parts);

  /// The example at `position` of an endless stream, in which each part is visited one shuffled epoch after
  /// another. In any stretch, a part's count is off its share by less than log2(parts), rounded up.
  int64_t example_at(int64_t position, uint64_t seed) const;
  /// The fraction of that stream which comes from a part.
  double share(size_t part) const;
  const std::vector<Part>& parts() const { return parts_; }

  int64_t size() const override { return starts_.back(); }
  ExampleLayout layout() const override { return parts_[0].data->layout(); }
  void read(int64_t index, const Tensor& input, const Tensor& target) const override;
  int64_t target_count(int64_t index) const override;
  Fingerprint fingerprint() const override;
  void read_fields(int64_t index, const Fields& fields) const override;

 private:
  /// The part that holds an example, and its index there.
  std::pair<const Dataset*, int64_t> locate(int64_t index) const;

  std::vector<Part> parts_;
  /// Running sums from 0: of the parts' sizes, and of their weights as whole numbers.
  std::vector<int64_t> starts_ = {0}, weight_sums_ = {0};
};

/// The examples that a run with this seed takes from position `first` on, from any data set.
std::vector<int64_t> examples_at(const Dataset& data, uint64_t seed, int64_t first, int64_t count);

}  // namespace wg::data
