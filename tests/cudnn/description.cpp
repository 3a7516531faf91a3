#include "tests/cudnn/description.h"

#include <array>
#include <cmath>
#include <map>

#include <gtest/gtest.h>

#include <widegrad/core/half.h>
#include <widegrad/core/json.h>

namespace wg::kernels::cudnn {
namespace {

using Sizes = std::vector<int64_t>;

Sizes sizes(const Json& array) {
  Sizes values;
  for (const Json& value : array.elements()) values.push_back(value.as<int64_t>());
  return values;
}

/// cudnn-frontend writes a float's bits in hexadecimal.
double number(const Json& value) {
  return value.is_string() ? float_from_bits(std::stoul(value.as<std::string>(), nullptr, 16))
                           : value.as<double>();
}

/// A port names its tensor by uid, or by name if it has none.
std::string tensor_key(const Json& port) { return port.is_string() ? port.as<std::string>() : port.dump(); }

class Description {
 public:
  Description(const Graph& graph, const Problem& problem)
      : p_(problem), ragged_(problem.packing == Packing::ragged) {
    char* next = places_.data();
    for (const void** pointer :
         {&at_.q, &at_.k, &at_.v, &at_.out, &at_.stats, &at_.dout, &at_.begins, &at_.ends, &at_.lengths,
          &at_.q_offsets, &at_.k_offsets, &at_.v_offsets, &at_.out_offsets, &at_.dk_offsets}) {
      *pointer = next++;
    }
    for (void** pointer : {&at_.dq, &at_.dk, &at_.dv}) *pointer = next++;
    all_ = Json::parse(graph.describe(at_), "cuDNN's graph");
    EXPECT_EQ(all_["graph"]["nodes"].elements().size(), 1);
    node_ = all_["graph"]["nodes"].elements().at(0);
  }

  void expect_options() const {
    const Json context = all_["graph"]["context"];
    EXPECT_EQ(context.get<std::string>("io_data_type"), p_.fp16 ? "HALF" : "BFLOAT16");
    EXPECT_EQ(context.get<std::string>("intermediate_data_type"), "FLOAT");
    EXPECT_EQ(context.get<std::string>("compute_data_type"), "FLOAT");
    EXPECT_EQ(node_.get<std::string>("tag"), p_.backward ? "SDPA_BWD" : "SDPA");
    EXPECT_EQ(number(node_["attn_scale_value"]), p_.scale);
    EXPECT_EQ(node_.get<bool>("padding_mask"), ragged_);
    EXPECT_EQ(node_.get<std::string>("diagonal_alignment"), "TOP_LEFT");
    EXPECT_FALSE(node_.get<bool>("alibi_mask") || node_.has("dropout_probability"));
    EXPECT_EQ(node_.get("is_deterministic_algorithm", false), p_.deterministic);
    for (const char* total : {"max_total_seq_len_q", "max_total_seq_len_kv"}) {
      EXPECT_GE(node_.get(total, INT64_MAX), p_.batch * p_.length);
    }
  }

  void expect_tensors() const {
    const Json in = node_["inputs"], out = node_["outputs"];
    EXPECT_EQ(in.members().size(), (p_.backward ? 6 : 3) + (ragged_ ? 2 : 0));
    EXPECT_EQ(out.members().size(), p_.backward ? 3 : 2);
    const int64_t token = p_.heads * p_.value_dim, sequences = ragged_ ? p_.slots : p_.batch;
    const HeadStrides dense = {p_.length * token, token, p_.value_dim};
    const auto heads = [&](const Json& port, const void* memory, int64_t count, const HeadStrides& strides,
                           const void* offsets) {
      const bool of_keys = memory == at_.q || memory == at_.k || memory == at_.dq || memory == at_.dk;
      expect_tensor(all_["graph"]["tensors"], port, memory, "",
                    {sequences, count, p_.length, of_keys ? p_.head_dim : p_.value_dim},
                    {strides.batch, strides.head, strides.token, 1}, ragged_ ? offsets : nullptr);
    };
    heads(in["Q"], at_.q, p_.heads, p_.q, at_.q_offsets);
    heads(in["K"], at_.k, p_.kv_heads, p_.k, at_.k_offsets);
    heads(in["V"], at_.v, p_.kv_heads, p_.v, at_.v_offsets);
    heads((p_.backward ? in : out)["O"], at_.out, p_.heads, dense, at_.out_offsets);
    expect_tensor(all_["graph"]["tensors"], (p_.backward ? in : out)["Stats"], at_.stats, "FLOAT",
                  {sequences, p_.heads, p_.length, 1}, {p_.heads * p_.length, p_.length, 1, 1});
    if (ragged_) {
      for (const char* port : {"SEQ_LEN_Q", "SEQ_LEN_KV"}) {
        expect_tensor(all_["graph"]["tensors"], in[port], at_.lengths, "INT32", {p_.slots, 1, 1, 1},
                      {1, 1, 1, 1});
      }
    }
    if (!p_.backward) return;
    heads(in["dO"], at_.dout, p_.heads, dense, at_.out_offsets);
    heads(out["dQ"], at_.dq, p_.heads, p_.dq, at_.out_offsets);
    heads(out["dK"], at_.dk, p_.kv_heads, p_.dk, at_.dk_offsets);
    heads(out["dV"], at_.dv, p_.kv_heads, p_.dv, at_.dk_offsets);
  }

