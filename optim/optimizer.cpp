#include <algorithm>
#include <cmath>
#include <utility>

#include <widegrad/core/log.h>
#include <widegrad/core/profile.h>
#include <widegrad/dist/reducer.h>
#include <widegrad/kernels/copy.h>
#include <widegrad/kernels/elementwise.h>
#include <widegrad/optim/monitor.h>
#include <widegrad/optim/optimizer.h>
#include <widegrad/optim/setup.h>
#include <widegrad/optim/shards.h>

namespace wg::optim {

using detail::kFirstMomentKind;
using detail::kMasterKind;
using detail::kWeightKind;

struct Optimizer::Impl : detail::Setup {
  Impl(const std::vector<NamedParameter>& named, Rule update_rule, const Options& settings,
       std::shared_ptr<dist::Communicator> ranks);

  Tensor seed(double weight) const;
  void show_gradients(const GradientHook& hook);
  void reduce_and_update(const GradientHook& hook = {});
  void set_progress(const StateHeader& progress) const;
  bool scales_loss() const { return options.recipe.loss_scaling == LossScaling::dynamic; }

  /// One bucket's operands. They are undefined where this rank has nothing to update.
  struct BucketUpdate {
    kernels::Update update;
    Tensor squares;
  };

  Device device = communicator->device();
  detail::Shards shards{layout, parameters, *communicator, options.recipe, rule.moments.size()};
  dist::Reducer reducer{layout, parameters, *communicator, options.overlap, scales_loss()};
  std::shared_ptr<detail::Monitor> monitor = std::make_shared<detail::Monitor>(options, device);
  std::vector<BucketUpdate> updates;
  std::vector<size_t> chunk_owners;  ///< The parameter of each chunk.
  std::optional<double> begun_lr;    ///< Set from begin_step() to end_step().
  bool warned_of_plain = false;

