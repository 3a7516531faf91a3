// The order of collectives when gradients or weights are sharded. Internal.
//
// Ranks may use different parameters and run different numbers of micro-batches, and yet have to issue the
// same collectives. So these come in rounds that depend on the layout alone. A round gathers each block's
// weights in forward order, and then in backward order gathers them again and reduces the gradients. A rank
// moves through a round as its work needs, takes its turn in whatever it does not need, and begins another
// round for what it has passed. Each round opens with a vote, from which a rank that has finished learns that
// it has to serve one more.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include <widegrad/dist/buckets.h>
#include <widegrad/dist/communicator.h>

namespace wg::dist {

class Rounds : wg::detail::Scoped {
 public:
  /// The blocks used last stay gathered, so a round does not gather those twice in a row.
  static constexpr size_t kKeptBlocks = 2;

  /// What takes the turns of one kind. They are numbered by block for gathers, and by bucket for reductions.
  class Party {
   public:
    /// Whether this rank would take the turn now, before anything forces it to.
    virtual bool is_ready(size_t number) const = 0;
    /// Issues the turn's collectives. Unless `wanted`, this rank is only on its way to a later one.
    virtual void take_turn(size_t number, bool wanted) = 0;
    /// Lets go of the blocks that it has gathered.
    virtual void end_pass() {}
    /// Lets go of all that it has gathered.
    virtual void settled() {}

   protected:
    ~Party() = default;
  };

  /// Why the ranks settle. They have to agree on it.
  enum class Reason : uint8_t { step, dropped_step, weights };

  Rounds(const Layout& layout, std::shared_ptr<Communicator> communicator);

  /// Takes every turn up to the next gather of `block`. Block 0 is gathered once until the ranks settle.
  void gather(size_t block);
  /// Takes the coming turns for as long as their parties are ready.
  void run_ahead();
  /// Begins a round, unless one is under way.
  void open();
  /// Takes the remaining turns of the round that is under way, if any.
  void close();
  /// Closes, and then serves the other ranks' rounds until all have settled. Among several ranks the host
  /// waits for that, except in a CUDA graph, which gets as many rounds as the step before it. Collective.
  void settle(Reason reason);
  /// Settles without a word to the other ranks, after a CUDA graph's launch has changed the weights.
  void forget();

  /// The rounds begun since the ranks last settled.
  int64_t count() const { return count_; }
  Communicator& communicator() const { return *communicator_; }

  /// Turns that have no party are left out. Change these on all ranks, when they have settled.
  Party *gatherer = nullptr, *reducer = nullptr;

 private:
  struct Turn {
    enum class Kind : uint8_t { first_gather, second_gather, reduce } kind;
    size_t number;
  };

  /// Null if the turn is left out.
  Party* party_of(const Turn& turn) const;
  void take_next(bool wanted);
  void begin();
  /// Says that this rank has settled, and returns whether another has begun a round.
  bool is_needed(Reason reason);

  std::shared_ptr<Communicator> communicator_;
  std::vector<Turn> turns_;
  size_t next_ = 0;  ///< The number of turns when no round is under way.
  int64_t count_ = 0, count_in_last_step_ = 0;
  bool began_in_graph_ = false;
  Work vote_;
};

}  // namespace wg::dist
