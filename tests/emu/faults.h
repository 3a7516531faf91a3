// Makes the emulated libraries misbehave, for tests of the checks and fallbacks around them.
#pragma once

#include <cstdint>

namespace wg::emu {

enum class Fault : uint8_t {
  none,
  refuses,
  miscomputes,
  // These are cuDNN's.
  drops_window,
  drops_documents,       ///< When it masks whole rows.
  trips_on_empty_slots,  ///< An empty last slot writes NaN to the token before it. For cudnn_ragged.
  // The rest are cuBLASLt's, and the real one does each of them.
  objects,         ///< The heuristic refuses with CUBLAS_STATUS_INVALID_VALUE.
  overpromises,    ///< The heuristic's favourite algorithm does not run.
  rounds_coarsely  ///< Sums truncate as on an A100's tensor cores, and a second kernel adds the bias.
};

struct Faults {
  Fault cudnn = Fault::none;
  Fault cudnn_ragged = Fault::none;  ///< Only plans with a slot for each document.
  Fault cublas = Fault::none;
  Fault cublas_epilogues = Fault::none;  ///< Only products with a bias or GELU.
  Fault gated_product = Fault::none;     ///< The twin of the CUTLASS kernel.
  uint64_t cudnn_version = 0;            ///< In place of 9.25.0.
  bool pins_at_most_2_gib = false;       ///< As Linux 6.11 is reported to.
  bool queries_block = false;  ///< cudaEventQuery never returns, as behind a thread stuck in the driver.
};

inline Faults& faults() {
  static Faults current;
  return current;
}

}  // namespace wg::emu