  // On the device.
  Tensor control = Tensor::empty({sizeof(kernels::Control)}, DType::uint8, device);
  Tensor loss_scale = Tensor::empty({}, DType::fp32, device);
  Tensor lr = Tensor::zeros({}, DType::fp32, device);
  Tensor chunk_squares, squares = Tensor::zeros({1}, DType::fp64, device);
  Tensor chunk_tallies, tally;  ///< Undefined when no update is measured.
};

Optimizer::Impl::Impl(const std::vector<NamedParameter>& named, Rule update_rule, const Options& settings,
                      std::shared_ptr<dist::Communicator> ranks)
    : Setup(named, std::move(update_rule), settings, std::move(ranks)), updates(layout.buckets.size()) {
  set_progress(header());

  std::vector<kernels::Chunk> all_chunks;
  std::vector<int64_t> starts = {0};
  for (const dist::Bucket& bucket : layout.buckets) {
    for (const size_t p : bucket.parameters) {
      if (!bucket.frozen) std::ranges::copy(chunks(p), std::back_inserter(all_chunks));
      chunk_owners.resize(all_chunks.size(), p);
    }
    starts.push_back(std::ssize(all_chunks));
  }
  const int64_t count = starts.back();
  const Tensor table = Tensor::from_bytes(std::as_bytes(std::span(all_chunks)), DType::uint8,
                                          {count, sizeof(kernels::Chunk)}, DType::uint8, device);
  chunk_squares = Tensor::zeros({count, 1}, DType::fp32, device);
  if (options.diagnostics || detail::loses_updates(options.recipe)) {
    chunk_tallies = Tensor::zeros({count, kernels::kTallyFields}, DType::fp32, device);
    tally = Tensor::zeros({kernels::kTallyFields}, DType::fp64, device);
  }

  for (size_t b = 0; b < updates.size(); ++b) {
    if (starts[b] == starts[b + 1]) continue;
    const auto rows = [&](const Tensor& all) {
      return all.defined() ? all.slice(0, starts[b], starts[b + 1]) : all;
    };
    updates[b].update = {.weights = shards.shard(b, kWeightKind),
                         .grads = reducer.shard(b),
                         .master = shards.shard(b, kMasterKind),
                         .format = options.recipe.master,
                         .rounding = options.recipe.rounding,
                         .chunks = rows(table),
                         .control = control,
                         .lr = lr,
                         .tallies = rows(chunk_tallies),
                         .tally_stride = options.diagnostics ? 1 : detail::kSampleStride};
    updates[b].squares = rows(chunk_squares);
    for (size_t k = 0; k < rule.moments.size(); ++k)
      updates[b].update.moments[k] = shards.shard(b, kFirstMomentKind + k);
  }
}

void Optimizer::Impl::set_progress(const StateHeader& progress) const {
  const kernels::Control state = {progress.updates, progress.skipped_steps, progress.skipped_in_row,
                                  progress.steps_at_scale};
  control.copy_from(
      Tensor::from_bytes(std::as_bytes(std::span(&state, 1)), DType::uint8, control.shape(), DType::uint8));
  kernels::fill(loss_scale, progress.loss_scale);
}

/// The loss's own gradient: `weight` times the loss scale.
Tensor Optimizer::Impl::seed(double weight) const {
  WG_REQUIRE(std::isfinite(weight), "optimizer: the loss's weight is {}; give 0 to a step without targets",
             weight);
  Tensor product = Tensor::empty_like(loss_scale);
  kernels::affine_into(product, loss_scale, static_cast<float>(weight));
  return product;
}

void Optimizer::Impl::show_gradients(const GradientHook& hook) {
  using kernels::Binary;
  // Each bucket, and what the hook sees of it: the same memory, unless that is scaled or narrower.
  std::vector<std::pair<Tensor, Tensor>> buckets;
  Gradients gradients;
  for (size_t b = 0; b < layout.buckets.size(); ++b) {
    if (layout.buckets[b].frozen) continue;
    const Tensor stored = reducer.gather(b);
    const bool convert = scales_loss() || stored.dtype() != DType::fp32;
    const Tensor shown = convert ? Tensor::empty(stored.shape(), DType::fp32, device) : stored;
    if (convert) kernels::binary_into(shown, Binary::divide, stored, loss_scale);
    buckets.emplace_back(stored, shown);
    for (const size_t p : layout.buckets[b].parameters)
      gradients[layout.parameters[p].name] = shown.carve(layout.slots[p].offset, layout.parameters[p].shape);
  }
  hook(gradients);
  shards.require_unchanged();
  for (const auto& [stored, shown] : buckets) {
    if (shown.bytes() != stored.bytes()) kernels::binary_into(stored, Binary::multiply, shown, loss_scale);
    // Otherwise ranks whose hooks differ would each update their shard from another gradient.
    communicator->broadcast(stored, 0, "the hook's gradients").wait();
  }
}

void Optimizer::Impl::reduce_and_update(const GradientHook& hook) {
  const profile::Scope scope("update", device);
  reducer.require_sound_gradients();
  if (reducer.has_plain_gradients() && (layout.ranks > 1 || scales_loss())) {
    reducer.seed_plain_gradients(seed(1.0 / layout.ranks));
    if (scales_loss() && !std::exchange(warned_of_plain, true)) {
      logging::warning(
          "a plain backward() has no loss scale, so small gradients underflow; use optimizer.backward()");
    }
  }
  reducer.finish();
  if (hook) show_gradients(hook);

  // One number decides for all ranks: a non-finite gradient anywhere makes the sum of squares non-finite.
  for (size_t b = 0; b < updates.size(); ++b) {
    reducer.wait(b);
    const auto& [update, bucket_squares] = updates[b];
    if (update.chunks.defined()) kernels::square_chunks(bucket_squares, update.grads, update.chunks);
  }
  kernels::total_rows(squares, chunk_squares);
  communicator->all_reduce(squares, "gradient norm").wait();
  kernels::decide_step({options.clip, scales_loss() ? options.loss_scale_interval : 0}, control, loss_scale,
                       squares);

  // In the order of the next forward pass, which can begin while later buckets are still being gathered.
  for (size_t b = updates.size(); b-- > 0;) {
    if (updates[b].update.chunks.defined()) rule.apply(updates[b].update);
    if (!layout.buckets[b].frozen) shards.publish(b);
  }
  if (tally.defined()) kernels::total_rows(tally, chunk_tallies);
  if (options.diagnostics) communicator->all_reduce(tally, "update diagnostics").wait();
  reducer.reset();
}

Optimizer::Optimizer(const std::vector<NamedParameter>& parameters, Rule rule, const Options& options,
                     std::shared_ptr<dist::Communicator> communicator)
    : impl_(std::make_unique<Impl>(parameters, std::move(rule), options, std::move(communicator))) {}
Optimizer::~Optimizer() = default;
Optimizer::Optimizer(Optimizer&&) noexcept = default;
Optimizer& Optimizer::operator=(Optimizer&&) noexcept = default;

Optimizer::Impl& Optimizer::impl() const {
  WG_REQUIRE(impl_ != nullptr, "optimizer: this object has been moved from");
  return *impl_;
}

void Optimizer::backward(const Variable& loss, double weight, bool last) {
  WG_REQUIRE(loss.numel() == 1, "optimizer: the loss must be one number, got shape {}", loss.shape());
  impl().reducer.backward(loss, impl().seed(weight).view(loss.shape()), last);
}

void Optimizer::backward(const Variable& loss, const Tensor& weight, bool last) {
  WG_REQUIRE(loss.numel() == 1 && weight.numel() == 1,
             "optimizer: the loss and its weight must each be one number, got shapes {} and {}", loss.shape(),
             weight.shape());
  const Tensor seed = kernels::binary(kernels::Binary::multiply, weight, impl().loss_scale);
  impl().reducer.backward(loss, seed.view(loss.shape()), last);
}

void Optimizer::backward(const Variable& loss) { backward(loss, 1.0 / impl().layout.ranks, true); }

PendingStep Optimizer::step(double lr) { return step(lr, {}); }

PendingStep Optimizer::step(double lr, const GradientHook& hook) {
  begin_step(lr);
  impl().begun_lr.reset();
  impl().reduce_and_update(hook);
  if (!impl().options.overlap) impl().shards.wait();
  return impl().monitor->read_back(impl().control, impl().tally, lr);
}

void Optimizer::begin_step(double lr) {
  WG_REQUIRE(lr >= 0 && std::isfinite(static_cast<float>(lr)),
             "optimizer: the learning rate is {}; it must be from 0 to 3.4e38, the most that fp32 holds", lr);
  impl().shards.require_unchanged();
  impl().shards.wait();
  kernels::fill(impl().lr, lr);
  impl().begun_lr = lr;
}

void Optimizer::enqueue_step() {
  WG_REQUIRE(impl().begun_lr, "optimizer: enqueue_step() needs begin_step() first");
  impl().reduce_and_update();
  impl().shards.wait();
}

PendingStep Optimizer::end_step() {
  const std::optional<double> lr = std::exchange(impl().begun_lr, {});
  if (!lr) refuse("optimizer: end_step() needs begin_step() first");
  // The communicator cannot time a graph's collectives. It can time this one, which comes after them.
  impl().communicator->broadcast(impl().squares, 0, "end of step").wait();
  return impl().monitor->read_back(impl().control, impl().tally, *lr);
}

void Optimizer::zero_grad() { impl().reducer.reset(); }
void Optimizer::adopt_weights() { impl().shards.adopt(); }

StateFile Optimizer::save(const std::filesystem::path& folder) const {
  impl().shards.require_unchanged();
  impl().communicator->synchronize("saving optimizer state");
  StateHeader header = impl().header();
  const Tensor bytes = impl().control.to(Device::cpu());
  const auto& control = *reinterpret_cast<const kernels::Control*>(bytes.bytes());
  header.updates = control.steps;
  header.skipped_steps = control.skipped_steps;
  header.skipped_in_row = control.skipped_in_row;
  header.steps_at_scale = control.steps_at_scale;
  header.loss_scale = impl().loss_scale.item();
  const int rank = impl().communicator->rank();
  return {state_file_name(rank),
          write_state_file(folder, header, rank, impl().shards.pieces(header.kinds()))};
}

void Optimizer::load(const std::filesystem::path& folder) {
  const SavedState saved(folder);
  saved.require_like(impl().header());
  zero_grad();
  impl().shards.load(saved);
  impl().set_progress(saved.header());
}

Tensor Optimizer::precise_weight(std::string_view parameter) const {
  const size_t p = impl().index_of(parameter);
  const Tensor weights = impl().shards.assemble(p, kWeightKind),
               master = impl().shards.assemble(p, kMasterKind);
  const Tensor values = Tensor::empty(weights.shape());
  kernels::load_precise(weights, master, impl().shards.format(layout().slots[p].bucket), values);
  return values.view(layout().parameters[p].shape);
}

Tensor Optimizer::moment(std::string_view parameter, std::string_view name) const {
  const size_t p = impl().index_of(parameter);
  const std::vector<std::string>& names = impl().rule.moments;
  const auto found = std::ranges::find(names, name);
  WG_REQUIRE(found != names.end() && !layout().parameters[p].frozen, "optimizer: '{}' has no moment '{}'",
             parameter, name);
  const Tensor values = impl().shards.assemble(p, kFirstMomentKind + (found - names.begin()));
  return kernels::cast(values, DType::fp32).view(layout().parameters[p].shape);
}

std::vector<ParameterQuality> Optimizer::diagnostics() const {
  WG_REQUIRE(impl().options.diagnostics, "optimizer: diagnostics() needs Options::diagnostics");
  constexpr int64_t kFields = kernels::kTallyFields;
  const std::vector<dist::ParameterSpec>& specs = layout().parameters;
  impl().communicator->synchronize("update diagnostics");
  const std::vector<double> chunks = impl().chunk_tallies.to_vector<double>();
  std::vector<double> sums(specs.size() * kFields);
  for (size_t i = 0; i < chunks.size(); ++i)
    sums[impl().chunk_owners[i / kFields] * kFields + i % kFields] += chunks[i];
  const Tensor totals = Tensor::from_vector(sums).to(impl().device);
  impl().communicator->all_reduce(totals, "update diagnostics").wait();
  impl().communicator->synchronize("update diagnostics");
  sums = totals.to_vector<double>();

  std::vector<ParameterQuality> result;
  for (size_t p = 0; p < specs.size(); ++p) {
    const double* sum = &sums[p * kFields];
    if (!specs[p].frozen) result.push_back({specs[p].name, {{sum[0], sum[1], sum[2], sum[3]}}});
  }
  return result;
}

const Recipe& Optimizer::recipe() const { return impl().options.recipe; }
const dist::Layout& Optimizer::layout() const { return impl().layout; }
StateBytes Optimizer::state_bytes() const {
  return optim::state_bytes(layout(), recipe(), static_cast<int>(impl().rule.moments.size()));
}

}  // namespace wg::optim
