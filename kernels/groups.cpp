#include <bit>

#include <widegrad/core/allocator.h>
#include <widegrad/core/stream.h>
#include <widegrad/kernels/dispatch.h>
#include <widegrad/kernels/elementwise.h>
#include <widegrad/kernels/embedding.h>
#include <widegrad/kernels/groups.h>
#include <widegrad/kernels/matmul.h>
#include <widegrad/kernels/topk.h>

namespace wg::kernels {
namespace {

/// A multiple of 16, as tensor cores like, and one of eight sizes between a power of two and the next.
int64_t padded_group(int64_t size) {
  return round_up(size, std::max<int64_t>(static_cast<int64_t>(std::bit_floor(uint64_t(size))) / 8, 16));
}

/// Where no kernel runs, as in a plan or a dry run, they read as zeros and are taken to be even.
std::vector<int64_t> read_group_sizes(const Tensor& sizes, int64_t total) {
  std::vector<int64_t> read = sizes.to_vector<int64_t>();
  if (std::ranges::any_of(read, std::identity())) return read;
  std::vector<int64_t> even(sizes.numel(), total / sizes.numel());
  std::fill_n(even.begin(), total % sizes.numel(), even[0] + 1);
  return even;
}

/// Checks the operands of the three that go between tokens and rows.
Device check_choices(std::string_view op, const Tensor& x, const Tensor& rows, const Groups& groups,
                     const Tensor& gates) {
  const Device device = check_floats(op, {x, rows}, {gates});
  const Tensor& slots = groups.slots();
  WG_REQUIRE(x.rank() == slots.rank() && x.shape().without(-1) == slots.shape().without(-1) &&
                 device == slots.device(),
             "{}: the groups are of choices {}, and the tokens are {}", op, describe(slots), describe(x));
  check_shape(op, "the rows", rows, {groups.rows(), x.size(-1)});
  check_shape(op, "the gates", gates, slots.shape());
  return device;
}

/// Checks `stack` [groups, m, n] against the rows on its two sides.
void check_grouped(const Tensor& left, const Tensor& stack, const Tensor& right, const Groups& groups) {
  check_floats("grouped product", {left, stack, right});
  WG_REQUIRE(
      stack.rank() == 3 && stack.size(0) == groups.count() &&
          left.shape() == Shape({groups.rows(), stack.size(1)}) &&
          right.shape() == Shape({groups.rows(), stack.size(2)}),
      "grouped product: {} groups of {} rows in all do not go with the matrices {} and the rows {} and {}",
      groups.count(), groups.rows(), stack.shape(), left.shape(), right.shape());
}

}  // namespace

Groups::Groups(const Tensor& choices, int64_t count) : sizes_(count_indices("Groups", choices, count)) {
  WG_REQUIRE(count > 0 && choices.rank() >= 1 && choices.size(-1) > 0,
             "Groups: needs a group, and choices [..., k], got {} and {}", count, choices.shape());
  const Device device = choices.device();
  WG_REQUIRE(!device.is_cuda() || !Stream::current(device).capturing(),
             "a CUDA graph cannot hold experts, since the host reads how many tokens each one has");
  const int64_t total = choices.numel();
  const Tensor flat = reshape(choices, {total});
  // Sorting a permutation gives its inverse.
  slots_ = top_indices("Groups", top_indices("Groups", flat, total, 0, false), total, 0, false);

  std::vector<int32_t> shifts;
  int64_t sorted = 0;
  for (const int64_t size : read_group_sizes(sizes_, total)) {
    WG_REQUIRE(size >= 0, "Groups: a choice is outside [0, {})", count);
    shifts.push_back(static_cast<int32_t>(rows() - sorted));
    edges_.push_back(rows() + (planned_device(device).is_cuda() ? padded_group(size) : size));
    sorted += size;
  }
  WG_REQUIRE(rows() <= INT32_MAX, "Groups: int32 cannot index {} rows", rows());
  if (rows() > total) {
    const Tensor by_group = Tensor::from_vector(shifts, {count}, DType::int32, device);
    binary_into(slots_, Binary::add, slots_, index_select(by_group, 0, flat));
  }
  slots_ = slots_.view(choices.shape());
}

void spread_into(const Sink& rows, const Tensor& x, const Groups& groups, const Tensor& gates) {
  const Device device = check_choices("spread", x, rows.tensor, groups, gates);
  const StagedSink staged(rows);
  if (groups.rows() > groups.slots().numel()) write_nothing({staged.sink()});  // the padding
  if (x.numel() > 0)
    WG_ON_DEVICE(device, spread, staged.sink(), dense_rows(x), dense_rows(groups.slots()), dense_rows(gates));
  staged.commit();
}

void collect_into(const Sink& x, const Tensor& rows, const Groups& groups, const Tensor& gates) {
  const Device device = check_choices("collect", x.tensor, rows, groups, gates);
  if (x.tensor.numel() == 0) return;
  const StagedSink staged(x, rows_shape(x.tensor.shape()));
  WG_ON_DEVICE(device, collect, staged.sink(), contiguous(rows), dense_rows(groups.slots()),
               dense_rows(gates));
  staged.commit();
}

void choice_dots_into(const Sink& gates, const Tensor& x, const Tensor& rows, const Groups& groups) {
  const Device device = check_choices("collect", x, rows, groups, gates.tensor);
  if (x.numel() == 0) return write_nothing({gates});
  const StagedSink staged(gates, rows_shape(groups.slots().shape()));
  WG_ON_DEVICE(device, choice_dots, staged.sink(), dense_rows(x), contiguous(rows),
               dense_rows(groups.slots()));
  staged.commit();
}

void grouped_matmul_into(const Sink& out, const Tensor& a, const Tensor& b, const Groups& groups) {
  check_grouped(a, b, out.tensor, groups);
  for (int64_t group = 0; group < groups.count(); ++group)
    matmul_into(groups.rows_of(out, group), groups.rows_of(a, group), b.select(0, group));
}

void grouped_outer_into(const Sink& out, const Tensor& a, const Tensor& b, const Groups& groups) {
  check_grouped(a, out.tensor, b, groups);
  for (int64_t group = 0; group < groups.count(); ++group) {
    matmul_into({out.tensor.select(0, group), out.accumulate}, groups.rows_of(a, group).t(),
                groups.rows_of(b, group));
  }
}

}  // namespace wg::kernels
