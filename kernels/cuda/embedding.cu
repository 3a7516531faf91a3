#include <bit>

#include <widegrad/kernels/cuda/access.cuh>
#include <widegrad/kernels/embedding.h>

namespace wg::kernels::cuda {
namespace {

using kernels::detail::Picks;

/// One thread for each pack of each row.
Grid row_pack_grid(Device device, int64_t rows, int64_t width) {
  return linear_grid(device, rows * ceil_div(width, kPack));
}

struct RowPack {
  __device__ explicit RowPack(int64_t width)
      : row(thread_index() / ceil_div(width, kPack)),
        column((thread_index() - row * ceil_div(width, kPack)) * kPack),
        count(width - column) {}

  int64_t row, column, count;
};

__global__ void __launch_bounds__(kThreads)
    embedding_kernel(Writer y, Reader table, Reader positions, const int32_t* ids, int64_t rows,
                     int64_t width, int64_t table_rows, int64_t period) {
  const RowPack at(width);
  if (at.row >= rows) return;
  const int64_t id = ids[at.row];
  const bool known = id >= 0 && id < table_rows;
  const RawPack tokens = table.fetch(id * width + at.column, known ? at.count : 0);
  const RawPack places = positions.fetch(at.row % period * width + at.column, at.count);
  const Pack token = table.widen(tokens), place = positions.widen(places);
  y.overwrite(at.row * width + at.column, at.count,
              make_pack([&](int i) { return known ? token[i] + place[i] : NAN; }));
}

template <class Word>
__device__ __forceinline__ void pick_word(std::byte* y, const std::byte* x, int64_t to, int64_t from,
                                          const Word& missing) {
  reinterpret_cast<Word*>(y)[to] = from >= 0 ? reinterpret_cast<const Word*>(x)[from] : missing;
}

// Moves one word of bits per thread. A row is `width` words.
__global__ void __launch_bounds__(kThreads) gather_kernel(std::byte* y, const std::byte* x, Picks picks,
                                                          int64_t rows, int64_t width, int word_bytes) {
  const int64_t to = thread_index(), row = to / width;
  if (row >= rows) return;
  const int64_t from = picks.row(row) * width + (to - row * width);  // negative in row -1
  if (word_bytes == 16) return pick_word(y, x, to, from, uint4{~0U, ~0U, ~0U, ~0U});
  if (word_bytes == 8) return pick_word(y, x, to, from, int64_t{-1});
  if (word_bytes == 4) return pick_word(y, x, to, from, int32_t{-1});
  if (word_bytes == 2) return pick_word(y, x, to, from, int16_t{-1});
  pick_word(y, x, to, from, int8_t{-1});
}

// The backward pass sorts the rows by id, which makes each id's rows a run, and gives each run one owner. A
// frequent id's run can be most of the batch, so the sorted order is also cut into segments: the part of a
// run that continues into a segment is summed there first, and the owner adds those carries.

/// The id above the row's number. No two are equal, so the order, and with it every sum, is unique. An id
/// outside the table is -1.
using SortKey = int64_t;
constexpr int kMergedRuns = 8;
constexpr int kSegment = 64;

/// The first place in the sorted range [begin, end) whose key is at least `key`.
__device__ int64_t first_at_least(const SortKey* keys, int64_t begin, int64_t end, SortKey key) {
  while (begin < end) {
    const int64_t middle = (begin + end) / 2;
    if (keys[middle] < key) {
      begin = middle + 1;
    } else {
      end = middle;
    }
  }
  return begin;
}

__global__ void __launch_bounds__(kThreads)
    sort_keys_kernel(SortKey* keys, Picks picks, int64_t n, int row_bits) {
  const int64_t row = thread_index();
  if (row < n) keys[row] = picks.row(row) * (int64_t{1} << row_bits) + row;
}

// Merges each kMergedRuns sorted runs of `length` keys: a key's place is the number of smaller ones.
__global__ void __launch_bounds__(kThreads)
    merge_keys_kernel(SortKey* merged, const SortKey* keys, int64_t n, int64_t length) {
  const int64_t at = thread_index();
  if (at >= n) return;
  const SortKey key = keys[at];
  const int64_t begin = at - at % (kMergedRuns * length), end = std::min(begin + kMergedRuns * length, n);
  int64_t place = begin;
  for (int64_t run = begin; run < end; run += length) {
    place += first_at_least(keys, run, std::min(run + length, end), key) - run;
  }
  merged[place] = key;
}

Picks picks_of(const Tensor& index, const Tensor& table) {
  return {input<int32_t>(index), table.size(1), index.size(1), index.size(2)};
}

Tensor sorted_keys(const Tensor& index, const Tensor& table, int row_bits) {
  const int64_t n = index.numel();
  const Grid grid = linear_grid(index.device(), n);
  Tensor keys = Tensor::empty({n}, DType::int64, index.device()), merged = Tensor::empty_like(keys);
  launch("embedding_keys", sort_keys_kernel, grid, output<SortKey>(keys), picks_of(index, table), n,
         row_bits);
  for (int64_t length = 1; length < n; length *= kMergedRuns) {
    launch("embedding_sort", merge_keys_kernel, grid, output<SortKey>(merged), input<SortKey>(keys), n,
           length);
    std::swap(keys, merged);
  }
  return keys;
}

struct SortedRows {
  Reader dy;
  const SortKey* keys;
  int64_t n, width;
  int row_bits;

