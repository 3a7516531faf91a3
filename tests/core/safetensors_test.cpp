#include <numeric>

#include <widegrad/core/safetensors.h>

#include "tests/support/testing.h"

namespace wg::testing {
namespace {

std::string safetensors_bytes(std::string_view header, std::string_view data) {
  const uint64_t size = header.size();
  return std::string(as_text(std::as_bytes(std::span(&size, 1)))).append(header).append(data);
}

WG_DEVICE_SUITE(Safetensors);

TEST_P(Safetensors, RoundTripsEveryDtype) {
  const ScratchDir dir;
  const std::vector<float> values = {0, 1, 2, 3, 4, 100};
  std::map<std::string, Tensor> tensors = {{"scalar", Tensor::full({}, 7, DType::fp32, device())},
                                           {"\"none\"", Tensor::empty({0, 3}, DType::bf16, device())}};
  for (const DType dtype : {DType::fp32, DType::bf16, DType::fp16, DType::fp64, DType::int64, DType::int32,
                            DType::int16, DType::uint8}) {
    tensors[to_string(dtype)] = Tensor::from_vector(values, {2, 3}, dtype, device());
  }
  const std::string sum = save_safetensors(dir / "t", tensors, {{"format", "pt"}});
  EXPECT_EQ(sum, file_checksum(dir / "t"));

  const SafetensorsReader reader(dir / "t");
  EXPECT_EQ(reader.metadata(), (Metadata{{"format", "pt"}}));
  EXPECT_EQ(reader.tensors().size(), tensors.size());
  for (const auto& [name, tensor] : tensors) {
    const Tensor back = reader.read(name, {}, device());
    EXPECT_EQ(describe(back), describe(tensor));
    EXPECT_EQ(back.to_vector(), tensor.to_vector());
    EXPECT_EQ((reader.at(name).bytes.data() - reader.file().bytes().data()) % size_of(tensor.dtype()), 0);
  }
  const Tensor part = Tensor::empty({2}, DType::fp32, device());
  reader.read_into(part, "bf16", 4);
  EXPECT_EQ(part.to_vector(), (std::vector<float>{4, 100}));
  EXPECT_TRUE(refuses([&] { reader.read_into(part, "bf16", 5); }, {"bf16", "2 elements from number 5"}));
  EXPECT_TRUE(refuses([&] { reader.read_into(part.slice(0, 0, 1).expand({6}), "fp32"); }, {"contiguous"}));
  EXPECT_TRUE(refuses([&] { reader.read("absent"); }, {"has no tensor \"absent\""}));
}

TEST(SafetensorsFile, TheWriterTakesPiecesAndWritesTheFormatExactly) {
  const ScratchDir dir;
  SafetensorsWriter writer(dir / "t", {{"a", DType::uint8, {3}}});
  writer.write(Tensor::from_vector<uint8_t>({'x', 'y'}));
  EXPECT_TRUE(refuses([&] { writer.commit(); }, {"\"a\"", "not written in full"}));
  EXPECT_TRUE(refuses([&] { writer.write(Tensor::zeros({2}, DType::uint8)); }, {"up to 1 more"}));
  EXPECT_TRUE(refuses([&] { writer.write(Tensor::zeros({1})); }, {"uint8", "fp32[1]"}));
  writer.write(Tensor::from_vector<uint8_t>({'z'}));
  writer.commit();
  EXPECT_EQ(read_file(dir / "t"),
            safetensors_bytes(R"({"a":{"dtype":"U8","shape":[3],"data_offsets":[0,3]}}   )", "xyz"));
}

TEST(SafetensorsFile, ATensorOfSeveralTransfersComesBackWhole) {
  const ScratchDir dir;
  std::vector<int32_t> values((4 << 20) + 3);
  std::iota(values.begin(), values.end(), 0);
  save_safetensors(dir / "t", {{"a", Tensor::from_vector(values)}});
  const SafetensorsReader reader(dir / "t");
  EXPECT_TRUE(reader.read("a").to_vector<int32_t>() == values);
  EXPECT_TRUE(reader.read("a", DType::fp32).to_vector<int32_t>() == values);
  std::filesystem::resize_file(dir / "t", 1000);
  EXPECT_TRUE(refuses([&] { reader.read("a"); }, {"changed while in use"}));
}

TEST(SafetensorsFile, AcceptsWhatTheReferenceReaderDoes) {
  const ScratchDir dir;
  const SafetensorsReader reader(dir.write("t", safetensors_bytes(R"({"__metadata__":null,
      "a":{"dtype":"F32","shape":[],"data_offsets":[1,5]},
      "mask":{"dtype":"BOOL","shape":[1],"data_offsets":[0,1]},
      "none":{"dtype":"F16","shape":[0],"data_offsets":[1,1]}} )",
                                                                  std::string("\1\0\0\xC0\x3F", 5))));
  EXPECT_EQ(reader.read("a").item(), 1.5);
  EXPECT_EQ(reader.read("none").numel(), 0);
  EXPECT_TRUE(refuses([&] { reader.read("mask"); }, {"mask", "BOOL"}));
}

TEST(SafetensorsFile, RefusesDamageByName) {
  const ScratchDir dir;
  const auto entry = [](const char* name, const char* shape, const char* offsets, const char* dtype = "U8") {
    return fmt::format(R"("{}":{{"dtype":"{}","shape":[{}],"data_offsets":[{}]}})", name, dtype, shape,
                       offsets);
  };
  const auto file = [](const std::string& entries) { return safetensors_bytes('{' + entries + '}', "1234"); };
  const std::pair<std::string, std::string> cases[] = {
      {"", "not a safetensors file"},
      {std::string("PK\x03\x04\x14", 5) + std::string(60, '\0'), "Zip archive"},
      {"\xFF\xFF\xFF\xFF\xFF\xFF\xFF\xFF{}", "over the limit"},
      {file(entry("a", "4", "0,4")).substr(0, 20), "truncated"},
      {file(entry("a", "5", "0,5")), "truncated"},
      {file(entry("a", "3", "0,3")), "1 bytes after its last tensor"},
      {file(entry("a", "3", "1,4")), "hole"},
      {file(entry("a", "4", "0,4") + ',' + entry("b", "4", "0,4")), "overlap"},
      {file(entry("a", "2", "0,2") + ',' + entry("a", "2", "2,4")), "appears twice"},
      {file(entry("a", "2", "0,4")), "needs 2"},
      {file(entry("a", "4", "4,0")), "data_offsets[1]"},
      {file(entry("a", "-4", "0,4")), "shape[0]"},
      {file(entry("a", "4294967296,4294967296,0", "0,0")), "too large"},
      {file(entry("a", "1,1,1,1,1,1,1,1,4", "0,4")), "more than 8 dimensions"},
      {file(entry("a", "4", "0,4", "Q4")), "unknown dtype \"Q4\""},
      {file(entry("a", "4", "0,4") + R"(,"__metadata__":{"step":1})"), "__metadata__.step must be a string"}};
  for (const auto& damaged : cases) {
    EXPECT_TRUE(refuses([&] { SafetensorsReader(dir.write("bad", damaged.first)); }, {"bad", damaged.second}))
        << damaged.second;
  }
}

}  // namespace
}  // namespace wg::testing
