// One form of product as cuBLASLt sees it: its descriptors, and the algorithms that the heuristic offers.
#pragma once

#include <compare>
#include <memory>
#include <optional>
#include <vector>

#include <cublasLt.h>

#include <widegrad/kernels/cuda/product.h>

namespace wg::kernels::cuda {

/// Everything about a Product that a plan depends on.
struct GemmForm {
  /// cuBLASLt is column-major, so a row-major matrix is its own transpose there.
  struct Matrix {
    DType dtype;
    bool transposed;
    int64_t rows, columns, leading, batch_stride;
    uint32_t alignment;
    std::optional<Fp8> format;
    auto operator<=>(const Matrix&) const = default;
  };

  explicit GemmForm(const Product& product);
  auto operator<=>(const GemmForm&) const = default;

  Matrix a, b, out;
  int64_t batch;
  bool accumulate, has_addend;
  cublasLtEpilogue_t epilogue;
};

/// Distinct forms give distinct text.
std::string to_string(const GemmForm& form);

/// The caller holds lock_plans(). A bias has to start on a 16-byte boundary.
class LtPlan {
 public:
  /// Some algorithms put the batch in a grid dimension of this size.
  static constexpr int64_t kMaxBatch = 65535;

  explicit LtPlan(const Product& product);

  /// They are numbered from the heuristic's favourite on. There may be none.
  int algorithms() const { return static_cast<int>(algorithms_.size()); }
  /// `product` has the form that the plan was made for.
  void run(const Product& product, int algorithm) const;

 private:
  template <class T>
  using Owned = std::unique_ptr<T, cublasStatus_t (*)(T*)>;
  using Layout = Owned<cublasLtMatrixLayoutOpaque_t>;

  static Layout describe(const GemmForm::Matrix& matrix, int64_t batch);
  void point_at(const Product& product) const;
  void ask_heuristic(Device device);

  GemmForm form_;
  Owned<cublasLtMatmulDescOpaque_t> operation_;
  Layout a_, b_, out_;
  std::vector<cublasLtMatmulHeuristicResult_t> algorithms_;
};

}  // namespace wg::kernels::cuda
