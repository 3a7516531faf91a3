#include "graph.h"

#include <cudnn_frontend.h>

namespace wg::kernels::cudnn {
namespace {

namespace fe = cudnn_frontend;
using Operand = std::shared_ptr<fe::graph::Tensor_attributes>;

using Json = nlohmann::json;

enum Uid : int64_t {
  kQ = 1,
  kK,
  kV,
  kOut,
  kStats,
  kDout,
  kDq,
  kDk,
  kDv,
  kBegins,
  kEnds,
  kQueryLengths,
  kKeyLengths,
  kQOffsets,
  kKOffsets,
  kVOffsets,
  kOutOffsets,
  kDkOffsets
};

void check(fe::error_t status) {
  if (status.is_bad()) throw Failure(status.get_message());
}

void check(cudnnStatus_t status, const std::string& call) {
  if (status != CUDNN_STATUS_SUCCESS) throw Failure(call + ": " + cudnnGetErrorString(status));
}

// Never destroyed: at exit the driver may already be gone.
cudnnHandle_t handle() {
  static cudnnHandle_t shared = [] {
    cudnnHandle_t created = nullptr;
    check(cudnnCreate(&created), "cudnnCreate");
    return created;
  }();
  return shared;
}

/// Query i sees the keys j with i - left < j <= i + right.
struct Band {
  explicit Band(const Problem& p) {
    if (p.window > 0) left = p.window;
    if (p.causal || p.window > 0) right = p.causal ? 0 : p.window - 1;
  }

  std::optional<int64_t> left, right;
};

/// Hides the scores outside a band, and those of queries outside each key's document. cuDNN takes no band
/// beside a mask of one's own, so this has the operations that cudnn-frontend makes a band of, in the same
/// order.
Operand mask_scores(fe::graph::Graph& graph, Operand scores, const Band& band, const Operand& begins,
                    const Operand& ends) {
  using enum fe::PointwiseMode_t;
  int steps = 0;
  const auto name = [&] { return "mask_" + std::to_string(steps++); };
  const auto step = [&](fe::PointwiseMode_t mode) {
    return fe::graph::Pointwise_attributes().set_name(name()).set_mode(mode);
  };
  const auto typed = [](const Operand& x, fe::DataType_t type) {
    x->set_data_type(type);
    return x;
  };
  const auto constant = [&](auto value) {
    auto x = std::make_shared<fe::graph::Tensor_attributes>(value);
    x->set_name(name());
    return x;
  };
  constexpr int kQuery = 2, kKey = 3;
  const auto index = [&](int axis) {
    return typed(graph.pointwise(scores, step(GEN_INDEX).set_axis(axis)), fe::DataType_t::INT32);
  };
  const auto plus = [&](const Operand& x, auto value) {
    const Operand addend = constant(value);
    const fe::DataType_t type = addend->get_data_type();
    return typed(graph.pointwise(x, addend, step(ADD).set_compute_data_type(type)), type);
  };
  const auto keep = [&](const Operand& a, fe::PointwiseMode_t mode, const Operand& b) {
    const Operand kept =
        typed(graph.pointwise(a, b, step(mode).set_compute_data_type(fe::DataType_t::BOOLEAN)),
              fe::DataType_t::BOOLEAN);
    scores =
        graph.pointwise(scores, constant(-std::numeric_limits<float>::infinity()), kept, step(BINARY_SELECT));
  };
  if (band.right) {
    const Operand query = index(kQuery);
    keep(*band.right > 0 ? plus(query, static_cast<int32_t>(*band.right)) : query, CMP_GE, index(kKey));
  }
  if (band.left) keep(plus(index(kKey), static_cast<float>(*band.left)), CMP_GT, index(kQuery));
  // The bounds go by key, since the backward pass of sm_8x and sm_120 has no room for more values by query.
  if (begins) keep(index(kQuery), CMP_GE, begins);
  keep(index(kQuery), CMP_LT, ends);
  return scores;
}

/// Adds a problem's tensors and its one operation to a graph.
class Definition {
 public:
  /// `account` gets what the graph's own serialisation leaves out: the tensors of offsets, and the operations
  /// that mask documents, once cuDNN has asked for them.
  Definition(fe::graph::Graph& graph, const Problem& problem, Json& account)
      : graph_(graph), p_(problem), account_(account) {
    graph.set_io_data_type(p_.fp16 ? fe::DataType_t::HALF : fe::DataType_t::BFLOAT16)
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT);
    q_ = lay_out(input("q"), kQ, p_.heads, p_.q, offsets("q_offsets", kQOffsets));
    k_ = lay_out(input("k"), kK, p_.kv_heads, p_.k, offsets("k_offsets", kKOffsets));
    v_ = lay_out(input("v"), kV, p_.kv_heads, p_.v, offsets("v_offsets", kVOffsets));
    out_offsets_ = offsets("out_offsets", kOutOffsets);
  }

