#include <algorithm>
#include <cmath>
#include <utility>

#include <widegrad/autograd/leaves.h>
#include <widegrad/core/log.h>
#include <widegrad/core/profile.h>
#include <widegrad/kernels/copy.h>
#include <widegrad/kernels/elementwise.h>
#include <widegrad/optim/monitor.h>
#include <widegrad/optim/optimizer.h>
#include <widegrad/optim/updater.h>

namespace wg::optim {

using detail::kFirstMomentKind;
using detail::kMasterKind;
using detail::kWeightKind;

/// Three parts: where weights live, where gradients live, and how the shards are updated.
struct Optimizer::Impl : detail::Setup {
  Impl(const std::vector<NamedParameter>& named, Rule update_rule, const Options& settings,
       std::shared_ptr<dist::Communicator> ranks)
      : Setup(named, std::move(update_rule), settings, std::move(ranks)) {
    set_progress(header());
    for (const Variable& parameter : parameters)
      wg::detail::wide_stream(parameter) = options.recipe.residual == ResidualDtype::fp32;
  }

  std::shared_ptr<detail::WeightStore> make_weights() const;
  std::unique_ptr<detail::GradientStore> make_gradients() const;
  Tensor seed(double weight) const;
  void require_fp8_in_use() const;
  void show_gradients(const GradientHook& hook);
  void reduce_and_update(const GradientHook& hook = {});
  void set_progress(const StateHeader& progress) const;
  /// With the counters, once the device has finished.
  StateHeader settled_header();
  PendingStep read_back(double lr) const {
    return monitor->read_back(updater.control, updater.tally, updater.block_squares, lr);
  }

