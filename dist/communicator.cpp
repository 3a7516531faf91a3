#include <algorithm>
#include <array>

#include <widegrad/core/stream.h>
#include <widegrad/dist/communicator.h>

namespace wg::dist {
namespace {

class LoneCommunicator final : public Communicator {
 public:
  explicit LoneCommunicator(Device device) : Communicator(0, 1, device) {}
  void synchronize(std::string_view /*label*/) override { wg::synchronize(device()); }

 private:
  Work issue(Collective /*collective*/) override { return {}; }
};

}  // namespace

std::shared_ptr<Communicator> Communicator::alone(Device device) {
  return std::make_shared<LoneCommunicator>(device);
}

Tensor Communicator::shard(const Tensor& buffer) const {
  WG_REQUIRE(buffer.numel() % size_ == 0, "shard: {} does not divide among {} ranks; pad it",
             describe(buffer), size_);
  const int64_t count = buffer.numel() / size_;
  return buffer.view({buffer.numel()}).slice(0, rank_ * count, (rank_ + 1) * count);
}

Work Communicator::reduce_scatter(const Tensor& buffer, std::string_view label) {
  return check_and_issue(Kind::reduce_scatter, buffer, 0, label);
}

Work Communicator::all_gather(const Tensor& buffer, std::string_view label) {
  return check_and_issue(Kind::all_gather, buffer, 0, label);
}

Work Communicator::all_reduce(const Tensor& tensor, std::string_view label) {
  return check_and_issue(Kind::all_reduce, tensor, 0, label);
}

Work Communicator::broadcast(const Tensor& tensor, int root, std::string_view label) {
  return check_and_issue(Kind::broadcast, tensor, root, label);
}

Work Communicator::check_and_issue(Kind kind, const Tensor& tensor, int root, std::string_view label) {
  constexpr std::array kNames{"reduce-scatter", "all-gather", "all-reduce", "broadcast"};
  std::string name = fmt::format("{} ({})", kNames.at(static_cast<size_t>(kind)), label);
  WG_REQUIRE(tensor.defined(), "{}: the tensor is undefined", name);
  WG_REQUIRE(tensor.device() == device_ && tensor.is_contiguous(),
             "{}: needs a contiguous tensor on {}, got {}", name, device_, describe(tensor));
  WG_REQUIRE(tensor.dtype() != DType::int16 && tensor.dtype() != DType::int8,
             "{}: {} is not supported; use int32", name, tensor.dtype());
  WG_REQUIRE(root >= 0 && root < size_, "{}: root {} is not one of the {} ranks", name, root, size_);
  const bool sharded = kind == Kind::reduce_scatter || kind == Kind::all_gather;
  WG_REQUIRE(!sharded || tensor.numel() % size_ == 0, "{}: {} does not divide among {} ranks; pad it", name,
             describe(tensor), size_);
  if (tensor.numel() == 0) return {};
  return issue({kind, tensor.view({tensor.numel()}), root, std::move(name)});
}

void Communicator::barrier(std::string_view label) {
  all_reduce(Tensor::zeros({1}, DType::int32, device_), label).wait();
  synchronize(label);
}

std::vector<std::string> Communicator::all_gather_text(std::string_view text, std::string_view label) {
  const auto gather = [&](const Tensor& mine) {
    const Tensor all = Tensor::empty({size_ * mine.numel()}, mine.dtype(), device_);
    shard(all).copy_from(mine);
    all_gather(all, label).wait();
    synchronize(label);
    return all.to(Device::cpu());
  };
  // The copies in gather() make the host wait without a limit, so nothing may be left on the stream.
  synchronize(label);
  const auto lengths = gather(Tensor::from_vector<int64_t>({std::ssize(text)})).to_vector<int64_t>();
  const int64_t width = std::max<int64_t>(1, *std::max_element(lengths.begin(), lengths.end()));
  std::vector<uint8_t> padded(text.begin(), text.end());
  padded.resize(width);
  const Tensor all = gather(Tensor::from_vector(padded));

  std::vector<std::string> texts;
  texts.reserve(size_);
  for (int rank = 0; rank < size_; ++rank) {
    texts.emplace_back(reinterpret_cast<const char*>(all.bytes()) + rank * width, lengths[rank]);
  }
  return texts;
}

}  // namespace wg::dist
