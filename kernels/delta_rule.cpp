#include <widegrad/kernels/aliasing.h>
#include <widegrad/kernels/delta_chunks.h>
#include <widegrad/kernels/dispatch.h>
#include <widegrad/kernels/reduce.h>

namespace wg::kernels {
namespace {

constexpr std::string_view kDeltaName = "delta_rule";
/// Keeps a chunk's offsets within an int.
constexpr int64_t kMostDeltaDim = 4096;
/// Two blocks for each multiprocessor of an H100.
constexpr int64_t kMostDeltaBlocks = 264;

Shape delta_state_shape(const DeltaInputs& in) {
  return {in.v.size(0), in.v.size(2), in.k.size(3), in.v.size(3)};
}

Shape chunk_states_shape(const DeltaInputs& in) {
  return delta_state_shape(in).inserted(2, ceil_div(in.v.size(1), kDeltaChunk));
}

/// Checks the inputs, and begins a pass over them.
DeltaPass delta_pass_of(const DeltaInputs& in) {
  const auto& [q, k, v, g, beta, documents] = in;
  const Device device = check_floats(kDeltaName, {q, k, v, g, beta});
  WG_REQUIRE(q.rank() == 4 && v.rank() == 4 && k.shape() == q.shape() && v.size(0) == q.size(0) &&
                 v.size(1) == q.size(1),
             "{}: needs q and k [batch, T, key_heads, K] and v [batch, T, heads, V], got {}, {} and {}",
             kDeltaName, q.shape(), k.shape(), v.shape());
  WG_REQUIRE(k.size(2) > 0 && v.size(2) > 0 && v.size(2) % k.size(2) == 0,
             "{}: {} heads are not a multiple of {} key heads", kDeltaName, v.size(2), k.size(2));
  WG_REQUIRE(std::min(k.size(3), v.size(3)) > 0 && std::max(k.size(3), v.size(3)) <= kMostDeltaDim,
             "{}: a key and a value have from 1 to {} elements, got {} and {}", kDeltaName, kMostDeltaDim,
             k.size(3), v.size(3));
  check_shape(kDeltaName, "g", g, v.shape().without(3));
  check_shape(kDeltaName, "beta", beta, v.shape().without(3));
  documents.require_for(kDeltaName, v);

  const int64_t teams = std::min<int64_t>(
      v.size(0) * v.size(2), planned_device(device).is_cuda() ? kMostDeltaBlocks : num_threads());
  const int64_t floats = detail::DeltaScratch{int(k.size(3)), int(v.size(3))}.floats();
  return {{contiguous(q), contiguous(k), contiguous(v), contiguous(g), contiguous(beta), documents},
          Tensor::empty({teams, floats}, DType::fp32, device)};
}

void run_delta_pass(const DeltaPass& pass) {
  const Tensor &k = pass.in.k, &v = pass.in.v;
  if (v.numel() == 0) return;
  // The recurrence itself has three products for each token, and its gradient twice as many.
  if (shapes_only()) shapes_only()->flops += (pass.dout.defined() ? 12 : 6) * double(v.numel() * k.size(3));
  WG_ON_DEVICE(v.device(), delta_rule_pass, pass);
}

}  // namespace

DeltaResult delta_rule(const DeltaInputs& in) {
  DeltaPass pass = delta_pass_of(in);
  pass.states = Tensor::empty(chunk_states_shape(in), DType::fp32, in.v.device());
  pass.out = Tensor::empty_like(in.v);
  run_delta_pass(pass);
  return {pass.out, pass.states};
}

Tensor run_delta_rule(const DeltaInputs& in, const Tensor& state) {
  DeltaPass pass = delta_pass_of(in);
  WG_REQUIRE(!state.defined() || (state.dtype() == DType::fp32 && state.is_contiguous() &&
                                  state.device() == in.v.device() && state.shape() == delta_state_shape(in)),
             "{}: the state has to be contiguous fp32{} on {}, got {}", kDeltaName, delta_state_shape(in),
             in.v.device(), describe(state));
  pass.state = state;
  pass.out = Tensor::empty_like(in.v);
  run_delta_pass(pass);
  return pass.out;
}

void delta_rule_backward(const DeltaSinks& grad, const Tensor& dout, const DeltaInputs& in,
                         const Tensor& states) {
  DeltaPass pass = delta_pass_of(in);
  const Device device =
      check_floats(kDeltaName, {in.v, dout, states},
                   {grad.dq.tensor, grad.dk.tensor, grad.dv.tensor, grad.dg.tensor, grad.dbeta.tensor});
  check_shape(kDeltaName, "dout", dout, in.v.shape());
  check_shape(kDeltaName, "the states", states, chunk_states_shape(in));
  pass.dout = contiguous(dout);
  pass.states = contiguous(cast(states, DType::fp32));

  // A gradient goes straight to its sink if it can, and otherwise through fp32. There the heads that share a
  // key head are summed.
  struct Staged {
    Sink sink;
    Tensor buffer;
  };
  std::vector<Staged> staged;
  std::vector<Tensor> direct;
  const auto place = [&](const char* name, const Sink& sink, const Tensor& x) -> Sink {
    check_shape(kDeltaName, name, sink.tensor, x.shape());
    const Shape by_head = x.shape().with(2, in.v.size(2));
    const auto shares = [&](const Tensor& other) { return may_overlap(sink.tensor, other); };
    if (sink && sink.tensor.is_contiguous() && by_head == x.shape() && std::ranges::none_of(direct, shares)) {
      direct.push_back(sink.tensor);
      return sink;
    }
    return staged.emplace_back(Staged{sink, Tensor::empty(by_head, DType::fp32, device)}).buffer;
  };
  pass.grad = {place("dq", grad.dq, in.q), place("dk", grad.dk, in.k), place("dv", grad.dv, in.v),
               place("dg", grad.dg, in.g), place("dbeta", grad.dbeta, in.beta)};
  run_delta_pass(pass);
  for (const auto& [sink, buffer] : staged) {
    if (!sink) continue;
    const Shape& shape = sink.tensor.shape();
    sum_into({sink.tensor.unsqueeze(3), sink.accumulate},
             buffer.view(shape.inserted(3, buffer.size(2) / shape[2])));
  }
}

}  // namespace wg::kernels
