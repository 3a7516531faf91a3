#include <widegrad/apps/data/prefetch.h>

namespace wg::data {

Prefetcher::Prefetcher(const Dataset& dataset, Device device, int64_t capacity, int64_t batches, Plan plan)
    : dataset_(dataset), device_(device), batches_(batches), plan_(std::move(plan)) {
  out_ = empty_batch(dataset.layout(), capacity, device);
  for (Slot& slot : slots_)
    slot.rows =
        out_.map([&](const Tensor& like) { return Tensor::pinned(like.shape(), like.dtype(), device); });
  reader_ = std::jthread([this](const std::stop_token& stop) { read_ahead(stop); });
}

Prefetcher::~Prefetcher() {
  reader_.request_stop();
  reader_.join();
  try {
    for (const Slot& slot : slots_) slot.copied.synchronize();
  } catch (const Error&) {
    // A device that has failed copies no more, and whoever uses it next reports why.
  }
}

void Prefetcher::wait_for(int64_t number) {
  WG_REQUIRE(number < batches_ && number <= taken_ + kMaxAhead, "Prefetcher: batch {} is not being read",
             number);
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return filled_ > number || failure_; });
  if (filled_ <= number) std::rethrow_exception(failure_);
}

Batch Prefetcher::next() {
  WG_REQUIRE(taken_ < batches_, "Prefetcher: all {} batches have been taken", batches_);
  const int64_t oldest = taken_ - kCopiesInFlight;
  if (oldest >= 0) slots_[oldest % kSlots].copied.synchronize();
  {
    const std::lock_guard lock(mutex_);
    released_ = std::max(released_, oldest + 1);
    changed_.notify_all();
  }
  wait_for(taken_);
  Slot& slot = slots_[taken_++ % kSlots];
  const Batch rows = slot.rows.slice(0, slot.count);
  Batch out = out_.slice(0, slot.count);
  out.inputs.copy_from_async(rows.inputs);
  out.targets.copy_from_async(rows.targets);
  for (const auto& [name, field] : out.fields) field.copy_from_async(rows.fields.at(name));
  slot.copied.record(Stream::current(device_));
  return out;
}

void Prefetcher::read_ahead(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  for (int64_t number = 0; number < batches_ && !failure_; ++number) {
    changed_.wait(lock, stop, [&] { return number < released_ + kSlots; });
    if (stop.stop_requested()) return;
    lock.unlock();
    try {
      const std::vector<int64_t> indices = plan_(number);
      Slot& slot = slots_[number % kSlots];
      read_batch_into(slot.rows, dataset_, indices);
      slot.count = std::ssize(indices);
      lock.lock();
      ++filled_;
    } catch (...) {
      lock.lock();
      failure_ = std::current_exception();
    }
    changed_.notify_all();
  }
}

}  // namespace wg::data