  /// Asks which keys some queries see, around each edge that the mask has.
  void expect_mask() const {
    const bool masked = p_.packing == Packing::masked;
    ASSERT_EQ(all_.has("score_mask"), masked);
    for (const int64_t i : {kDocument, kDocument + kDocument / 2, 2 * kDocument - 1}) {
      for (const int64_t edge : {int64_t{1}, i, i - p_.window, i + p_.window, kDocument, 2 * kDocument}) {
        for (int64_t j = edge - 1; j <= edge + 1; ++j) {
          const bool expected = (!p_.causal || j <= i) && (p_.window == 0 || std::abs(i - j) < p_.window) &&
                                (!masked || i / kDocument == j / kDocument);
          ASSERT_EQ(in_band(i, j) && (!masked || kept(i, j)), expected) << "query " << i << ", key " << j;
        }
      }
    }
  }

 private:
  /// The length of every document, when a score mask is worked through.
  static constexpr int64_t kDocument = 300;

  bool is_bound(const Json& port, const void* memory) const {
    return all_["memory"].get<uint64_t>(tensor_key(port), 0) == reinterpret_cast<uintptr_t>(memory);
  }

  /// An empty `type` is the graph's own.
  void expect_tensor(const Json& tensors, const Json& port, const void* memory, const std::string& type,
                     const Sizes& shape, const Sizes& strides, const void* offsets = nullptr) const {
    const Json tensor = tensors[tensor_key(port)];
    const auto name = tensor.get<std::string>("name");
    EXPECT_TRUE(is_bound(port, memory)) << name << " is bound to other memory";
    EXPECT_FALSE(tensor.get<bool>("is_virtual")) << name;
    EXPECT_EQ(tensor.get<std::string>("data_type", ""), type) << name;
    EXPECT_EQ(sizes(tensor["dim"]), shape) << name;
    EXPECT_EQ(sizes(tensor["stride"]), strides) << name;
    ASSERT_EQ(tensor.has("ragged_offset_uid"), offsets != nullptr) << name;
    if (offsets == nullptr) return;
    expect_tensor(all_["offsets"], tensor["ragged_offset_uid"], offsets, "INT64", {p_.slots + 1, 1, 1, 1},
                  {1, 1, 1, 1});
  }

  /// cudnn-frontend's meaning of the two bounds.
  bool in_band(int64_t i, int64_t j) const {
    return (!node_.has("left_bound") || j + node_.get<int64_t>("left_bound") > i) &&
           (!node_.has("right_bound") || j <= i + node_.get<int64_t>("right_bound"));
  }

  /// Runs the score mask's operations on one score.
  bool kept(int64_t i, int64_t j) const {
    constexpr double kScore = 0.5;
    const Json mask = all_["score_mask"], tensors = mask["tensors"];
    std::map<std::string, double> results;
    const auto value = [&](const Json& port) -> double {
      const std::string key = tensor_key(port);
      if (results.contains(key)) return results[key];
      if (tensors[key].has("pass_by_value")) return number(tensors[key]["pass_by_value"]["value"]);
      if (tensors[key].get<bool>("is_virtual")) return kScore;
      const bool ends = is_bound(port, at_.ends);
      expect_tensor(tensors, port, ends ? at_.ends : at_.begins, "INT32", {p_.batch, 1, 1, p_.length},
                    {p_.length, p_.length, p_.length, 1});
      return double(j - j % kDocument + (ends ? kDocument : 0));
    };
    const auto apply = [&](const Json& node) -> double {
      const auto mode = node.get<std::string>("mode");
      if (mode == "GEN_INDEX") return double(std::array<int64_t, 4>{0, 0, i, j}.at(node.get<int>("axis")));
      const double a = value(node["inputs"]["IN_0"]), b = value(node["inputs"]["IN_1"]);
      if (mode == "BINARY_SELECT") return value(node["inputs"]["IN_2"]) != 0 ? a : b;
      return std::map<std::string, double>{
          {"ADD", a + b}, {"CMP_GE", a >= b}, {"CMP_GT", a > b}, {"CMP_LT", a < b}}
          .at(mode);
    };
    for (const Json& node : mask["nodes"].elements())
      results[tensor_key(node["outputs"]["OUT_0"])] = apply(node);
    const double score = results.at(mask.get<std::string>("result"));
    EXPECT_TRUE(score == kScore || score == -INFINITY) << score;
    return score == kScore;
  }

  const Problem& p_;
  bool ragged_;
  std::array<char, 32> places_ = {};  // gives each pointer an address of its own
  Pointers at_;
  Json all_, node_;
};

}  // namespace

void expect_described(const Graph& graph, const Problem& problem) {
  const Description description(graph, problem);
  description.expect_options();
  description.expect_tensors();
  description.expect_mask();
}

}  // namespace wg::kernels::cudnn