  Device device = communicator->device();
  /// Null at stage 1.
  std::shared_ptr<dist::Rounds> rounds = options.sharding.zero > 1
                                             ? std::make_shared<dist::Rounds>(layout, communicator)
                                             : nullptr;
  detail::Shards shards{
      layout, parameters, *communicator, options.recipe, rules, options.sharding.offload, make_weights()};
  detail::Updater updater{*this, shards};
  std::unique_ptr<detail::GradientStore> gradients = make_gradients();
  std::shared_ptr<detail::Monitor> monitor =
      std::make_shared<detail::Monitor>(options, device, updater.blocks);
  std::optional<double> begun_lr;  ///< Set from begin_step() to end_step().
  bool has_stepped = false;
};

std::shared_ptr<detail::WeightStore> Optimizer::Impl::make_weights() const {
  const DType dtype = options.recipe.param_dtype;
  if (options.sharding.zero < 3) return detail::replicated_weights(layout, dtype, *communicator);
  return detail::sharded_weights(layout, dtype, rounds, options.sharding.offload, options.overlap);
}

std::unique_ptr<detail::GradientStore> Optimizer::Impl::make_gradients() const {
  const auto measure = [this](size_t bucket, const Tensor& shard) { updater.measure(bucket, shard); };
  return rounds ? detail::sharded_gradients(*this, rounds, measure)
                : detail::replicated_gradients(*this, measure);
}

void Optimizer::Impl::set_progress(const StateHeader& progress) const {
  const kernels::Control state = {progress.updates, progress.skipped_steps, progress.skipped_in_row,
                                  progress.steps_at_scale};
  updater.control.copy_from(Tensor::from_bytes(std::as_bytes(std::span(&state, 1)), DType::uint8,
                                               updater.control.shape(), DType::uint8));
  kernels::fill(updater.loss_scale, progress.loss_scale);
}

/// The loss's own gradient: `weight` times the loss scale.
Tensor Optimizer::Impl::seed(double weight) const {
  WG_REQUIRE(std::isfinite(weight), "optimizer: the loss's weight is {}; give 0 to a step without targets",
             weight);
  Tensor product = Tensor::empty_like(updater.loss_scale);
  kernels::affine_into(product, updater.loss_scale, static_cast<float>(weight));
  return product;
}

void Optimizer::Impl::require_fp8_in_use() const {
  using wg::detail::Fp8Use;
  Fp8Use most = Fp8Use::none;
  for (const Variable& parameter : parameters) most = std::max(most, wg::detail::fp8_use(parameter));
  WG_REQUIRE(most != Fp8Use::off,
             "optimizer: the recipe has fp8 products, but no projection multiplies in fp8; call "
             "nn::use_fp8(model) before the first forward pass, or use the recipe bf16-master");
  if (most == Fp8Use::none)
    logging::warning(
        "the recipe's fp8 products apply to nothing: no Linear has sides that are multiples of 16");
}

void Optimizer::Impl::show_gradients(const GradientHook& hook) {
  using kernels::Binary;
  struct Whole {
    size_t bucket;
    Tensor stored;
    Tensor shown;  ///< The same memory, unless that is scaled or narrower.
  };
  std::vector<Whole> buckets;
  Gradients by_name;
  for (size_t b = 0; b < layout.buckets.size(); ++b) {
    if (layout.buckets[b].frozen) continue;
    const Tensor stored = gradients->gather(b);
    const bool convert = options.recipe.loss_scaling == LossScaling::dynamic || stored.dtype() != DType::fp32;
    const Tensor shown = convert ? Tensor::empty(stored.shape(), DType::fp32, device) : stored;
    if (convert) kernels::binary_into(shown, Binary::divide, stored, updater.loss_scale);
    buckets.push_back({b, stored, shown});
    for (const size_t p : layout.buckets[b].parameters)
      by_name[layout.parameters[p].name] = shown.carve(layout.slots[p].offset, layout.parameters[p].shape);
  }
  with_weights({{"", parameters[0]}}, *communicator, [&] { hook(by_name); });
  shards.require_unchanged();
  for (const auto& [b, stored, shown] : buckets) {
    if (shown.bytes() != stored.bytes())
      kernels::binary_into(stored, Binary::multiply, shown, updater.loss_scale);
    // Otherwise ranks whose hooks differ would each update their shard from another gradient.
    communicator->broadcast(stored, 0, "the hook's gradients").wait();
    if (rounds) gradients->shard(b).copy_from_async(communicator->shard(stored));
    updater.measure(b, communicator->shard(stored));
  }
}

void Optimizer::Impl::reduce_and_update(const GradientHook& hook) {
  const profile::Scope scope("update", device);
  gradients->finish([this] { return seed(1.0 / layout.ranks); });
  if (hook) show_gradients(hook);
  updater.run(*gradients);
  gradients->reset(true);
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
  impl().gradients->backward(loss, impl().seed(weight).view(loss.shape()), last);
}

void Optimizer::backward(const Variable& loss, const Tensor& weight, bool last) {
  WG_REQUIRE(loss.numel() == 1 && weight.numel() == 1,
             "optimizer: the loss and its weight must each be one number, got shapes {} and {}", loss.shape(),
             weight.shape());
  const Tensor seed = kernels::binary(kernels::Binary::multiply, weight, impl().updater.loss_scale);
  impl().gradients->backward(loss, seed.view(loss.shape()), last);
}

void Optimizer::backward(const Variable& loss) { backward(loss, 1.0 / impl().layout.ranks, true); }

PendingStep Optimizer::step(double lr) { return step(lr, {}); }

PendingStep Optimizer::step(double lr, const GradientHook& hook) {
  begin_step(lr);
  impl().begun_lr.reset();
  impl().reduce_and_update(hook);
  if (!impl().options.overlap) impl().shards.wait();
  return impl().read_back(lr);
}

void Optimizer::begin_step(double lr) {
  WG_REQUIRE(lr >= 0 && std::isfinite(static_cast<float>(lr)),
             "optimizer: the learning rate is {}; it must be from 0 to 3.4e38, the most that fp32 holds", lr);
  // A program may turn fp8 off for its last steps.
  if (!impl().has_stepped && recipe().products == Products::fp8) impl().require_fp8_in_use();
  impl().has_stepped = true;
  impl().shards.require_unchanged();
  impl().shards.wait();
  kernels::fill(impl().updater.lr, lr);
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
  impl().gradients->after_launch();
  // The communicator cannot time a graph's collectives. It can time this one, which comes after them.
  impl().communicator->broadcast(impl().updater.squares, 0, "end of step").wait();
  return impl().read_back(*lr);
}

void Optimizer::zero_grad() { impl().gradients->reset(false); }

void Optimizer::adopt_weights() {
  if (impl().options.sharding.zero == 3) impl().rounds->settle(dist::Rounds::Reason::weights);
  impl().shards.adopt();
}

StateHeader Optimizer::Impl::settled_header() {
  shards.require_unchanged();
  communicator->synchronize("saving optimizer state");
  StateHeader settled = header();
  const Tensor bytes = updater.control.to(Device::cpu());
  const auto& control = *reinterpret_cast<const kernels::Control*>(bytes.bytes());
  settled.updates = control.steps;
  settled.skipped_steps = control.skipped_steps;
  settled.skipped_in_row = control.skipped_in_row;
  settled.steps_at_scale = control.steps_at_scale;
  settled.loss_scale = updater.loss_scale.item();
  return settled;
}

StateFile Optimizer::save(const std::filesystem::path& folder) const {
  const StateHeader header = impl().settled_header();
  const int rank = impl().communicator->rank();
  return {state_file_name(rank), write_state_file(folder, header, rank, impl().shards.pieces(header))};
}

void Optimizer::copy_state(StateCopy& copy) const {
  copy.header = impl().settled_header();
  copy_pieces(impl().shards.pieces(copy.header), copy.pieces);
}

void Optimizer::reserve_copy(StateCopy& copy) const {
  reserve_pieces(impl().shards.pieces(impl().header()), copy.pieces);
}

int64_t Optimizer::saved_bytes() const {
  int64_t bytes = 0;
  for (const StatePiece& piece : impl().shards.pieces(impl().header())) bytes += piece.values.nbytes();
  return bytes;
}

void Optimizer::load(const std::filesystem::path& folder) { load(SavedState(folder)); }

void Optimizer::load(const SavedState& saved) {
  saved.require_like(impl().header());
  zero_grad();
  impl().shards.load(saved, impl().header());
  impl().set_progress(saved.header());
  impl().has_stepped = saved.header().updates > 0;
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
  const std::vector<std::string>& names = impl().rules[layout().parameters[p].rule].moments;
  const auto found = std::ranges::find(names, name);
  WG_REQUIRE(found != names.end() && !layout().parameters[p].frozen, "optimizer: '{}' has no moment '{}'",
             parameter, name);
  const size_t kind = kFirstMomentKind + (found - names.begin());
  Tensor values = impl().shards.assemble(p, kind);
  if (values.dtype() == DType::int8)
    values = kernels::decode_moments(values, impl().shards.assemble(p, kind + names.size()));
  return kernels::cast(values, DType::fp32).view(layout().parameters[p].shape);
}

std::vector<ParameterQuality> Optimizer::diagnostics() const {
  WG_REQUIRE(impl().options.diagnostics, "optimizer: diagnostics() needs Options::diagnostics");
  const std::vector<dist::ParameterSpec>& specs = layout().parameters;
  const std::vector<double> sums = impl().updater.parameter_tallies();
  std::vector<ParameterQuality> result;
  for (size_t p = 0; p < specs.size(); ++p) {
    const double* sum = &sums[p * kernels::kTallyFields];
    if (!specs[p].frozen) result.push_back({specs[p].name, {{sum[0], sum[1], sum[2], sum[3]}}});
  }
  return result;
}

const Recipe& Optimizer::recipe() const { return impl().options.recipe; }
const dist::Layout& Optimizer::layout() const { return impl().layout; }
StateBytes Optimizer::state_bytes() const {
  return footprint(layout(), recipe(), impl().rules, impl().options.sharding, Device::cpu()).device;
}

}  // namespace wg::optim
