#include <algorithm>
#include <cstring>

#include <widegrad/apps/run/together.h>
#include <widegrad/apps/train/tally.h>
#include <widegrad/kernels/copy.h>

namespace wg::train {
namespace {

// The places in a transfer. Each known metric then has two: its sum, and the number of ranks that logged it.
constexpr int64_t kLossPlace = 0, kStopVotePlace = 1, kNewNameVotePlace = 2, kCountPlace = 3;
constexpr int64_t metric_place(int64_t number) { return 4 + 2 * number; }

/// Precedes each name in the text that ranks exchange.
struct PackedMetric {
  double value;
  size_t name_bytes;
};

}  // namespace

NamedValues sum_over_ranks(dist::Communicator& communicator, std::string_view label,
                           const std::function<NamedValues()>& compute) {
  const auto pack = [&] {
    std::string text;
    for (const auto& [name, value] : compute()) {
      require_metric_name(name);
      const PackedMetric packed = {value, name.size()};
      text.append(reinterpret_cast<const char*>(&packed), sizeof packed).append(name);
    }
    return text;
  };
  NamedValues sums;
  for (const std::string& text : together(communicator, label, pack)) {
    PackedMetric packed = {};
    for (size_t at = 0; at < text.size(); at += sizeof packed + packed.name_bytes) {
      std::memcpy(&packed, text.data() + at, sizeof packed);
      sums[text.substr(at + sizeof packed, packed.name_bytes)] += packed.value;
    }
  }
  return sums;
}

NamedValues means_of(const NamedValues& sums, double count, const std::set<std::string>& of_layers,
                     double targets) {
  NamedValues means;
  for (const auto& [name, sum] : sums) {
    if (const double divisor = of_layers.contains(name) ? targets : count; divisor > 0)
      means[name] = sum / divisor;
  }
  return means;
}

Tally::Tally(dist::Communicator& communicator)
    : communicator_(communicator), readback_(Stream::create(communicator.device())) {
  for (Transfer& transfer : transfers_) resize(transfer, metric_place(0));
}

void Tally::resize(Transfer& transfer, int64_t size) const {
  transfer.on_device = Tensor::empty({size}, DType::fp32, communicator_.device());
  transfer.on_host = Tensor::pinned({size}, DType::fp32, communicator_.device());
  transfer.on_device.record_stream(readback_);
  transfer.on_host.record_stream(readback_);
}

void Tally::start(int64_t step, const Tensor& loss, const Tensor& count,
                  const std::map<std::string, Tensor>& metrics, bool stop_wanted) {
  Transfer& transfer = transfers_[step % 2];
  transfer.known = std::ssize(names_);
  transfer.new_names.clear();
  for (const auto& metric : metrics) {
    if (std::ranges::count(names_, metric.first) == 0) transfer.new_names.push_back(metric.first);
  }
  const int64_t shared = metric_place(transfer.known), size = shared + std::ssize(transfer.new_names);
  if (size != transfer.on_device.numel()) resize(transfer, size);

  const auto place = [&](int64_t index) { return transfer.on_device.select(0, index); };
  kernels::fill(transfer.on_device, 0);
  kernels::copy_into(place(kLossPlace), loss);
  if (count.defined()) kernels::copy_into(place(kCountPlace), count);
  if (stop_wanted) kernels::fill(place(kStopVotePlace), 1);
  if (size > shared) kernels::fill(place(kNewNameVotePlace), 1);
  for (int64_t i = 0; i < transfer.known; ++i) {
    if (!metrics.contains(names_[i])) continue;
    kernels::copy_into(place(metric_place(i)), metrics.at(names_[i]));
    kernels::fill(place(metric_place(i) + 1), 1);
  }
  for (int64_t i = shared; i < size; ++i)
    kernels::copy_into(place(i), metrics.at(transfer.new_names[i - shared]));

  transfer.filled.record(Stream::current(communicator_.device()));
  transfer.sum = communicator_.all_reduce(transfer.on_device.slice(0, 0, shared), "loss");
  // The sum queues behind the weights' all-gathers, so the next forward pass must not wait for it: a GPU
  // waits on a stream of its own, and the CPU when it collects the step.
  if (communicator_.device().is_cuda()) copy_to_host(transfer);
}

void Tally::copy_to_host(Transfer& transfer) const {
  const StreamScope scope(readback_);
  readback_.wait(transfer.filled);
  transfer.sum.wait();
  transfer.on_host.copy_from_async(transfer.on_device);
  transfer.copied.record(readback_);
}

Tally::Totals Tally::collect(int64_t step) {
  Transfer& transfer = transfers_[step % 2];
  if (communicator_.device().is_cpu()) copy_to_host(transfer);
  transfer.copied.synchronize();
  const float* sums = transfer.on_host.data<float>();

  Totals totals{
      .loss = sums[kLossPlace], .count = sums[kCountPlace], .stop_wanted = sums[kStopVotePlace] > 0};
  if (sums[kNewNameVotePlace] > 0) {
    totals.metrics = sum_over_ranks(communicator_, "new metrics", [&] {
      NamedValues own;
      const float* value = sums + metric_place(transfer.known);
      for (const std::string& name : transfer.new_names) own[name] = *value++;
      return own;
    });
    for (const auto& metric : totals.metrics) {
      if (std::ranges::count(names_, metric.first) == 0) names_.push_back(metric.first);
    }
  }
  for (int64_t i = 0; i < transfer.known; ++i) {
    if (sums[metric_place(i) + 1] > 0) totals.metrics[names_[i]] = sums[metric_place(i)];
  }
  return totals;
}

}  // namespace wg::train
