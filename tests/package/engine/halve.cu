#include <widegrad/kernels/map.h>

namespace {

struct Halve {
  WG_HOST_DEVICE float operator()(float x) const { return x / 2; }
};

}  // namespace

void halve(const wg::Tensor& x) { wg::kernels::map_into(x, Halve{}, x); }
