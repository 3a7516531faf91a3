#include <algorithm>
#include <utility>

#include <widegrad/kernels/copy.h>
#include <widegrad/optim/matrices.h>
#include <widegrad/optim/monitor.h>
#include <widegrad/optim/sgd.h>
#include <widegrad/optim/updater.h>

namespace wg::optim::detail {

Updater::Updater(const Setup& setup, Shards& shards)
    : setup_(setup), shards_(shards), slices_(setup.layout.buckets.size()) {
  const Device device = setup.communicator->device();
  const Options& options = setup.options;
  control = Tensor::empty({sizeof(kernels::Control)}, DType::uint8, device);
  loss_scale = Tensor::empty({}, DType::fp32, device);
  lr = Tensor::zeros({}, DType::fp32, device);
  squares = Tensor::zeros({1}, DType::fp64, device);

  const int64_t longest = options.sharding.offload && device.is_cuda() ? kSliceElements : INT64_MAX;
  std::vector<kernels::Chunk> chunks;
  for (size_t b = 0; b < slices_.size(); ++b) {
    if (setup.layout.buckets[b].frozen) continue;
    std::vector<Slice>& slices = slices_[b];
    for (const size_t p : setup.layout.buckets[b].parameters) {
      for (kernels::Chunk chunk : setup.chunks(p)) {
        const int64_t end = round_up(chunk.offset + chunk.count, dist::kSlotElements);
        if (slices.empty() || end - slices.back().begin > longest)
          slices.push_back({.begin = chunk.offset, .first_chunk = std::ssize(chunks)});
        chunk.offset -= slices.back().begin;
        chunks.push_back(chunk);
        chunk_owners_.push_back(p);
        slices.back().end = end;
        slices.back().end_chunk = std::ssize(chunks);
      }
    }
  }
  const int64_t count = std::ssize(chunks);
  chunks_ = Tensor::from_bytes(std::as_bytes(std::span(chunks)), DType::uint8,
                               {count, sizeof(kernels::Chunk)}, DType::uint8, device);
  chunk_squares_ = Tensor::zeros({count, 1}, DType::fp32, device);
  if (options.diagnostics || loses_updates(options.recipe)) {
    chunk_tallies_ = Tensor::zeros({count, kernels::kTallyFields}, DType::fp32, device);
    tally = Tensor::zeros({kernels::kTallyFields}, DType::fp64, device);
  }
  if (options.diagnostics) find_block_runs();
}

void Updater::find_block_runs() {
  size_t chunk = 0;
  for (const dist::Bucket& bucket : setup_.layout.buckets) {
    for (const size_t p : bucket.frozen ? std::vector<size_t>() : bucket.parameters) {
      const std::string_view name = dist::block_name(setup_.layout.parameters[p].name);
      if (blocks.empty() || blocks.back() != name) blocks.emplace_back(name);
      while (chunk < chunk_owners_.size() && chunk_owners_[chunk] == p) ++chunk;
      block_ends_.resize(blocks.size());
      block_ends_.back() = static_cast<int64_t>(chunk);
    }
  }
  block_squares = Tensor::zeros({std::ssize(blocks)}, DType::fp64, lr.device());
}

void Updater::measure(size_t bucket, const Tensor& grads) const {
  for (const Slice& slice : slices_[bucket])
    kernels::square_chunks(slice.rows(chunk_squares_), slice.of(grads), slice.rows(chunks_));
}

kernels::Update Updater::operands(size_t bucket, const Slice& slice, const Tensor& grads,
                                  bool with_moments) const {
  const Options& options = setup_.options;
  kernels::Update update = {.weights = slice.of(shards_.shard(bucket, kWeightKind)),
                            .grads = slice.of(grads),
                            .master = slice.of(shards_.shard(bucket, kMasterKind)),
                            .format = shards_.format(bucket),
                            .rounding = shards_.recipe(bucket).rounding,
                            .chunks = slice.rows(chunks_),
                            .control = control,
                            .lr = lr,
                            .tallies = slice.rows(chunk_tallies_),
                            .tally_stride = options.diagnostics ? 1 : kSampleStride};
  const size_t moments = with_moments ? setup_.rules[setup_.layout.buckets[bucket].rule].moments.size() : 0;
  for (size_t k = 0; k < moments; ++k) {
    update.moments[k] = slice.of(shards_.shard(bucket, kFirstMomentKind + k));
    if (options.recipe.moment_dtype != DType::int8) continue;
    update.scales[k] = shards_.shard(bucket, kFirstMomentKind + moments + k)
                           .slice(0, slice.begin / kernels::kMomentGroup, slice.end / kernels::kMomentGroup);
  }
  return update;
}

void Updater::run(const GradientStore& gradients) {
  const dist::Layout& layout = setup_.layout;
  const Options& options = setup_.options;
  dist::Communicator& ranks = *setup_.communicator;
  // One number decides for all ranks: a non-finite gradient anywhere makes the sum of squares non-finite.
  kernels::total_rows(squares, chunk_squares_);
  ranks.all_reduce(squares, "gradient norm").wait();
  const bool scaled = options.recipe.loss_scaling == LossScaling::dynamic;
  kernels::decide_step({options.clip, scaled ? options.loss_scale_interval : 0}, control, loss_scale,
                       squares);

  // In the order of the next forward pass, which can begin while later buckets are still being gathered.
  UpdateQueue queue(ranks.device());
  const std::vector<std::vector<size_t>> rounds = matrix_rounds(layout, setup_.rules, ranks.device());
  auto round = rounds.begin();
  for (size_t b = slices_.size(); b-- > 0;) {
    if (layout.buckets[b].frozen) continue;
    const Rule& rule = setup_.rules[layout.buckets[b].rule];
    if (rule.direction) {
      if (round->back() == b) update_matrices(*round++, gradients, queue);
      continue;
    }
    for (const Slice& slice : slices_[b])
      queue.push(operands(b, slice, gradients.shard(b), true), rule.apply);
    queue.then([this, b] { shards_.publish(b); });
  }
  queue.finish();

  if (tally.defined()) kernels::total_rows(tally, chunk_tallies_);
  if (!options.diagnostics) return;
  ranks.all_reduce(tally, "update diagnostics").wait();
  for (int64_t i = 0; i < std::ssize(blocks); ++i)
    kernels::total_rows(block_squares.slice(0, i, i + 1),
                        chunk_squares_.slice(0, i > 0 ? block_ends_[i - 1] : 0, block_ends_[i]));
  ranks.all_reduce(block_squares, "blocks' gradient norms").wait();
}

/// The shards stay as they are. A matrix comes to its owner in an all-gather, and its direction goes back in
/// a reduce-scatter to which the other ranks add zeros.
void Updater::update_matrices(const std::vector<size_t>& buckets, const GradientStore& gradients,
                              UpdateQueue& queue) {
  dist::Communicator& ranks = *setup_.communicator;
  const auto rule_of = [&](size_t b) -> const Rule& { return setup_.rules[setup_.layout.buckets[b].rule]; };
  const auto zeros_like = [&](size_t b) {
    return Tensor::zeros({setup_.layout.buckets[b].elements}, rule_of(b).matrix_dtype, ranks.device());
  };
  const auto stacks = own_stacks(setup_.layout, setup_.parameters, buckets, ranks.rank(), ranks.device());
  std::vector<Tensor> values;
  values.reserve(stacks.size());
  for (const std::vector<Matrix>& stack : stacks) {
    values.push_back(Tensor::empty(stack[0].shape.inserted(0, std::ssize(stack)),
                                   rule_of(stack[0].bucket).matrix_dtype, ranks.device()));
  }
  // Calls visit(in the bucket, in its stack) for each of this rank's matrices in a bucket.
  const auto each_own = [&](size_t b, const Tensor& whole, const auto& visit) {
    for (size_t s = 0; s < stacks.size(); ++s) {
      for (int64_t i = 0; i < std::ssize(stacks[s]); ++i) {
        const Matrix& matrix = stacks[s][i];
        if (matrix.bucket == b) visit(whole.carve(matrix.offset, matrix.shape), values[s].select(0, i));
      }
    }
  };

  for (const size_t b : buckets) {
    const Tensor whole = zeros_like(b);
    for (const Slice& slice : slices_[b]) {
      // The kernel adds what the rule returns to these zeros, as it would to weights without a master.
      const kernels::Update all = operands(b, slice, gradients.shard(b), true);
      queue.push({.weights = slice.of(ranks.shard(whole)),
                  .grads = all.grads,
                  .moments = all.moments,
                  .chunks = all.chunks,
                  .control = control,
                  .lr = lr,
                  .scales = all.scales},
                 rule_of(b).apply);
    }
    queue.flush();
    ranks.all_gather(whole, fmt::format("matrix bucket {}", b)).wait();
    each_own(b, whole, [](const Tensor& sent, const Tensor& own) { kernels::copy_into(own, sent); });
  }

  for (size_t s = 0; s < stacks.size(); ++s) rule_of(stacks[s][0].bucket).direction(values[s]);

  const Rule descent = sgd();
  for (const size_t b : buckets) {
    const Tensor whole = zeros_like(b);
    each_own(b, whole, [](const Tensor& sent, const Tensor& own) { kernels::copy_into(sent, own); });
    ranks.reduce_scatter(whole, fmt::format("direction bucket {}", b)).wait();
    for (const Slice& slice : slices_[b]) {
      kernels::Update update = operands(b, slice, ranks.shard(whole), false);
      update.clipped = true;
      queue.push(std::move(update), descent.apply);
    }
    queue.then([this, b] { shards_.publish(b); });
  }
}

std::vector<double> Updater::parameter_tallies() const {
  constexpr int64_t kFields = kernels::kTallyFields;
  dist::Communicator& ranks = *setup_.communicator;
  ranks.synchronize("update diagnostics");
  const std::vector<double> chunks = chunk_tallies_.to_vector<double>();
  std::vector<double> sums(setup_.parameters.size() * kFields);
  for (size_t i = 0; i < chunks.size(); ++i)
    sums[chunk_owners_[i / kFields] * kFields + i % kFields] += chunks[i];
  const Tensor totals = Tensor::from_vector(sums).to(ranks.device());
  ranks.all_reduce(totals, "update diagnostics").wait();
  ranks.synchronize("update diagnostics");
  return totals.to_vector<double>();
}

}  // namespace wg::optim::detail