  void forward() {
    auto options = masked_options<fe::graph::SDPA_attributes>("attention");
    // From 9.21 the frontend prefers its unified engine, which does not see the band within a mask of one's
    // own.
    if (p_.packing == Packing::masked) options.set_implementation(fe::AttentionImplementation_t::COMPOSITE);
    const auto [out, stats] = graph_.sdpa(q_, k_, v_, options.set_generate_stats(true));
    lay_out_like_out(out, kOut)->set_output(true);
    lay_out_stats(stats)->set_output(true);
  }

  void backward() {
    auto options = masked_options<fe::graph::SDPA_backward_attributes>("attention_backward");
    options.set_deterministic_algorithm(p_.deterministic);
    if (p_.packing == Packing::ragged) {
      // This sizes the workspace by the tokens instead of the slots. NVIDIA tests it with multiples of 64.
      const int64_t tokens = (p_.batch * p_.length + 63) / 64 * 64;
      options.set_max_total_seq_len_q(tokens).set_max_total_seq_len_kv(tokens);
    }
    const Operand out = lay_out_like_out(input("out"), kOut), dout = lay_out_like_out(input("dout"), kDout);
    const auto [dq, dk, dv] =
        graph_.sdpa_backward(q_, k_, v_, out, dout, lay_out_stats(input("stats")), options);
    const Operand dk_offsets = offsets("dk_offsets", kDkOffsets);
    lay_out(dq, kDq, p_.heads, p_.dq, out_offsets_)->set_output(true);
    lay_out(dk, kDk, p_.kv_heads, p_.dk, dk_offsets)->set_output(true);
    lay_out(dv, kDv, p_.kv_heads, p_.dv, dk_offsets)->set_output(true);
  }

 private:
  Operand input(const char* name) { return graph_.tensor(fe::graph::Tensor_attributes().set_name(name)); }

  /// `per_sequence` integers for each of `sequences`.
  Operand integers(const char* name, Uid uid, fe::DataType_t type, int64_t sequences,
                   int64_t per_sequence = 1) {
    Operand operand = input(name);
    operand->set_uid(uid).set_data_type(type).set_dim({sequences, 1, 1, per_sequence});
    operand->set_stride({per_sequence, per_sequence, per_sequence, 1});
    return operand;
  }

  Operand offsets(const char* name, Uid uid) {
    if (p_.packing != Packing::ragged) return nullptr;
    Operand operand = integers(name, uid, fe::DataType_t::INT64, p_.slots + 1);
    account_["offsets"][std::to_string(uid)] = *operand;
    return operand;
  }

  // cuDNN always orders dimensions as {batch, head, token, element}; the strides say how memory is laid out.
  Operand lay_out(Operand operand, Uid uid, int64_t heads, const HeadStrides& strides,
                  const Operand& starts) const {
    const bool of_values = uid == kV || uid == kOut || uid == kDout || uid == kDv;
    operand->set_uid(uid)
        .set_dim({p_.sequences(), heads, p_.length, of_values ? p_.value_dim : p_.head_dim})
        .set_stride({strides.batch, strides.head, strides.token, 1})
        .set_ragged_offset(starts);
    return operand;
  }

  Operand lay_out_like_out(Operand operand, Uid uid) const {
    const int64_t token = p_.heads * p_.value_dim;
    return lay_out(std::move(operand), uid, p_.heads, {p_.length * token, token, p_.value_dim}, out_offsets_);
  }

  // Some of cuDNN's kernels assume exactly this layout and dtype, whatever the graph says.
  Operand lay_out_stats(Operand operand) const {
    operand->set_uid(kStats)
        .set_data_type(fe::DataType_t::FLOAT)
        .set_dim({p_.sequences(), p_.heads, p_.length, 1})
        .set_stride({p_.heads * p_.length, p_.length, 1, 1});
    return operand;
  }

  template <class Options>
  Options masked_options(const char* name) {
    Options options;
    options.set_name(name).set_attn_scale(p_.scale);
    if (p_.packing == Packing::masked) return options.set_score_mod(document_mask());
    const Band band(p_);
    if (band.left) options.set_diagonal_band_left_bound(static_cast<int>(*band.left));
    if (band.right) options.set_diagonal_band_right_bound(static_cast<int>(*band.right));
    if (p_.packing == Packing::ragged) {
      options.set_padding_mask(true)
          .set_seq_len_q(integers("query_lengths", kQueryLengths, fe::DataType_t::INT32, p_.slots))
          .set_seq_len_kv(integers("key_lengths", kKeyLengths, fe::DataType_t::INT32, p_.slots));
    }
    return options;
  }

