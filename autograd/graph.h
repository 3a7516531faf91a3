// The graph that ops record and the backward pass walks. Internal.
#pragma once

#include <list>
#include <string>
#include <thread>
#include <unordered_map>

#include <widegrad/autograd/leaves.h>
#include <widegrad/autograd/record.h>
#include <widegrad/kernels/fp8.h>

namespace wg::detail {

/// One variable that needs a gradient: a leaf, a view of another node, or the result of an op.
struct Node : Scoped {
  enum class Kind { leaf, view, op };

  Node(Kind node_kind, const char* node_name, const Tensor& value, DType dtype);
  ~Node();

  /// Counts up as nodes are made, so a node's inputs always come before it.
  static uint64_t next_order();

  Kind kind;
  std::string name;
  uint64_t order = next_order();
  std::vector<std::shared_ptr<Node>> inputs;  ///< Null where an input needs no gradient.
  std::list<std::shared_ptr<std::function<void(const Tensor&)>>> hooks;

  // The gradient. `grad` may hold memory while has_grad is false: the next write then overwrites it.
  Shape shape;
  DType grad_dtype;
  Device device;
  Tensor grad;
  bool has_grad = false;
  bool borrowed = false;  ///< `grad` came from Sinks::pass, so others may share it.
  /// It is a leaf, or made of leaves and constants alone. Its gradient is then a sum over the batch already,
  /// and is kept as wide as theirs.
  bool of_parameters = kind == Kind::leaf;

  // Ops. `backward` is empty once it has run.
  Backward backward;
  std::vector<WriteWatch> watches;
  std::optional<size_t> bias;  ///< The input that the op added to its result, or to each row of that.

  // Views.
  ViewMap map;
  bool strided = false;  ///< The memory that its gradient is routed to may not be contiguous.

  // Leaves.
  std::vector<RowPart> row_parts;
  bool frozen = false, bound = false, own_grad_dtype = false;
  bool partial = false;              ///< A backward pass that was to add to the gradient threw.
  Seeding seeding = Seeding::plain;  ///< Of the last pass that reached it.
  std::thread::id claimant;          ///< The thread whose backward pass is adding to it, if any.

  /// A view sends gradients on to its source, unless a hook wants to see them.
  bool is_routed() const { return kind == Kind::view && hooks.empty(); }
  /// The node whose memory receives this one's gradient.
  Node& owner();
  /// The sink for one contribution to this node's gradient. `must_add` asks for one that accumulates.
  Sink claim(bool must_add);
  /// Contributes `gradient` as it is, sharing its memory if this is the first contribution.
  void receive(const Tensor& gradient);
  /// Makes grad_dtype as wide as that of each input.
  void widen();
  /// Makes `grad` safe to write to.
  void unshare();
  /// Sends the complete gradient on to the inputs, and frees what was kept for that.
  void propagate(BiasClaims& claims);
};

using Nodes = std::vector<std::shared_ptr<Node>>;

/// Lets a norm write the gradient of a bias in the residual branch before it. It lasts for one backward pass.
class BiasClaims {
 public:
  explicit BiasClaims(const Nodes& pass);

  /// If the op's input 0 is a sum, and the op completes that sum's gradient: the sink of a bias within the
  /// second term, which is then this op's to write. Empty unless that is the sum's gradient, summed over
  /// rows.
  static Sink claim(Sinks& grad);
  bool is_claimed(const Node& node, size_t input) const;

 private:
  struct Term {
    int readers = 0;
    const Node* oldest_reader = nullptr;
    bool claimed = false;
  };
  std::unordered_map<const Node*, Term> terms_;  ///< The ops of the pass that have a bias.
};

class Deferred;

struct VariableState {
  Tensor value;
  std::shared_ptr<Node> node;  ///< Null for a constant.
  std::function<void()> before_read;
  std::shared_ptr<Deferred> deferred;  ///< Set if `value` is, or was, written late.
  /// `value` in e4m3 as it was when the watch began, if the kernel that made it wrote that.
  struct Codes {
    kernels::Fp8Matrix matrix;
    WriteWatch watch;
  };
  std::optional<Codes> codes;
  /// For SavedInput: makes `value` as it was when the watch began.
  struct Remake {
    std::function<Tensor()> function;
    WriteWatch watch;
  };
  std::optional<Remake> remake;
  bool is_mean = false;  ///< See holds_mean().
  Fp8Use fp8_use = Fp8Use::none;
  bool wide_stream = false;
  std::optional<DType> kept_dtype;
};

struct VariableAccess {
  static VariableState& state(const Variable& variable) { return variable.state(); }
  /// Null unless a gradient flows to the variable.
  static std::shared_ptr<Node> node(const Variable& variable) {
    return variable.defined() && variable.requires_grad() ? variable.state_->node : nullptr;
  }
  static Variable make(const Tensor& value, std::shared_ptr<Node> node) {
    Variable result(value);
    result.state_->node = std::move(node);
    return result;
  }
};

/// A key for sets and maps, which is equal where is_same() holds.
inline const void* identity_of(const Variable& variable) { return &VariableAccess::state(variable); }

/// Refuses an undefined variable, such as `{}`, for an argument that is not optional.
void require_defined(const char* op,
                     std::initializer_list<std::pair<const char*, const Variable&>> arguments);

/// Whether this is a mean over a batch, or a scalar that is made of one and has not been multiplied back: by
/// a variable, or by a number of at least 1. A trainer would divide it twice. While gradients are on, the
/// mean of a constant does not count.
bool holds_mean(const Variable& x);
/// Returns `result`, which is an op's, and says whether it holds a mean.
Variable as_mean(Variable result, bool is_mean);

/// record() for a `value` that is a + b, whichever kernel made it.
Variable record_add(const Tensor& value, const Variable& a, const Variable& b);

/// Returns `result`, whose op added its input `bias`, if that is defined, to each row and did nothing after.
Variable with_bias(Variable result, size_t bias);

/// Returns `result`, a projection of `x`. That is an activation if `x` is a constant or has a batch, even
/// where the batch is a leaf.
Variable as_projection(Variable result, const Variable& x);

/// The ops and views made from order `since` on that `root` depends on, newest first, which is an order in
/// which a backward pass can run them.
Nodes nodes_behind(const std::shared_ptr<Node>& root, uint64_t since);

/// A whole backward pass.
void run_backward(const std::shared_ptr<Node>& root, const Tensor& seed, Seeding seeding);

/// The part of a pass that covers the nodes made from order `since` on. Older nodes receive gradients, and it
/// is left to the pass around this one to run them and to report leaves.
void run_nested_backward(const std::shared_ptr<Node>& root, const Tensor& seed, uint64_t since);

/// In anomaly mode, throws if `x` is not finite. `what` says which tensor of the op it is.
void check_anomaly(const char* op, const char* what, const Tensor& x);

}  // namespace wg::detail
