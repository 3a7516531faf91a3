#include <utility>

#include <widegrad/core/stream.h>
#include <widegrad/dist/rounds.h>
#include <widegrad/kernels/copy.h>

namespace wg::dist {
namespace {

/// A ballot counts the ranks that begin a round, and then those that settle for each Reason.
constexpr int64_t kBallotPlaces = 4;

Tensor ballot_for(int64_t place, Device device) {
  Tensor ballot = Tensor::zeros({kBallotPlaces}, DType::fp32, device);
  kernels::fill(ballot.select(0, place), 1);
  return ballot;
}

}  // namespace

Rounds::Rounds(const Layout& layout, std::shared_ptr<Communicator> communicator)
    : communicator_(std::move(communicator)) {
  for (size_t block = 0; block <= layout.blocks; ++block) turns_.push_back({Turn::Kind::first_gather, block});
  std::vector<bool> met(layout.blocks + 1);
  for (size_t b = 0; b < layout.buckets.size(); ++b) {
    // The block before is gathered while this one's backward pass runs.
    const size_t block = layout.buckets[b].block;
    if (block > 1 && !met[block] && block - 1 + kKeptBlocks <= layout.blocks)
      turns_.push_back({Turn::Kind::second_gather, block - 1});
    met[block] = true;
    if (!layout.buckets[b].frozen) turns_.push_back({Turn::Kind::reduce, b});
  }
  next_ = turns_.size();
}

Rounds::Party* Rounds::party_of(const Turn& turn) const {
  if (turn.kind == Turn::Kind::reduce) return reducer;
  if (turn.kind == Turn::Kind::second_gather) return reducer != nullptr ? gatherer : nullptr;
  return turn.number > 0 || count_ == 1 ? gatherer : nullptr;
}

void Rounds::take_next(bool wanted) {
  if (Party* const party = party_of(turns_[next_])) party->take_turn(turns_[next_].number, wanted);
  if (++next_ == turns_.size()) std::exchange(vote_, {}).wait();
}

void Rounds::begin() {
  if (count_++ == 0) began_in_graph_ = Stream::current(communicator_->device()).capturing();
  next_ = 0;
}

void Rounds::open() {
  if (next_ < turns_.size()) return;
  if (communicator_->size() > 1)
    vote_ = communicator_->all_reduce(ballot_for(0, communicator_->device()), "vote on another round");
  begin();
}

void Rounds::close() {
  while (next_ < turns_.size()) take_next(false);
}

void Rounds::gather(size_t block) {
  for (bool wanted = false; !wanted;) {
    open();
    const Turn& turn = turns_[next_];
    wanted = turn.kind != Turn::Kind::reduce && turn.number == block && party_of(turn) != nullptr;
    take_next(wanted);
  }
}

void Rounds::run_ahead() {
  while (next_ < turns_.size()) {
    const Party* const party = party_of(turns_[next_]);
    if (party != nullptr && !party->is_ready(turns_[next_].number)) return;
    take_next(true);
  }
}

bool Rounds::is_needed(Reason reason) {
  if (communicator_->size() == 1) return false;
  const int64_t place = 1 + static_cast<int64_t>(reason);
  const Tensor ballot = ballot_for(place, communicator_->device());
  communicator_->all_reduce(ballot, "vote on another round").wait();
  if (Stream::current(communicator_->device()).capturing()) {
    WG_REQUIRE(count_ <= count_in_last_step_,
               "optimizer: the captured step has more passes than the one before it; take an ordinary step "
               "with the same passes first");
    return count_ < count_in_last_step_;
  }
  communicator_->synchronize("vote on another round");
  const std::vector<float> votes = ballot.to_vector();
  if (votes[0] > 0) return true;
  for (int64_t other = 1; other < kBallotPlaces; ++other) {
    WG_ENSURE(other == place || votes[other] == 0,
              "optimizer: the ranks are out of step; from stage 2 on, all of them have to call step(), "
              "zero_grad() and with_weights() at the same points");
  }
  return false;
}

void Rounds::settle(Reason reason) {
  // A graph would go on reading weights that were gathered once, outside it.
  WG_REQUIRE(count_ == 0 || began_in_graph_ == Stream::current(communicator_->device()).capturing(),
             "optimizer: weights were read between the last step and the capture of a CUDA graph; read them "
             "inside optim::with_weights()");
  close();
  while (is_needed(reason)) {
    begin();
    close();
  }
  if (reason == Reason::step) count_in_last_step_ = count_;
  forget();
}

void Rounds::forget() {
  std::exchange(vote_, {}).wait();
  next_ = turns_.size();
  count_ = 0;
  if (gatherer != nullptr) gatherer->settled();
}

}  // namespace wg::dist
