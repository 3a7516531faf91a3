// What the optimizer works out, and checks, before it touches any parameter. Internal.
#pragma once

#include <memory>
#include <vector>

#include <widegrad/optim/optimizer.h>
#include <widegrad/optim/saved_state.h>

namespace wg::optim::detail {

/// `parameters` without the later names of a tied one. Refuses what is no parameter, and names that repeat.
std::vector<NamedParameter> distinct_parameters(const std::vector<NamedParameter>& parameters);

struct Setup : wg::detail::Scoped {
  /// Refuses bad arguments, and ranks that disagree about them. Collective.
  Setup(const std::vector<NamedParameter>& named, Rule update_rule, const Options& settings,
        std::shared_ptr<dist::Communicator> ranks);

  /// Refuses a name that is not one of the layout's.
  size_t index_of(std::string_view parameter) const;
  /// The header of this run's state before its first step.
  StateHeader header() const;
  float weight_decay(size_t parameter) const;
  /// This rank's piece of a parameter that is not frozen, cut up for the kernels.
  std::vector<kernels::Chunk> chunks(size_t parameter) const;

  Options options;
  std::vector<Rule> rules;           ///< The optimizer's own, and then those of groups.
  std::vector<Variable> parameters;  ///< Those of the layout.
  dist::Layout layout;
  std::shared_ptr<dist::Communicator> communicator;
};

}  // namespace wg::optim::detail
