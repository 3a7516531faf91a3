// Widegrad's side of layers.py: the forward and backward pass of one layer on the CPU.
//
//   layers-bench delta DTYPE TOKENS HEADS HEAD_DIM
//   layers-bench experts DTYPE TOKENS EXPERTS WIDTH HIDDEN
//
// It prints the seconds of the fastest of three passes after a first, and the allocator's peak in bytes.
#include <chrono>
#include <iostream>

#include <widegrad/widegrad.h>

namespace {

using namespace wg;

void time_passes(const std::vector<NamedParameter>& leaves, const std::function<void()>& pass) {
  std::vector<double> seconds;
  for (int i = 0; i < 4; ++i) {
    for (const NamedParameter& leaf : leaves) leaf.variable.zero_grad();
    const auto start = std::chrono::steady_clock::now();
    pass();
    seconds.push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  fmt::print("{} {}\n", *std::min_element(seconds.begin() + 1, seconds.end()), memory_stats({}).peak_bytes);
}

/// Its gradient has its own dtype, as an activation's has.
NamedParameter input(const Variable& values) {
  return {"", Variable::parameter(values.value(), values.dtype())};
}

void delta(DType dtype, int64_t tokens, int64_t heads, int64_t head_dim) {
  const auto vectors = [&] { return Variable(randn({1, tokens, heads, head_dim}, dtype)); };
  const auto gates = [&] { return sigmoid(Variable(randn({1, tokens, heads}))); };
  const float unit = 1 / std::sqrt(float(head_dim));
  const std::vector in = {input(vectors() * unit), input(vectors() * unit), input(vectors()),
                          input(gates() * -0.1F), input(gates())};
  const Tensor dy = vectors().value();
  time_passes(in, [&] {
    delta_rule(in[0].variable, in[1].variable, in[2].variable, in[3].variable, in[4].variable).backward(dy);
  });
}

void experts(DType dtype, int64_t tokens, int64_t count, int64_t width, int64_t hidden) {
  nn::Experts layer(width, hidden, {.router = {.experts = count, .top_k = 2, .balance = nn::Balance::none}});
  layer.to(dtype);
  std::vector<NamedParameter> leaves = layer.parameters();
  leaves.push_back(input(randn({1, tokens, width}, dtype)));
  const Tensor dy = randn({1, tokens, width}, dtype);
  time_passes(leaves, [&] { layer(leaves.back().variable).backward(dy); });
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv, argv + argc);
  const auto size = [&](size_t i) { return std::stoll(words.at(i)); };
  const DType dtype = words.at(2) == "bf16" ? DType::bf16 : DType::fp32;
  words[1] == "delta" ? delta(dtype, size(3), size(4), size(5))
                      : experts(dtype, size(3), size(4), size(5), size(6));
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