  std::function<Operand(std::shared_ptr<fe::graph::Graph>, Operand)> document_mask() {
    const Operand begins =
        p_.causal ? nullptr : integers("begins", kBegins, fe::DataType_t::INT32, p_.batch, p_.length);
    const Operand ends = integers("ends", kEnds, fe::DataType_t::INT32, p_.batch, p_.length);
    return [begins, ends, band = Band(p_), &account = account_](
               const std::shared_ptr<fe::graph::Graph>& graph, Operand scores) {
      scores = mask_scores(*graph, scores, band, begins, ends);
      graph->serialize(account["score_mask"]);
      account["score_mask"]["result"] = scores->get_name();
      return scores;
    };
  }

  fe::graph::Graph& graph_;
  const Problem& p_;
  Json& account_;
  Operand q_, k_, v_, out_offsets_;
};

std::unordered_map<int64_t, void*> bindings(const Problem& p, const Pointers& pointers) {
  std::unordered_map<int64_t, void*> memory;
  const auto bind = [&](Uid uid, const void* pointer) { memory[uid] = const_cast<void*>(pointer); };
  bind(kQ, pointers.q);
  bind(kK, pointers.k);
  bind(kV, pointers.v);
  bind(kOut, pointers.out);
  bind(kStats, pointers.stats);
  if (p.backward) {
    bind(kDout, pointers.dout);
    bind(kDq, pointers.dq);
    bind(kDk, pointers.dk);
    bind(kDv, pointers.dv);
  }
  if (p.packing == Packing::masked) {
    if (!p.causal) bind(kBegins, pointers.begins);
    bind(kEnds, pointers.ends);
  }
  if (p.packing == Packing::ragged) {
    bind(kQueryLengths, pointers.lengths);
    bind(kKeyLengths, pointers.lengths);
    bind(kQOffsets, pointers.q_offsets);
    bind(kKOffsets, pointers.k_offsets);
    bind(kVOffsets, pointers.v_offsets);
    bind(kOutOffsets, pointers.out_offsets);
    if (p.backward) bind(kDkOffsets, pointers.dk_offsets);
  }
  return memory;
}

}  // namespace

struct Graph::State {
  fe::graph::Graph graph;
  Problem problem;
  Json account;
  int64_t workspace_bytes = 0;
};

Graph::Graph(const Problem& problem, const AbsentDevice* absent) : state_(std::make_unique<State>()) {
  fe::graph::Graph& graph = state_->graph;
  state_->problem = problem;
  if (absent != nullptr) {
    const auto properties = std::make_shared<fe::DeviceProperties>();
    check(properties->deserialize({absent->properties_json.begin(), absent->properties_json.end()}));
    graph.set_device_properties(properties).set_sm_version(absent->compute_capability);
  }
  try {
    Definition definition(graph, problem, state_->account);
    problem.backward ? definition.backward() : definition.forward();
    check(graph.validate());
    graph.serialize(state_->account["graph"]);  // now, since building rewrites the graph
    check(graph.build_operation_graph(absent != nullptr ? nullptr : handle()));
    check(graph.create_execution_plans({fe::HeurMode_t::A}));
    check(graph.check_support());
    check(graph.build_plans());
    check(graph.get_workspace_size(state_->workspace_bytes));
  } catch (const std::runtime_error& error) {
    // Parts of the frontend throw, where most of it returns a status.
    throw Failure(error.what());
  }
}

Graph::~Graph() = default;

int64_t Graph::workspace_bytes() const { return state_->workspace_bytes; }

void Graph::execute(CUstream_st* stream, const Pointers& pointers) const {
  std::unordered_map<int64_t, void*> memory = bindings(state_->problem, pointers);
  check(cudnnSetStream(handle(), stream), "cudnnSetStream");
  check(state_->graph.execute(handle(), memory, pointers.workspace));
}

std::string Graph::describe(const Pointers& pointers) const {
  Json all = state_->account;
  for (const auto& [uid, pointer] : bindings(state_->problem, pointers)) {
    all["memory"][std::to_string(uid)] = reinterpret_cast<uintptr_t>(pointer);
  }
  return all.dump();
}

}  // namespace wg::kernels::cudnn
