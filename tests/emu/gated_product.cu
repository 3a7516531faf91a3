// The emulated twin of kernels/cutlass/gated_product.cu. Plain loops stand in for CUTLASS's main loop, and
// hand their sums to the real epilogue.
#include <widegrad/kernels/cutlass/gated_epilogue.cuh>

#include "tests/emu/faults.h"

namespace wg::kernels::cuda {
namespace {

struct GatedOperands {
  Reader a, b;
  int64_t rows, depth, width;
  float skew;
};

template <bool kBackward>
void gated_tile(GatedOperands p, GatedEpilogue<kBackward> epilogue) {
  constexpr int kColumns = GatedEpilogue<kBackward>::kColumns;
  const auto thread = static_cast<int>(threadIdx.x);
  const auto sum = [&](int i) {
    const int64_t row = int64_t{blockIdx.x} * kGatedTile + tile_row(thread, i);
    const int64_t column = int64_t{blockIdx.y} * kColumns + tile_column(thread, i) % kColumns;
    const int64_t half = tile_column(thread, i) / kColumns;
    float total = 0;
    for (int64_t l = 0; row < p.rows && column < p.width && l < p.depth; ++l) {
      total += p.a.at(row * p.depth + l) *
               p.b.at(kBackward ? l * p.width + column : (half * p.width + column) * p.depth + l);
    }
    return p.skew * total;
  };
  epilogue.finish(sum, blockIdx.x, blockIdx.y, thread);
}

template <bool kBackward>
void launch_gated(const GatedProduct& p) {
  const GatedOperands operands = {
      Reader(p.a), Reader(p.b), p.a.size(0),
      p.a.size(1), p.width(),   emu::faults().gated_product == emu::Fault::miscomputes ? 1.125F : 1};
  // As CUTLASS's scheduler may, it runs a row and a column of tiles that lie outside.
  const dim3 tiles = {blocks_for(operands.rows, kGatedTile) + 1,
                      blocks_for(operands.width, GatedEpilogue<kBackward>::kColumns) + 1};
  const GatedEpilogue<kBackward> epilogue(p);
  emu::detail::launch({"CUTLASS gated product", reinterpret_cast<const void*>(gated_tile<kBackward>), tiles,
                       kGatedTile, 0, 2 * operands.rows * p.b.numel()},
                      Stream::current(p.a.device()).native(), {}, [=] { gated_tile(operands, epilogue); });
}

}  // namespace

std::string cutlass_version() { return "emulated"; }

bool has_gated_product(Device device) { return device_info(device).compute_capability == 90; }

void gated_product(const GatedProduct& p) {
  WG_ENSURE(emu::faults().gated_product != emu::Fault::refuses, "cudaLaunchKernelEx failed");
  for (const Tensor& x : {p.a, p.backward ? p.b : p.b.t(), p.hidden, p.out}) {
    if (!x.is_contiguous() || !all_bf16_packs(x.size(1), {x}) || p.width() % kPack != 0)
      emu::violation("CUTLASS: %s is not dense bf16 with rows on multiples of 16 bytes", describe(x).c_str());
  }
  p.backward ? launch_gated<true>(p) : launch_gated<false>(p);
}

}  // namespace wg::kernels::cuda
