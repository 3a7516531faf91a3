#include <numeric>

#include <widegrad/kernels/attention_mask.h>

namespace wg::kernels::cpu {

void find_documents(const Documents& documents, const Tensor& ids) {
  const int64_t length = ids.size(1), tokens = ids.numel(), most = documents.most();
  const auto* id = ids.data<int32_t>();
  auto *positions = documents.positions().mutable_data<int32_t>(),
       *begins = documents.begins().mutable_data<int32_t>(), *ends = documents.ends().mutable_data<int32_t>();
  std::vector<int32_t> starts;
  for (int64_t begin = 0, end = 1; end <= tokens; ++end) {
    if (end % length != 0 && id[end] == id[begin]) continue;
    const int64_t row = begin - begin % length;
    std::iota(positions + begin, positions + end, 0);
    std::fill(begins + begin, begins + end, static_cast<int32_t>(begin - row));
    std::fill(ends + begin, ends + end, static_cast<int32_t>(end - row));
    starts.push_back(static_cast<int32_t>(begin));
    begin = end;
  }
  if (most == 0) return;
  WG_REQUIRE(std::ssize(starts) <= most,
             "Documents: the ids hold {} documents, but the bound is {}; raise it, or leave it out",
             starts.size(), most);
  starts.resize(most + 1, static_cast<int32_t>(tokens));
  std::ranges::copy(starts, documents.starts().mutable_data<int32_t>());
}

}  // namespace wg::kernels::cpu
