// Stage 1, where dist::Reducer does the work.
#include <utility>

#include <widegrad/core/log.h>
#include <widegrad/dist/reducer.h>
#include <widegrad/optim/gradients.h>

namespace wg::optim::detail {
namespace {

class ReplicatedGradients final : public GradientStore {
 public:
  ReplicatedGradients(const Setup& setup, Measure measure)
      : layout_(setup.layout),
        scaled_(setup.options.recipe.loss_scaling == LossScaling::dynamic),
        reducer_(layout_, setup.parameters, *setup.communicator, setup.options.overlap, scaled_),
        measure_(std::move(measure)) {}

  void backward(const Variable& loss, const Tensor& seed, bool last) override {
    reducer_.backward(loss, seed, last);
  }

  void finish(const std::function<Tensor()>& seed) override {
    reducer_.require_sound_gradients();
    if (reducer_.has_plain_gradients() && (layout_.ranks > 1 || scaled_)) {
      reducer_.seed_plain_gradients(seed());
      if (scaled_ && !std::exchange(warned_of_plain_, true)) {
        logging::warning(
            "a plain backward() has no loss scale, so small gradients underflow; use optimizer.backward()");
      }
    }
    reducer_.finish();
    for (size_t b = 0; b < layout_.buckets.size(); ++b) {
      reducer_.wait(b);
      if (!layout_.buckets[b].frozen) measure_(b, shard(b));
    }
  }

  Tensor shard(size_t bucket) const override { return reducer_.shard(bucket); }
  Tensor gather(size_t bucket) override { return reducer_.gather(bucket); }
  void reset(bool /*finished*/) override { reducer_.reset(); }

 private:
  const dist::Layout& layout_;
  bool scaled_, warned_of_plain_ = false;
  dist::Reducer reducer_;
  Measure measure_;
};

}  // namespace

std::unique_ptr<GradientStore> replicated_gradients(const Setup& setup, GradientStore::Measure measure) {
  return std::make_unique<ReplicatedGradients>(setup, std::move(measure));
}

}  // namespace wg::optim::detail
