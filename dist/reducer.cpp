#include <algorithm>
#include <utility>

#include <widegrad/autograd/leaves.h>
#include <widegrad/dist/reducer.h>
#include <widegrad/kernels/aliasing.h>
#include <widegrad/kernels/copy.h>
#include <widegrad/kernels/elementwise.h>

namespace wg::dist {
namespace {

/// The one whose backward() is running. Its pass may reach the parameters of others.
thread_local const Reducer* running_reducer = nullptr;

}  // namespace

Reducer::Reducer(const Layout& layout, const std::vector<Variable>& parameters, Communicator& communicator,
                 bool overlap, bool scaled)
    : layout_(layout),
      parameters_(parameters),
      communicator_(communicator),
      overlap_(overlap),
      scaled_(scaled),
      buckets_(layout.buckets.size()) {
  for (size_t b = 0; b < buckets_.size(); ++b) {
    const Bucket& bucket = layout.buckets[b];
    if (bucket.frozen) continue;
    buckets_[b].grads = Tensor::zeros({bucket.elements}, bucket.grad_dtype, communicator.device());
  }
  // Only now, so that running out of memory leaves nothing bound.
  for (size_t p = 0; p < parameters.size(); ++p) {
    if (layout.parameters[p].frozen) continue;
    if (parameters[p].grad().defined()) add_source(Source::plain);
    parameters[p].bind_grad(grad_of(p));
  }
  watch_parameters();
}

Reducer::~Reducer() {
  for (HookHandle& hook : hooks_) hook.remove();
  for (size_t p = 0; p < parameters_.size(); ++p) {
    if (!is_bound(p)) continue;
    // The gradient may be scaled, or hold partial sums from other ranks, so it is not handed on.
    if (source_ >= Source::seeded || started_ > 0) parameters_[p].zero_grad();
    parameters_[p].bind_grad({});
  }
}

Tensor Reducer::grad_of(size_t parameter) const {
  const Slot& slot = layout_.slots[parameter];
  return buckets_[slot.bucket].grads.carve(slot.offset, layout_.parameters[parameter].shape);
}

/// False once a newer optimizer has taken the parameter over.
bool Reducer::is_bound(size_t parameter) const {
  if (layout_.parameters[parameter].frozen) return false;
  return kernels::is_same_view(wg::detail::bound_grad(parameters_[parameter]), grad_of(parameter));
}

void Reducer::watch_parameters() {
  for (HookHandle& hook : hooks_) hook.remove();
  hooks_.clear();
  for (size_t p = 0; p < parameters_.size(); ++p) {
    if (layout_.parameters[p].frozen) continue;
    hooks_.push_back(parameters_[p].on_grad([this, p](const Tensor& /*grad*/) { on_gradient(p); }));
  }
}

void Reducer::add_source(Source source) {
  const auto [low, high] = std::minmax(source_, source);
  source_ = low == Source::plain && high == Source::seeded ? Source::mixed : high;
}

void Reducer::on_gradient(size_t parameter) {
  if (running_reducer == nullptr) return add_source(Source::plain);
  if (running_reducer != this)
    return add_source(started_ > 0 || scaled_ || running_reducer->scaled_ ? Source::stray : Source::seeded);
  if (!in_last_pass_ || !overlap_) return;
  const size_t bucket = layout_.slots[parameter].bucket;
  WG_ENSURE(bucket >= started_, "the gradient of '{}' changed after its reduction began; turn overlap off",
            layout_.parameters[parameter].name);
  --buckets_[bucket].incomplete;
  while (started_ < buckets_.size() && buckets_[started_].incomplete == 0) reduce_next();
}

void Reducer::backward(const Variable& loss, const Tensor& seed, bool last) {
  require_in_step();
  WG_REQUIRE(started_ == 0,
             "optimizer: backward() after the step's last micro-batch; call step() or zero_grad() "
             "first, or pass last = false for every micro-batch but the last");
  if (std::ranges::none_of(parameters_, [](const Variable& p) { return p.grad().defined(); })) {
    source_ = Source::nothing;  // Whatever earlier passes left has been cleared.
  }
  if (!std::exchange(leaves_checked_, true)) wg::detail::warn_of_unowned_leaves(loss);
  add_source(Source::seeded);
  if (last) {
    watch_parameters();  // Anew, so as to run after any hook of the user's, which may change the gradient.
    for (size_t b = 0; b < buckets_.size(); ++b) {
      buckets_[b].incomplete = layout_.buckets[b].frozen ? 0 : layout_.buckets[b].parameters.size();
    }
  }
  in_last_pass_ = last;
  running_reducer = this;
  const wg::detail::ScopeExit ended([] { running_reducer = nullptr; });
  try {
    loss.backward(seed);
  } catch (...) {
    add_source(Source::failed);
    throw;
  }
  if (last) finish();
}

/// The other ranks have gone on to buckets that this one never sent, and its next would be summed with those.
void Reducer::require_in_step() const {
  WG_ENSURE(
      source_ != Source::failed || started_ == 0 || communicator_.size() == 1,
      "optimizer: a backward() failed after its reductions began, so the ranks are out of step; end the "
      "process, and resume from the last checkpoint");
}

void Reducer::require_sound_gradients() const {
  require_in_step();
  for (size_t p = 0; p < parameters_.size(); ++p) {
    WG_REQUIRE(
        layout_.parameters[p].frozen || is_bound(p),
        "optimizer: a newer optimizer has taken over the gradient of '{}'; use that one, or build another",
        layout_.parameters[p].name);
  }
  for (const auto& [p, version] : sent_) {
    WG_REQUIRE(
        parameters_[p].grad().defined(),
        "optimizer: the gradient of '{}' was cleared after its reduction began; zero it in an on_grad() "
        "hook, or drop the whole step with the optimizer's zero_grad()",
        layout_.parameters[p].name);
  }
  WG_REQUIRE(source_ != Source::failed && std::ranges::none_of(parameters_, wg::detail::has_partial_grad),
             "optimizer: a backward() of this step failed, so its gradients may be partial; call zero_grad() "
             "and run the step again");
  WG_REQUIRE(source_ != Source::stray,
             "optimizer: another optimizer's backward() reached these parameters with another loss scale, or "
             "after their last micro-batch; use one optimizer, or call zero_grad() in between");
  WG_REQUIRE(source_ != Source::mixed,
             "optimizer: this step has gradients from both optimizer.backward() and a plain "
             "backward(), which weigh them differently; use one kind, or call zero_grad()");
  for (const auto& [p, version] : sent_) {
    WG_REQUIRE(communicator_.size() == 1 || parameters_[p].grad().version() == version,
               "optimizer: the gradient of '{}' was written after its reduction began; change it in an "
               "on_grad() hook",
               layout_.parameters[p].name);
  }
}

void Reducer::seed_plain_gradients(const Tensor& seed) {
  for (const GradBucket& bucket : buckets_) {
    if (bucket.grads.defined())
      kernels::binary_into(bucket.grads, kernels::Binary::multiply, bucket.grads, seed);
  }
}

void Reducer::reduce_next() {
  const size_t b = started_++;
  if (layout_.buckets[b].frozen) return;
  for (const size_t p : layout_.buckets[b].parameters) {
    // Nothing clears a bucket between steps, so a parameter that no pass reached still has its old gradient.
    if (!parameters_[p].grad().defined()) kernels::fill(grad_of(p), 0);
  }
  buckets_[b].reduction =
      communicator_.reduce_scatter(buckets_[b].grads, fmt::format("gradient bucket {}", b));
  for (const size_t p : layout_.buckets[b].parameters) {
    if (const Tensor grad = parameters_[p].grad(); grad.defined()) sent_.emplace_back(p, grad.version());
  }
  if (!overlap_) wait(b);
}

void Reducer::finish() {
  while (started_ < buckets_.size()) reduce_next();
}

void Reducer::wait(size_t bucket) { std::exchange(buckets_[bucket].reduction, {}).wait(); }

Tensor Reducer::gather(size_t bucket) {
  wait(bucket);
  communicator_.all_gather(buckets_[bucket].grads, fmt::format("whole gradient bucket {}", bucket)).wait();
  return buckets_[bucket].grads;
}

void Reducer::reset() {
  require_in_step();
  for (size_t b = 0; b < buckets_.size(); ++b) wait(b);
  for (const Variable& parameter : parameters_) parameter.zero_grad();
  started_ = 0;
  sent_.clear();
  source_ = Source::nothing;
}

}  // namespace wg::dist