  __device__ int64_t id_of(SortKey key) const { return key >> row_bits; }
  __device__ int64_t row_of(SortKey key) const { return key & ((int64_t{1} << row_bits) - 1); }
  __device__ bool continues_run(int64_t place) const {
    return place > 0 && id_of(keys[place - 1]) == id_of(keys[place]);
  }
  __device__ int64_t run_end(int64_t place) const {
    return first_at_least(keys, place, n, (id_of(keys[place]) + 1) << row_bits);
  }
  /// The rows from `place` up to `end`, or to the end of its segment if that comes first.
  __device__ __forceinline__ Pack sum_in_segment(int64_t place, int64_t end, const RowPack& at) const {
    return sum_packs(dy, std::min(end - place, kSegment - place % kSegment), [&](int64_t i) {
      return Place{row_of(keys[place + i]) * width + at.column, at.count};
    });
  }
};

// Row s of `carries` belongs to segment s + 1. Asking for few resident blocks leaves registers for the loads
// in flight.
__global__ void __launch_bounds__(kThreads, 3) embedding_carry_kernel(Writer carries, SortedRows sorted) {
  const RowPack at(sorted.width);
  const int64_t place = (at.row + 1) * kSegment;
  if (place >= sorted.n || !sorted.continues_run(place)) return;
  carries.overwrite(at.row * sorted.width + at.column, at.count,
                    sorted.sum_in_segment(place, sorted.run_end(place), at));
}

__global__ void __launch_bounds__(kThreads)
    embedding_backward_kernel(Writer dtable, Reader carries, SortedRows sorted) {
  const RowPack at(sorted.width);
  const int64_t place = at.row;
  if (place >= sorted.n || sorted.continues_run(place)) return;
  const int64_t id = sorted.id_of(sorted.keys[place]);
  if (id < 0) return;
  const int64_t end = sorted.run_end(place), segment = place / kSegment;
  const Pack own = sorted.sum_in_segment(place, end, at);
  const Pack carried = sum_packs(carries, (end - 1) / kSegment - segment, [&](int64_t i) {
    return Place{(segment + i) * sorted.width + at.column, at.count};
  });
  dtable.store(id * sorted.width + at.column, at.count,
               make_pack([&](int i) { return own[i] + carried[i]; }));
}

// A term whose id is outside the table has no place of its own to show that, so it spoils the whole sum.
__global__ void __launch_bounds__(kThreads) spoil_sum_kernel(Writer out, const SortKey* keys, int64_t n) {
  if (keys[0] >= 0) return;
  for (int64_t at = thread_index(); at < n; at += int64_t{gridDim.x} * blockDim.x) out.put(at, NAN);
}

// Sums of integers are the same in any order.
__global__ void __launch_bounds__(kThreads)
    count_indices_kernel(int32_t* counts, const int32_t* index, int64_t n, int64_t count) {
  const int64_t at = thread_index();
  if (at < n) atomicAdd(counts + (index[at] >= 0 && index[at] < count ? index[at] : count), 1);
}

/// Takes scatter_add's operands, skips ids outside the table, and returns the sorted keys.
Tensor add_rows(const Tensor& table, const Tensor& dy, const Tensor& index) {
  const Device device = dy.device();
  const int64_t rows = index.numel(), width = table.size(3), table_rows = table.shape().without(3).numel();
  const int row_bits = std::bit_width(static_cast<uint64_t>(rows - 1));
  WG_REQUIRE(table_rows <= INT64_MAX >> row_bits, "a GPU cannot sum {} rows by index into {} at once", rows,
             table_rows);
  Tensor keys = sorted_keys(index, table, row_bits), carries;
  if (rows > kSegment) {
    carries = Tensor::empty({(rows - 1) / kSegment, width}, DType::fp32, device);
    // Between them the two kernels read dy once.
    launch("embedding_carry", embedding_carry_kernel, row_pack_grid(device, carries.size(0), width),
           Writer(carries), SortedRows{Reader(dy, 0), input<SortKey>(keys), rows, width, row_bits});
  }
  launch("embedding_backward", embedding_backward_kernel, row_pack_grid(device, rows, width),
         Writer({table, true}, std::min(dy.numel(), table.numel())), Reader(carries),
         SortedRows{Reader(dy), input<SortKey>(keys), rows, width, row_bits});
  return keys;
}

}  // namespace

void embedding(const Tensor& y, const Tensor& table, const Tensor& ids, const Tensor& positions) {
  const int64_t rows = y.size(0), width = y.size(1);
  launch("embedding", embedding_kernel, row_pack_grid(y.device(), rows, width), Writer(y),
         Reader(table, y.numel()), Reader(positions), input<int32_t>(ids), rows, width, table.size(0),
         positions.defined() ? positions.size(0) : 1);
}

void embedding_backward(const Tensor& dtable, const Tensor& dy, const Tensor& ids) {
  add_rows(dtable.view({1, dtable.size(0), 1, dtable.size(1)}), dy, ids.view({1, -1, 1}));
}

void gather(const Tensor& y, const Tensor& x, const Tensor& index) {
  std::byte* to = output_bytes(y, y.numel());
  const std::byte* from = input_bytes(x, y.numel());
  const int64_t rows = index.numel(), row_bytes = x.size(3) * size_of(x.dtype());
  const int word_bytes = 1 << std::countr_zero(reinterpret_cast<uintptr_t>(to) |
                                               reinterpret_cast<uintptr_t>(from) | row_bytes | sizeof(uint4));
  const int64_t width = row_bytes / word_bytes;
  launch("gather", gather_kernel, linear_grid(y.device(), rows * width), to, from, picks_of(index, x), rows,
         width, word_bytes);
}

void scatter_add(const Tensor& out, const Tensor& source, const Tensor& index) {
  const Tensor keys = add_rows(out, source, index);
  const int64_t threads = std::min(out.numel(), resident_blocks(out.device(), 1) * kThreads);
  launch("spoil_sum", spoil_sum_kernel, linear_grid(out.device(), threads), Writer(out, 0),
         input<SortKey>(keys.slice(0, 0, 1)), out.numel());
}

void count_indices(const Tensor& counts, const Tensor& index) {
  launch("count_indices", count_indices_kernel, linear_grid(index.device(), index.numel()),
         output<int32_t>(counts), input<int32_t>(index), index.numel(), counts.numel() - 1);
}

}  // namespace wg::kernels::cuda
