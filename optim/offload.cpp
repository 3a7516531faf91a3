#include <algorithm>
#include <utility>

#include <widegrad/core/runtime.h>
#include <widegrad/optim/offload.h>

namespace wg::optim::detail {

Tensor make_shard(int64_t elements, DType dtype, Device device, bool offloaded) {
  if (!offloaded || device.is_cpu()) return Tensor::zeros({elements}, dtype, device);
  Tensor shard = Tensor::pinned({elements}, dtype, device);
  // The GPU clears host memory several times as fast as one thread does.
  const Tensor zeros = Tensor::zeros({std::min(elements, kSliceElements)}, dtype, device);
  for (int64_t begin = 0; begin < elements; begin += kSliceElements) {
    const int64_t count = std::min(kSliceElements, elements - begin);
    shard.slice(0, begin, begin + count).copy_from_async(zeros.slice(0, 0, count));
  }
  synchronize(device);
  return shard;
}

HostCopy::HostCopy(const Tensor& to, const Tensor& from) : to_(to), from_(from) {
  const Device gpu = to.device().is_cuda() ? to.device() : from.device();
  static const Stream kToDevice = Stream::create(gpu), kToHost = Stream::create(gpu);
  stream_ = to.device().is_cuda() ? kToDevice : kToHost;
  Event ready;
  ready.record(Stream::current(gpu));
  stream_.wait(ready);
  // Tensor::copy_from_async() would have the allocator hold both back until the host sees the copy end.
  wg::detail::gpu_runtime(gpu).copy(to.mutable_bytes(), to.device(), from.bytes(), from.device(), to.nbytes(),
                                    stream_.native());
  done_.record(stream_);
}

HostCopy& HostCopy::operator=(HostCopy&& other) noexcept {
  std::swap(to_, other.to_);
  std::swap(from_, other.from_);
  std::swap(stream_, other.stream_);
  std::swap(done_, other.done_);
  return *this;
}

HostCopy::~HostCopy() {
  // Only after an exception has nothing waited.
  to_.record_stream(stream_);
  from_.record_stream(stream_);
}

void HostCopy::wait() {
  if (!to_.defined()) return;
  Stream::current(stream_.device()).wait(done_);
  to_ = from_ = {};
}

void UpdateQueue::push(kernels::Update update, const Apply& apply) {
  Job job{.apply = apply};
  const auto bring = [&](Tensor& operand, bool written) {
    if (!operand.defined() || operand.device() == device_) return;
    const Tensor copy = Tensor::empty(operand.shape(), operand.dtype(), device_);
    // Even what the kernel only writes comes along, since in a skipped step it writes nothing.
    job.arrivals.emplace_back(copy, operand);
    if (written) job.results.emplace_back(operand, copy);
    operand = copy;
  };
  bring(update.grads, false);
  bring(update.weights, true);
  bring(update.master, true);
  for (Tensor& moment : update.moments) bring(moment, true);
  for (Tensor& scales : update.scales) bring(scales, true);
  job.update = std::move(update);
  flush();
  const bool at_hand = job.arrivals.empty();
  next_ = std::move(job);
  if (at_hand) flush();
}

void UpdateQueue::then(std::function<void()> action) {
  next_ ? next_->actions.push_back(std::move(action)) : action();
}

void UpdateQueue::flush() {
  if (!next_) return;
  Job job = std::move(*next_);
  next_.reset();
  for (HostCopy& copy : job.arrivals) copy.wait();
  job.apply(job.update);
  std::vector<HostCopy> earlier = std::exchange(leaving_, {});
  for (const auto& [home, copy] : job.results) leaving_.emplace_back(home, copy);
  for (const auto& action : job.actions) action();
  for (HostCopy& copy : earlier) copy.wait();
}

void UpdateQueue::finish() {
  flush();
  for (HostCopy& copy : leaving_) copy.wait();
  leaving_.clear();
}

}  // namespace wg::optim::detail
