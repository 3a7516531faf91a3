// The emulated cuDNN is the first version that takes every kind of plan.
#include <cudnn_graph.h>

#include "tests/emu/faults.h"

size_t cudnnGetVersion() {
  const uint64_t other = wg::emu::faults().cudnn_version;
  return other != 0 ? other : 92500;
}
