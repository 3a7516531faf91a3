// Chooses between cuDNN and plain attention, and keeps cuDNN's plans.
#include <cmath>
#include <map>
#include <optional>

#include <cudnn_graph.h>

#include <widegrad/core/format.h>
#include <widegrad/core/log.h>
#include <widegrad/core/stream.h>
#include <widegrad/kernels/copy.h>
#include <widegrad/kernels/cuda/cublaslt_loader.h>
#include <widegrad/kernels/cuda/flash_attention.h>
#include <widegrad/kernels/cuda/plain_attention.h>
#include <widegrad/kernels/cuda/planning.h>
#include <widegrad/kernels/tuning.h>

namespace wg::kernels::cuda {
namespace {

using cudnn::Packing;

/// Some cards size a ragged plan's memory as if each slot held a whole row. Plans for whole rows take up to
/// 16 bytes for each element of q, and the deterministic ones 2 more for each score.
bool affordable(const cudnn::Problem& p, int64_t workspace_bytes) {
  if (p.packing != Packing::ragged) return true;
  const int64_t stats_bytes = 4 * p.slots * p.heads * p.length;
  const int64_t for_rows =
      p.batch * p.heads * p.length * (16 * p.head_dim + (p.deterministic ? 2 * p.length : 0));
  return workspace_bytes + stats_bytes <= std::max(2 * for_rows, int64_t{64} << 20);
}

class FlashPlan {
 public:
  explicit FlashPlan(const FlashCall& call) {
    try {
      if (call.in.q.size(3) % 8 != 0 || call.in.v.size(3) % 8 != 0)
        throw cudnn::Failure("the head dimension is not a multiple of 8");
      Stream::current(call.in.q.device());  // makes the device current in this thread, as cuDNN needs
      cublasLtGetVersion();                 // loads it, for cuDNN needs it too and looks in fewer places
      graph_.emplace(call.problem());
      if (!affordable(call.problem(), graph_->workspace_bytes())) {
        throw cudnn::Failure(fmt::format("{} slots take too much memory", call.problem().slots));
      }
    } catch (const cudnn::Failure& failure) {
      graph_.reset();
      const std::string line =
          fmt::format("cuDNN has no plan for {} ({}); {}", name(call), failure.what(), next_way(call));
      // Every card supports these head dimensions, so there a refusal means a broken installation. Documents
      // depend on the card and on cuDNN's version.
      const int64_t dim = call.in.q.size(3);
      const bool fault = dim % 8 == 0 && dim <= kMaxHeadOnEveryCard && call.in.v.size(3) == dim &&
                         call.packing == Packing::none;
      fault ? detail::note_fallback(line) : logging::warning("{}", line);
    }
  }

  /// False if the call is left to the next way.
  bool run(const FlashCall& call) {
    // For such a cuDNN, its frontend pads the backward pass with lengths that it copies from a temporary, and
    // a graph would read that memory again at every launch.
    const bool pads = graph_ && call.dout.defined() && call.packing != Packing::ragged &&
                      call.in.q.size(1) % 128 != 0 && cudnnGetVersion() <= 91500;
    WG_REQUIRE(
        !pads || may_wait(call.in.q.device()),
        "a CUDA graph cannot hold attention's backward pass over {} tokens with cuDNN {}; use a multiple of "
        "128 tokens, a cuDNN newer than 9.15.0, or no graph",
        call.in.q.size(1), cudnnGetVersion());
    try {
      if (graph_ && plan_checks() && !checked_ && may_wait(call.in.q.device())) {
        const std::string fault = call.mismatch(*graph_);
        if (!fault.empty()) throw cudnn::Failure(fault);
        checked_ = true;
      }
      if (graph_) call.run(*graph_);
    } catch (const cudnn::Failure& failure) {
      graph_.reset();
      detail::note_fallback(
          fmt::format("cuDNN's plan for {} failed: {}; {}", name(call), failure.what(), next_way(call)));
    }
    return graph_.has_value();
  }

 private:
  static std::string name(const FlashCall& call) {
    return fmt::format("{} of q {} and {} KV heads{}",
                       call.dout.defined() ? "attention's backward pass" : "attention", describe(call.in.q),
                       call.in.k.size(2), call.packing == Packing::none ? "" : " in documents");
  }

