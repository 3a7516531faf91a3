#include <widegrad/kernels/copy.h>
#include <widegrad/kernels/elementwise.h>
#include <widegrad/kernels/master.h>

namespace wg::kernels {

// Master::split and Master::byte go through the host: they are the formats that the general kernels cannot
// express.

void store_precise(const Tensor& weights, const Tensor& master, Master format, const Tensor& values) {
  if (const bool byte = format == Master::byte; byte || format == Master::split) {
    std::vector<float> high = values.to_vector();
    std::vector<int16_t> low(high.size());
    for (size_t i = 0; i < high.size(); ++i) {
      if (byte) high[i] = round_to_byte(high[i]);
      low[i] = byte ? int16_t{split_byte(high[i])} : split_low(high[i]);
      high[i] = split_high(high[i]);
    }
    weights.copy_from(Tensor::from_vector(high, weights.shape(), DType::bf16));
    master.copy_from(Tensor::from_vector(low, master.shape(), master.dtype()));
    return;
  }
  copy_into(weights, values);
  if (format == Master::fp32) copy_into(master, values);
  if (format == Master::kahan) binary_into(master, Binary::subtract, values, weights);
}

void load_precise(const Tensor& weights, const Tensor& master, Master format, const Tensor& values) {
  if (const bool byte = format == Master::byte; byte || format == Master::split) {
    std::vector<float> joined = weights.to_vector();
    const std::vector<int16_t> low = master.to_vector<int16_t>();
    for (size_t i = 0; i < joined.size(); ++i) {
      // One value in 256 lies halfway between two bf16s. With a last bit set, it rounds to its own weight.
      const int tie = low[i] == INT8_MIN ? 1 : 0;
      joined[i] = join_split(joined[i], static_cast<int16_t>(byte ? low[i] * 256 + tie : low[i]));
    }
    values.copy_from(Tensor::from_vector(joined));
    return;
  }
  copy_into(values, format == Master::fp32 ? master : weights);
  if (format == Master::kahan) copy_into({values, true}, master);
}

}  // namespace wg::kernels
