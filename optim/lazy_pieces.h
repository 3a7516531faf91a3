// How each rank makes its own piece of a lazy parameter. Ranks with different files or seeds would then train
// a mixture, so a witness makes the piece too: the rank half the job away, which is on another machine if
// there is one.
#pragma once

#include <vector>

#include <widegrad/autograd/variable.h>
#include <widegrad/dist/buckets.h>
#include <widegrad/dist/communicator.h>

namespace wg::optim::detail {

class LazyPieces {
 public:
  LazyPieces(const dist::Layout& layout, dist::Communicator& ranks)
      : layout_(layout), ranks_(ranks), digests_(2 * layout.parameters.size()) {}

  /// This rank's piece of the layout's parameter `index`, in fp32 on the CPU. Undefined if it is empty or has
  /// no values.
  Tensor make(size_t index, const Variable& parameter);
  /// Refuses pieces that their witnesses made otherwise. Collective.
  void require_agreement() const;

 private:
  /// Stands for values. It is no checksum, since machines may round random initial values differently.
  struct Digest {
    double sum = 0, squares = 0;
  };

  static Digest digest(const Tensor& values);
  int watched_by(int rank) const { return (rank + ranks_.size() / 2) % ranks_.size(); }

  const dist::Layout& layout_;
  dist::Communicator& ranks_;
  std::vector<Digest> digests_;  // for each parameter: of the own piece, and of the watched rank's
};

}  // namespace wg::optim::detail
