#include <widegrad/kernels/dispatch.h>
#include <widegrad/kernels/norm.h>

namespace wg::kernels {
namespace {
const char* norm_name(NormKind kind) { return kind == NormKind::layer ? "layer_norm" : "rms_norm"; }
}  // namespace

NormResult norm(const NormForward& args) {
  const std::string_view op = norm_name(args.kind);
  const Tensor& x = args.x;
  const Device device = check_floats(op, {x}, {args.gain, args.branch, args.bias});
  WG_REQUIRE(x.rank() >= 1 && x.size(-1) > 0, "{}: the input must be [..., width], got {}", op, x.shape());
  check_shape(op, "the gain", args.gain, {x.size(-1)});
  check_shape(op, "the bias", args.bias, {x.size(-1)});
  check_shape(op, "the branch", args.branch, x.shape());

  const int64_t rows = rows_shape(x.shape())[0];
  WG_REQUIRE(!args.in_fp8 || x.size(-1) % kFp8Multiple == 0,
             "{}: in fp8 the width has to be a multiple of {}, got {}", op, kFp8Multiple, x.size(-1));
  const DType dtype = require_float("norm", args.dtype.value_or(x.dtype()));
  NormResult out{args.in_fp8 ? Tensor() : Tensor::empty(x.shape(), dtype, device),
                 args.branch.defined() ? Tensor::empty_like(x) : x,
                 Tensor::empty({rows, 2}, DType::fp32, device)};
  if (args.in_fp8) {
    out.codes = {Fp8::e4m3, Tensor::empty(rows_shape(x.shape()), DType::uint8, device),
                 Tensor::empty({}, DType::fp32, device)};
    if (rows == 0) fill(out.codes.scale, 1);
  }
  if (rows == 0) return out;
  const NormForward dense{args.kind,
                          args.epsilon,
                          dense_rows(x),
                          dense_rows(args.branch),
                          contiguous(args.gain),
                          contiguous(args.bias)};
  const NormResult dense_out{dense_rows(out.y), args.branch.defined() ? dense_rows(out.input) : dense.x,
                             out.stats, out.codes};
  WG_ON_DEVICE(device, norm, dense, dense_out);
  return out;
}

void norm_backward(const NormBackward& args) {
  const std::string_view op = norm_name(args.kind);
  const Device device =
      check_floats(op, {args.input, args.dy, args.stats},
                   {args.gain, args.dx.tensor, args.dgain.tensor, args.dbias.tensor, args.dx_sums.tensor});
  const Shape shape = rows_shape(args.input.shape());
  check_shape(op, "dy", args.dy, args.input.shape());
  check_shape(op, "dx", args.dx.tensor, args.input.shape());
  check_shape(op, "the gain", args.gain, {shape[1]});
  check_shape(op, "dgain", args.dgain.tensor, {shape[1]});
  check_shape(op, "dbias", args.dbias.tensor, {shape[1]});
  check_shape(op, "stats", args.stats, {shape[0], 2});
  check_shape(op, "dx_sums", args.dx_sums.tensor, {shape[1]});
  WG_REQUIRE(!args.dx_sums || (args.dx && args.dx.tensor.is_contiguous()),
             "{}: dx_sums needs a contiguous dx", op);
  if (shape.numel() == 0) return write_nothing({args.dgain, args.dbias, args.dx_sums});

  const StagedSink dx(args.dx, shape), dgain(args.dgain), dbias(args.dbias), dx_sums(args.dx_sums);
  const NormBackward dense{args.kind,
                           dense_rows(args.dy),
                           dense_rows(args.input),
                           contiguous(args.gain),
                           contiguous(cast(args.stats, DType::fp32)),
                           dx.sink(),
                           dgain.sink(),
                           dbias.sink(),
                           dx_sums.sink()};
  WG_ON_DEVICE(device, norm_backward, dense);
  for (const StagedSink* staged : {&dx, &dgain, &dbias, &dx_sums}) staged->commit();
}

}  // namespace wg::kernels
