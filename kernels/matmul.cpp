// Brings any product to the one batched form that the backends take.
#include <optional>

#include <widegrad/kernels/aliasing.h>
#include <widegrad/kernels/dispatch.h>
#include <widegrad/kernels/matmul.h>
#include <widegrad/kernels/reduce.h>

namespace wg::kernels {
namespace {

Shape batch_shape(const Tensor& x) { return x.shape().without(-1).without(-1); }

Shape product_shape(const Tensor& a, const Tensor& b) {
  WG_REQUIRE(a.rank() >= 2 && b.rank() >= 2 && a.size(-1) == b.size(-2),
             "matmul: needs [..., m, k] and [..., k, n], got {} and {}", a.shape(), b.shape());
  return broadcast(batch_shape(a), batch_shape(b), "matmul's batch dimensions")
      .inserted(-1, a.size(-2))
      .inserted(-1, b.size(-1));
}

/// The one stride that steps through dimensions [0, end), if there is one.
std::optional<int64_t> merged_stride(const Tensor& x, int end) {
  int64_t stride = 0, count = 1;
  for (int dim = end - 1; dim >= 0; --dim) {
    if (x.size(dim) == 1) continue;
    if (count == 1) stride = x.stride(dim);
    if (x.stride(dim) != stride * count) return std::nullopt;
    count *= x.size(dim);
  }
  return stride;
}

/// x [..., m, n] as one matrix of all its rows, if that takes no copy.
std::optional<Tensor> stacked_rows(const Tensor& x) {
  const auto stride = merged_stride(x, x.rank() - 1);
  if (!stride) return std::nullopt;
  return x.as_strided(rows_shape(x.shape()), {*stride, x.stride(-1)});
}

/// x as [batch, rows, columns] in row-major form, if that takes no copy.
std::optional<Tensor> row_major_batch(const Tensor& x) {
  const int64_t rows = x.size(-2), columns = x.size(-1);
  const auto batch_stride = merged_stride(x, x.rank() - 2);
  const int64_t leading = rows == 1 ? columns : x.stride(-2);
  if (!batch_stride || (columns > 1 && x.stride(-1) != 1) || leading < columns) return std::nullopt;
  return x.as_strided({batch_shape(x).numel(), rows, columns}, {*batch_stride, leading, 1});
}

Tensor gemm_operand(const Tensor& x, const Shape& batch, DType dtype) {
  const Tensor whole = cast(x, dtype).expand(batch.inserted(-1, x.size(-2)).inserted(-1, x.size(-1)));
  if (const auto plain = row_major_batch(whole)) return *plain;
  if (const auto transposed = row_major_batch(whole.t())) return transposed->t();
  return *row_major_batch(clone(whole));
}

/// Rewrites a batched product as a single larger one where the layouts allow. Returns whether it did.
bool fold_batch(const Sink& out, const Tensor& a, const Tensor& b, const Tensor& bias, const Shape& batch) {
  if (batch.numel() == 1) return false;
  if (batch_shape(b).numel() == 1 && batch_shape(out.tensor) == batch) {
    // One right-hand matrix for all: the batch is just more rows.
    const auto rows = stacked_rows(a), result = stacked_rows(out.tensor);
    if (!rows || !result) return false;
    matmul_into({*result, out.accumulate}, *rows, *stacked_rows(b), bias);
    return true;
  }
  if (batch_shape(out.tensor).numel() == 1 && batch_shape(a) == batch && batch_shape(b) == batch &&
      !bias.defined()) {
    // A sum over the batch, as in a weight's gradient: the batch is just a longer k.
    const auto left = stacked_rows(a.t()), right = stacked_rows(b);
    if (!left || !right) return false;
    matmul_into({*stacked_rows(out.tensor), out.accumulate}, left->t(), *right);
    return true;
  }
  return false;
}

}  // namespace

void matmul_into(const Sink& out, const Tensor& a, const Tensor& b, const Tensor& bias) {
  const Device device = check_floats("matmul", {a, b, out.tensor}, {bias});
  const Shape shape = product_shape(a, b), batch = shape.without(-1).without(-1);
  const Tensor& target = out.tensor;
  WG_REQUIRE(target.rank() >= 2 && target.size(-2) == shape[-2] && target.size(-1) == shape[-1] &&
                 broadcasts_to(target.shape(), shape),
             "matmul: {} @ {} gives {}, but the destination is {}", a.shape(), b.shape(), shape,
             target.shape());
  check_shape("matmul", "the bias", bias, {shape[-1]});
  if (shape.numel() == 0 || a.size(-1) == 0) {
    return bias.defined() ? sum_into(out, bias.expand(shape)) : write_nothing({out});
  }
  check_writable("matmul", target);
  if (fold_batch(out, a, b, bias, batch)) return;

  const DType dtype = promote(a.dtype(), b.dtype());
  const bool wide = target.dtype() == DType::fp32;
  const bool bias_fits = !bias.defined() || (batch.numel() == 1 && (wide || bias.dtype() == target.dtype()));
  const bool apart = !may_overlap(target, a) && !may_overlap(target, b) && !may_overlap(target, bias);
  if (target.numel() == shape.numel() && (wide || target.dtype() == dtype) && bias_fits && apart) {
    if (const auto direct = row_major_batch(target)) {
      const Gemm args{{*direct, out.accumulate},
                      gemm_operand(a, batch, dtype),
                      gemm_operand(b, batch, dtype),
                      bias.defined() ? contiguous(cast(bias, target.dtype())) : Tensor()};
      if (shapes_only()) shapes_only()->flops += 2.0 * double(shape.numel()) * double(a.size(-1));
      WG_ON_DEVICE(device, gemm, args);
      return;
    }
    if (!bias.defined() && row_major_batch(target.t())) {
      return matmul_into({target.t(), out.accumulate}, b.t(), a.t());
    }
  }

  // Everything else goes through fp32, so that the sink still sees a single rounding.
  const Tensor product = Tensor::empty(shape, DType::fp32, device);
  matmul_into(product, a, b);
  if (bias.defined()) copy_into({product, true}, bias);
  sum_into(out, product);
}

Tensor matmul(const Tensor& a, const Tensor& b, const Tensor& bias) {
  const Device device = check_floats("matmul", {a, b});
  Tensor out = Tensor::empty(product_shape(a, b), promote(a.dtype(), b.dtype()), device);
  matmul_into(out, a, b, bias);
  return out;
}

}  // namespace wg::kernels