  static std::string next_way(const FlashCall& call) {
    if (call.packing == Packing::ragged) return "masking whole rows instead, which is slower";
    if (!call.dout.defined()) return "using plain attention, which is slower";
    const PlainBackwardCost cost = plain_backward_cost(call.in);
    return fmt::format(
        "using plain attention, which does {:.1f} times the arithmetic and takes {} of scratch memory",
        cost.flops / cost.flash_flops, format_bytes(cost.bytes));
  }

  std::optional<cudnn::Graph> graph_;
  bool checked_ = false;
};

bool run_flash(const FlashCall& call) {
  static auto& plans = *new std::map<cudnn::Problem, FlashPlan>;
  const auto lock = lock_plans();
  return plans.try_emplace(call.problem(), call).first->second.run(call);
}

// A plan takes about a second to build, so generation, in which every token has a new shape, does without.
// So do the shortest sequences and windows, which have too few gradients for a plan to be judged by.
bool is_for_cudnn(const AttentionInputs& in, DType dtype) {
  const Tensor& q = in.q;
  return !detail::FleetingShapes::active() && dtype != DType::fp32 && q.size(1) == in.k.size(1) &&
         q.size(1) >= 4 && (in.mask.window == 0 || in.mask.window >= 4) &&
         q.shape().with(3, std::max(q.size(3), in.v.size(3))).numel() <= INT32_MAX && in.scale > 0 &&
         std::isfinite(in.scale);
}

/// The ways to tell cuDNN of a mask's documents, the fastest first.
std::vector<Packing> packings(const AttentionInputs& in) {
  const Documents& documents = in.mask.documents;
  if (!documents.defined()) return {Packing::none};
  // Spare slots are empty sequences, which cuDNN supports from 9.25 on. A ragged plan has one table of
  // offsets for dk and dv.
  return documents.most() > 0 && in.v.size(3) == in.k.size(3) && cudnnGetVersion() >= 92500
             ? std::vector{Packing::ragged, Packing::masked}
             : std::vector{Packing::masked};
}

/// On Hopper, cuDNN before 9.26 leaves the end of a half-filled tile of keys unmasked in the backward pass,
/// unless causality or a ragged plan hides it. That makes dq NaN wherever all of a row's scores are below
/// -88.
bool spoils_last_tile(const AttentionInputs& in, Packing packing) {
  return !in.mask.causal && packing != Packing::ragged && in.k.size(1) % 128 == 64 &&
         device_info(in.q.device()).compute_capability == 90 && cudnnGetVersion() < 92600;
}

Tensor flash_input(const Tensor& x, Packing packing) { return suits_cudnn(x, packing) ? x : clone(x); }

AttentionInputs flash_inputs(const AttentionInputs& in, Packing packing) {
  return {flash_input(in.q, packing), flash_input(in.k, packing), flash_input(in.v, packing), in.scale,
          in.mask};
}

/// The sink's own memory, if cuDNN can simply overwrite it. A ragged plan's workspace grows with the strides
/// of the gradients, and sm_120 refuses packed ones.
Tensor flash_output(const Sink& out, Packing packing) {
  const bool direct = !out.accumulate && suits_cudnn(out.tensor, packing) &&
                      (packing != Packing::ragged || out.tensor.is_contiguous());
  return direct ? out.tensor : Tensor::empty_like(out.tensor);
}

}  // namespace

void attention(const AttentionInputs& in, const AttentionResult& result) {
  if (is_for_cudnn(in, in.q.dtype())) {
    for (const Packing packing : packings(in)) {
      if (run_flash({.in = flash_inputs(in, packing), .result = result, .packing = packing})) return;
    }
  }
  plain_attention(in, result);
}

void attention_backward(const AttentionSinks& grad, const Tensor& dout, const AttentionInputs& in,
                        const AttentionResult& result) {
  if (is_for_cudnn(in, gradient_dtype(grad, in))) {
    for (const Packing packing : packings(in)) {
      if (spoils_last_tile(in, packing)) continue;
      const FlashCall call = {flash_inputs(in, packing),
                              result,
                              flash_input(dout, packing),
                              flash_output(grad.dq, packing),
                              flash_output(grad.dk, packing),
                              flash_output(grad.dv, packing),
                              packing};
      if (!run_flash(call)) continue;
      for (const auto& [sink, written] :
           {std::pair(grad.dq, call.dq), {grad.dk, call.dk}, {grad.dv, call.dv}}) {
        if (written.bytes() != sink.tensor.bytes()) copy(sink, written);
      }
      return;
    }
  }
  plain_attention_backward(grad, dout, in);
}

}  // namespace wg::kernels::cuda
