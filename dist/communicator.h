// Collectives between the ranks of a run: NCCL between GPUs, Gloo between CPU processes.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include <widegrad/core/tensor.h>

namespace wg::dist {

/// A collective that has been issued. Leave its tensor alone until wait(). An empty handle counts as done.
class Work {
 public:
  Work() = default;
  explicit Work(std::function<void()> wait) : wait_(std::move(wait)) {}

  /// On a GPU, orders the current stream behind the collective: the host goes on, and a CUDA graph can
  /// capture it. On the CPU, blocks, and throws Error if the collective failed. May be called again.
  void wait() const {
    if (wait_) wait_();
  }

 private:
  std::function<void()> wait_;
};

/// One rank's end of a run; join() in launch.h makes it. Every rank issues the same collectives in the same
/// order, from one thread. They run in that order, each after the work that was on the current stream when it
/// was issued. All work in place on a contiguous tensor on device(), of any dtype but int16, and keep it
/// alive until they finish. `label` says in a few words what a call is for, and appears in error messages.
///
/// When a rank dies or stalls, the others throw an Error that names it. A GPU cannot be called back from a
/// collective, so there they log the same message and exit with status 1. So does the CPU in the rare case
/// that Gloo's own thread meets the loss first. Subclasses are not part of the stable API.
class Communicator : wg::detail::Scoped {
 public:
  virtual ~Communicator() = default;

  /// The communicator of a run with one rank. It uses no network, and its collectives do nothing.
  static std::shared_ptr<Communicator> alone(Device device = {});

  int rank() const { return rank_; }
  int size() const { return size_; }
  Device device() const { return device_; }

  /// This rank's part of `buffer`, as a flat view: the rank()-th of size() equal parts.
  Tensor shard(const Tensor& buffer) const;

  /// shard(buffer) becomes its sum over the ranks. The rest of `buffer` is left unspecified.
  [[nodiscard]] Work reduce_scatter(const Tensor& buffer, std::string_view label);
  /// Fills `buffer` with every rank's shard(buffer).
  [[nodiscard]] Work all_gather(const Tensor& buffer, std::string_view label);
  /// `tensor` becomes its sum over the ranks, with the same bits on all of them.
  [[nodiscard]] Work all_reduce(const Tensor& tensor, std::string_view label);
  /// `tensor` becomes a copy of rank `root`'s.
  [[nodiscard]] Work broadcast(const Tensor& tensor, int root, std::string_view label);

  // The host waits in each of these, for the timeout at most.

  /// Waits for the collectives issued so far and for the current stream. Call it before reading a result back
  /// from a GPU, above all after launching a graph, whose collectives nothing else watches.
  virtual void synchronize(std::string_view label) = 0;
  /// synchronize(), and then waits until every rank has got this far.
  void barrier(std::string_view label);
  /// Every rank's `text`, in rank order. The texts may differ in length and hold any bytes.
  std::vector<std::string> all_gather_text(std::string_view text, std::string_view label);

 protected:
  enum class Kind { reduce_scatter, all_gather, all_reduce, broadcast };

  struct Collective {
    Kind kind;
    Tensor tensor;  ///< Flat, and not empty.
    int root;
    std::string name;  ///< Such as "all-reduce (gradient norm)".
  };

  Communicator(int rank, int size, Device device) : rank_(rank), size_(size), device_(device) {}
  virtual Work issue(Collective collective) = 0;

 private:
  Work check_and_issue(Kind kind, const Tensor& tensor, int root, std::string_view label);

  int rank_;
  int size_;
  Device device_;
};

}  // namespace wg::dist
