// Muon: momentum, made nearly orthogonal by a Newton-Schulz iteration. It is for a group of hidden matrices:
//
//   Optimizer optimizer(model.parameters(), adamw(),
//                       {.groups = {{.parameters = model.hidden_matrices(), .rule = muon()}}});
#pragma once

#include <widegrad/optim/rule.h>

namespace wg::optim {

struct MuonOptions {
  double momentum = 0.95;
  bool nesterov = true;
};

/// torch.optim.Muon with adjust_lr_fn="match_rms_adamw", so AdamW's rate and decay suit it. Its moment is
/// "momentum".
Rule muon(const MuonOptions& options = {});

}  // namespace wg::optim
