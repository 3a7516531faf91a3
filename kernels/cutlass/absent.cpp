// Takes gated_product.cu's place in a build without CUTLASS.
#include <widegrad/kernels/cutlass/gated_product.h>

namespace wg::kernels::cuda {

std::string cutlass_version() { return {}; }
bool has_gated_product(Device /*device*/) { return false; }
void gated_product(const GatedProduct& /*product*/) { refuse("this build has no CUTLASS"); }

}  // namespace wg::kernels::cuda
