#include <cmath>

#include <widegrad/autograd/leaves.h>
#include <widegrad/kernels/copy.h>
#include <widegrad/kernels/lazy.h>
#include <widegrad/optim/lazy_pieces.h>

namespace wg::optim::detail {

LazyPieces::Digest LazyPieces::digest(const Tensor& values) {
  Digest result;
  if (!values.defined()) return result;
  const auto* const data = values.data<float>();
  for (int64_t i = 0, count = values.numel(); i < count; ++i) {
    const double term = double(data[i]) * double(1 + i % 101);  // so that the order counts
    result.sum += term;
    result.squares += term * term;
  }
  return result;
}

Tensor LazyPieces::make(size_t index, const Variable& parameter) {
  const Tensor flat = wg::detail::stored_value(parameter).view({parameter.numel()});
  const auto piece_of = [&](int rank) {
    const dist::Piece piece = layout_.piece(index, rank);
    if (piece.count == 0 || kernels::is_unset(flat)) return Tensor();
    return kernels::cast(kernels::values_of(flat.slice(0, piece.first, piece.first + piece.count)),
                         DType::fp32);
  };
  if (ranks_.size() == 1) return piece_of(0);
  digests_[2 * index + 1] = digest(piece_of(watched_by(ranks_.rank())));
  Tensor own = piece_of(ranks_.rank());
  digests_[2 * index] = digest(own);
  return own;
}

void LazyPieces::require_agreement() const {
  if (ranks_.size() == 1) return;
  const size_t bytes = digests_.size() * sizeof(Digest);
  const std::vector<std::string> all =
      ranks_.all_gather_text({reinterpret_cast<const char*>(digests_.data()), bytes}, "lazy weights");
  std::vector<std::vector<Digest>> digests(all.size(), std::vector<Digest>(digests_.size()));
  for (size_t rank = 0; rank < all.size(); ++rank)
    all[rank].copy(reinterpret_cast<char*>(digests[rank].data()), bytes);
  for (size_t p = 0; p < layout_.parameters.size(); ++p) {
    for (int rank = 0; rank < ranks_.size(); ++rank) {
      const Digest seen = digests[rank][2 * p + 1], made = digests[watched_by(rank)][2 * p];
      const bool differ = std::abs(seen.sum - made.sum) > 1e-5 * std::sqrt(made.squares);
      WG_REQUIRE(!differ,
                 "optimizer: rank {} and rank {} have different values for '{}'; give every rank the same "
                 "model files and the same seed",
                 rank, watched_by(rank), layout_.parameters[p].name);
    }
  }
}

}  // namespace wg::optim::detail
