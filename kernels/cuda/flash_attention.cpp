#include <algorithm>
#include <array>
#include <cmath>

#include <widegrad/core/allocator.h>
#include <widegrad/kernels/copy.h>
#include <widegrad/kernels/cuda/attention_mask.h>
#include <widegrad/kernels/cuda/flash_attention.h>
#include <widegrad/kernels/cuda/plain_attention.h>
#include <widegrad/kernels/random.h>

namespace wg::kernels::cuda {
namespace {

/// A dimension of size 1 may have any stride in a Tensor. cuDNN gets the one that a packed layout would have.
cudnn::HeadStrides head_strides(const Tensor& x) {
  if (!x.defined()) return {};
  const int64_t head = x.size(2) > 1 ? x.stride(2) : x.size(3);
  const int64_t packed = std::max(x.size(1) * x.stride(1), x.size(2) * head);
  return {.batch = x.size(0) > 1 ? x.stride(0) : packed, .token = x.stride(1), .head = head};
}

/// The same layouts over random values. A training run's own would not do: gradients that nearly cancel make
/// rounding look like a fault.
FlashCall with_random_inputs(FlashCall call) {
  std::vector<Tensor*> inputs = {&call.in.q, &call.in.k, &call.in.v};
  if (call.dout.defined()) inputs.push_back(&call.dout);
  constexpr int64_t kShift = 1032;  // between the inputs, which share one buffer; it keeps them aligned
  int64_t elements = 0;
  for (const Tensor* x : inputs) elements = std::max(elements, x->extent() + 3 * kShift);

  // A prime number of values repeats in step with no stride. Their spread makes the scores about 1.
  const Tensor q = call.in.q;
  const Tensor values = Tensor::empty({std::min<int64_t>(elements, 65537)}, q.dtype(), q.device());
  const float score_deviation = std::abs(call.in.scale) * std::sqrt(static_cast<float>(q.size(3)));
  fill_normal(values, RandomKey(1), 0, 1 / std::sqrt(std::max(score_deviation, 0.25F)));
  const Tensor buffer = clone(values.expand({ceil_div(elements, values.numel()), values.numel()}));
  for (size_t i = 0; i < inputs.size(); ++i) {
    *inputs[i] =
        buffer.as_strided(inputs[i]->shape(), inputs[i]->strides(), static_cast<int64_t>(i) * kShift);
  }
  return call;
}

/// Ids that cut the last row into documents of uneven lengths. They leave slots empty
/// if the bound has any to spare.
Tensor trial_ids(const Documents& documents) {
  const Tensor& like = documents.positions();
  const int64_t batch = like.size(0), length = like.size(1);
  const int64_t spare = documents.most() > 0 ? (documents.most() - batch + 1) / 2 : length;
  const std::array<int64_t, 3> cuts = {length / 3, 1, length - length / 4};
  std::vector<int32_t> ids(like.numel());
  for (int64_t i = 0; i < std::min({std::ssize(cuts), spare, length / 4}); ++i) {
    std::for_each(ids.end() - length + cuts[i], ids.end(), [](int32_t& id) { ++id; });
  }
  return Tensor::from_vector(ids, like.shape(), DType::int32, like.device());
}

std::string attention_mismatch(const char* name, const Tensor& got, const Tensor& expected, double allowed) {
  const std::vector<float> a = clone(got).to_vector(), b = expected.to_vector();
  double error = 0, size = 0;
  for (size_t i = 0; i < a.size(); ++i) {
    error += (double{a[i]} - b[i]) * (double{a[i]} - b[i]);
    size += double{b[i]} * b[i];
  }
  if (error <= allowed * allowed * size) return {};
  return fmt::format("{} has a relative error of {:.2g}", name, std::sqrt(error / size));
}

}  // namespace

bool suits_cudnn(const Tensor& x, cudnn::Packing packing) {
  const cudnn::HeadStrides strides = head_strides(x);
  const bool one_run = strides.batch == x.size(1) * strides.token && strides.head == x.size(3);
  if (x.stride(3) != 1 || (packing == cudnn::Packing::ragged && !one_run)) return false;
  std::array<std::pair<int64_t, int64_t>, 3> dims = {
      {{strides.batch, x.size(0)}, {strides.token, x.size(1)}, {strides.head, x.size(2)}}};
  std::sort(dims.begin(), dims.end());
  int64_t covered = x.size(3);
  for (const auto& [stride, size] : dims) {
    if (stride < covered || stride % 8 != 0) return false;
    covered += (size - 1) * stride;
  }
  return reinterpret_cast<uintptr_t>(x.bytes()) % 16 == 0 && covered <= INT32_MAX;
}

cudnn::Problem FlashCall::problem() const {
  return {.batch = in.q.size(0),
          .length = in.q.size(1),
          .heads = in.q.size(2),
          .kv_heads = in.k.size(2),
          .head_dim = in.q.size(3),
          .value_dim = in.v.size(3),
          .fp16 = for_float("cuDNN", in.q.dtype(), false, false, true),
          .scale = in.scale,
          .q = head_strides(in.q),
          .k = head_strides(in.k),
          .v = head_strides(in.v),
          .backward = dout.defined(),
          .deterministic = dout.defined() && deterministic(),
          .dq = head_strides(dq),
          .dk = head_strides(dk),
          .dv = head_strides(dv),
          .causal = in.mask.causal,
          .window = in.mask.window,
          .packing = packing,
          .slots = packing == cudnn::Packing::ragged ? in.mask.documents.most() : 0};
}

void FlashCall::run(const cudnn::Graph& graph) const {
  const Device device = in.q.device();
  const Tensor workspace =
      Tensor::empty({std::max<int64_t>(graph.workspace_bytes(), 1)}, DType::uint8, device);
  cudnn::Pointers pointers = {
      .q = in.q.bytes(), .k = in.k.bytes(), .v = in.v.bytes(), .workspace = workspace.mutable_bytes()};
  const bool backward = dout.defined();
  pointers.out = backward ? result.out.bytes() : result.out.mutable_bytes();
  if (backward) {
    pointers.dout = dout.bytes();
    pointers.dq = dq.mutable_bytes();
    pointers.dk = dk.mutable_bytes();
    pointers.dv = dv.mutable_bytes();
  }
  const auto execute = [&](const Tensor& stats) {
    pointers.stats = backward ? stats.bytes() : stats.mutable_bytes();
    graph.execute(Stream::current(device).native(), pointers);
  };
  const Documents& documents = in.mask.documents;
  if (packing == cudnn::Packing::masked) {
    pointers.begins = documents.begins().bytes();
    pointers.ends = documents.ends().bytes();
  }
  if (packing != cudnn::Packing::ragged) return execute(result.stats);

  const SlotTables tables =
      slot_tables(documents, {in.q.stride(1), in.k.stride(1), in.v.stride(1), in.q.size(2) * in.q.size(3),
                              in.k.size(2) * in.k.size(3)});
  pointers.lengths = tables.lengths.bytes();
  int layout = 0;
  for (const void** offsets : {&pointers.q_offsets, &pointers.k_offsets, &pointers.v_offsets,
                               &pointers.out_offsets, &pointers.dk_offsets}) {
    *offsets = tables.offsets.select(0, layout++).bytes();
  }
  // Only some cards take ragged statistics, so each slot has room for a whole row's.
  const Tensor stats = Tensor::empty(result.stats.shape().with(0, documents.most()), DType::fp32, device);
  if (backward) stats_to_slots(stats, result.stats, documents);
  execute(stats);
  if (!backward) stats_from_slots(result.stats, stats, documents);
  for (const Tensor& x : backward ? std::vector{dq, dk, dv} : std::vector{result.out}) {
    spoil_tokens_without_slot(x, documents);
  }
}

std::string FlashCall::mismatch(const cudnn::Graph& graph) const {
  // bf16's roundings come to about 0.004.
  constexpr double kAllowed = 0.03, kAllowedInStats = 1e-3;
  const int64_t batch = in.q.size(0), group = in.q.size(2) / in.k.size(2);
  const auto last = [&](const Tensor& x, int dim = 2) {
    const int64_t heads = x.size(dim);
    return x.slice(0, batch - 1, batch).slice(dim, heads - (heads == in.q.size(2) ? group : 1), heads);
  };
  const auto wide_last = [&](const Tensor& x) { return cast(last(x), DType::fp32); };
  FlashCall trial = with_random_inputs(*this);
  AttentionInputs inputs = {wide_last(trial.in.q), wide_last(trial.in.k), wide_last(trial.in.v), in.scale,
                            in.mask};
  if (in.mask.documents.defined()) {
    const Tensor ids = trial_ids(in.mask.documents);
    trial.in.mask.documents = Documents(ids, in.mask.documents.most());
    inputs.mask.documents = Documents(ids.slice(0, batch - 1, batch));
  }
  const AttentionResult expected = {Tensor::empty(last(result.out).shape(), DType::fp32, in.q.device()),
                                    Tensor::empty_like(last(result.stats, 1))};
  plain_attention(inputs, expected);

  if (!dout.defined()) {
    trial.run(graph);
    const std::string fault = attention_mismatch("the output", last(result.out), expected.out, kAllowed);
    return fault.empty()
               ? attention_mismatch("the statistics", last(result.stats, 1), expected.stats, kAllowedInStats)
               : fault;
  }
  // Heads do not affect each other, so only those that are compared need a true forward pass.
  trial.result = {Tensor::zeros(result.out.shape(), result.out.dtype(), dout.device()),
                  Tensor::zeros(result.stats.shape(), DType::fp32, dout.device())};
  copy(last(trial.result.out), expected.out);
  copy(last(trial.result.stats, 1), expected.stats);
  trial.run(graph);
  const AttentionSinks grad = {Tensor::empty_like(inputs.q), Tensor::empty_like(inputs.k),
                               Tensor::empty_like(inputs.v)};
  plain_attention_backward(grad, wide_last(trial.dout), inputs);
  std::string fault = attention_mismatch("dq", last(dq), grad.dq.tensor, kAllowed);
  if (fault.empty()) fault = attention_mismatch("dk", last(dk), grad.dk.tensor, kAllowed);
  if (fault.empty()) fault = attention_mismatch("dv", last(dv), grad.dv.tensor, kAllowed);
  return fault;
}

}  // namespace wg::kernels::cuda
