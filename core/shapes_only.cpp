#include <algorithm>
#include <utility>

#include <sys/mman.h>

#include <widegrad/core/format.h>
#include <widegrad/core/storage.h>

namespace wg {
namespace {
thread_local std::shared_ptr<ShapesOnly::Counts> innermost_counts;
}

ShapesOnly::ShapesOnly(Device planned)
    : counts_(std::make_shared<Counts>(Counts{planned})), outer_(std::exchange(innermost_counts, counts_)) {}

ShapesOnly::~ShapesOnly() {
  counts_->open = false;
  innermost_counts = outer_;
}

const std::shared_ptr<ShapesOnly::Counts>& shapes_only() { return innermost_counts; }

detail::Placeholder::Placeholder(int64_t bytes, Device device) : counts_(shapes_only()), bytes_(bytes) {
  WG_REQUIRE(device.is_cpu(),
             "tensors are on the CPU while only shapes are counted, got one on {}; take the device from an "
             "input or from nn::build_options()",
             device);
  WG_REQUIRE(bytes <= (int64_t{1} << 62) - counts_->live_bytes, "the tensors take more than 2^62 bytes");
  counts_->live_bytes += bytes;
  counts_->peak_bytes = std::max(counts_->peak_bytes, counts_->live_bytes);
}

detail::Placeholder::~Placeholder() {
  counts_->live_bytes -= bytes_;
  if (zeros_ != nullptr) munmap(zeros_, bytes_);
}

std::byte* detail::Placeholder::data() const {
  WG_REQUIRE(counts_->open,
             "a tensor that was made while only shapes were counted has no values; keep it in the model, and "
             "not in a static variable");
  if (zeros_ != nullptr || bytes_ == 0) return zeros_;
  void* const pages =
      mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) throw OutOfMemory(fmt::format("cannot map a tensor of {}", format_bytes(bytes_)));
  return zeros_ = static_cast<std::byte*>(pages);
}

}  // namespace wg
