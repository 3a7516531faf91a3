#include <widegrad/core/json.h>
#include <widegrad/core/safetensors.h>
#include <widegrad/kernels/copy.h>
#include <widegrad/nn/hugging_face.h>

#include "tests/nn/models.h"

namespace wg::testing {
namespace {

namespace fs = std::filesystem;
using TensorsByName = std::map<std::string, Tensor>;

WG_DEVICE_SUITE(HfOnDevice);

TensorsByName read_exported_tensors(const fs::path& folder) {
  const SafetensorsReader reader(folder / "model.safetensors");
  TensorsByName tensors;
  for (const auto& stored : reader.tensors()) tensors[stored.first] = reader.read(stored.first);
  return tensors;
}

TEST_P(HfOnDevice, EachFamilyRoundTrips) {
  for (const nn::GptConfig& config : tiny_families()) {
    const ScratchDir dir;
    const nn::Gpt model = random_gpt(config, {.dtype = DType::bf16, .device = device()});
    for (const DType dtype : {DType::bf16, DType::fp32}) {
      nn::export_hf_model(model, model.config(), dir / "modèle 1", {.dtype = dtype, .origin = "one run"});
      const nn::Gpt loaded = nn::load_hf_model(dir / "modèle 1", {.device = device()});
      EXPECT_EQ(loaded.config(), config);
      expect_same_weights(loaded, model);
    }
  }
}

TEST(HfExport, SplitsPackedLayersAndPadsNothing) {
  const ScratchDir dir;
  nn::GptConfig config = tiny_llama();
  config.width = 32;
  config.heads = 4;
  config.head_dim = 16;
  nn::export_hf_model(nn::Gpt(config), config, dir.path());
  TensorsByName tensors = read_exported_tensors(dir.path());
  EXPECT_EQ(tensors["model.layers.1.self_attn.q_proj.weight"].shape(), (Shape{64, 32}));
  EXPECT_EQ(tensors["model.layers.1.self_attn.v_proj.weight"].shape(), (Shape{16, 32}));
  EXPECT_EQ(tensors["model.layers.1.mlp.gate_proj.weight"].shape(), (Shape{24, 32}));
  EXPECT_EQ(tensors["lm_head.weight"].shape(), (Shape{65, 32}));
}

/// A tiny GPT-2, exported, whose tensors a test edits and saves again.
class HfFolder : public ::testing::Test {
 protected:
  HfFolder() {
    nn::export_hf_model(model, model.config(), dir.path());
    tensors = read_exported_tensors(dir.path());
  }
  void save() const { save_safetensors(dir / "model.safetensors", tensors); }
  void expect_loads() const { expect_same_weights(nn::load_hf_model(dir.path()), model); }
  ::testing::AssertionResult load_refuses(const std::vector<std::string>& fragments) const {
    return refuses([&] { nn::load_hf_model(dir.path()); }, fragments);
  }
  void write_index(const std::string& first, const std::string& second) const {
    dir.write("model.safetensors.index.json",
              fmt::format(R"({{"weight_map": {{"a": "{}", "b": "{}"}}}})", first, second));
  }

  ScratchDir dir;
  nn::Gpt model = random_gpt(tiny_gpt2());
  TensorsByName tensors;
};

TEST_F(HfFolder, LoadsWithoutThePrefixAndWithMasksAndInFp64) {
  TensorsByName bare = {{"h.0.attn.bias", Tensor::zeros({1, 1, 16, 16}, DType::uint8)},
                        {"h.0.attn.masked_bias", Tensor::zeros({})}};
  for (const auto& [name, tensor] : tensors) {
    bare[name.substr(std::string("transformer.").size())] = kernels::cast(tensor, DType::fp64);
  }
  tensors = bare;
  save();
  expect_loads();
}

TEST_F(HfFolder, TakesATiedHeadUnderEitherName) {
  tensors["lm_head.weight"] = Tensor::zeros({65, 16});
  save();
  EXPECT_TRUE(load_refuses({"lm_head.weight", "tie_word_embeddings"}));
  tensors["lm_head.weight"] = tensors["transformer.wte.weight"];
  save();
  expect_loads();
  tensors.erase("transformer.wte.weight");
  save();
  expect_loads();
}

TEST_F(HfFolder, NamesABadTensorAndChangesNothing) {
  nn::Gpt target = random_gpt(tiny_gpt2(), {}, 2);
  const auto refused = [&](const std::vector<std::string>& fragments) {
    save();
    return refuses([&] { nn::load_hf_weights(target, target.config(), dir.path()); }, fragments);
  };
  tensors["score.weight"] = Tensor::zeros({2, 16});
  EXPECT_TRUE(refused({"score.weight"}));
  tensors["transformer.ln_f.bias"] = Tensor::zeros({17});
  EXPECT_TRUE(refused({"ln_f.bias", "[17]", "[16]"}));
  tensors["transformer.ln_f.weight"] = Tensor::zeros({16}, DType::uint8);
  EXPECT_TRUE(refused({"ln_f.weight", "U8"}));
  tensors.erase("transformer.h.1.attn.c_attn.bias");
  EXPECT_TRUE(refused({"h.1.attn.c_attn.bias"}));
  tensors["wpe.weight"] = tensors["transformer.wpe.weight"];
  EXPECT_TRUE(refused({"wpe.weight", "repeats"}));
  expect_same_weights(target, random_gpt(tiny_gpt2(), {}, 2));
}

TEST_F(HfFolder, ReadsShardsFromItsOwnFolderOnly) {
  fs::remove(dir / "model.safetensors");
  const auto middle = std::next(tensors.begin(), 9);
  save_safetensors(dir / "1.safetensors", TensorsByName(tensors.begin(), middle));
  save_safetensors(dir / "2.safetensors", TensorsByName(middle, tensors.end()));
  EXPECT_TRUE(load_refuses({"model.safetensors.index.json", "whole model"}));
  write_index("1.safetensors", "2.safetensors");
  expect_loads();

  write_index("1.safetensors", "3.safetensors");
  EXPECT_TRUE(load_refuses({"3.safetensors", "missing"}));
  for (const fs::path& outside : {dir / "2.safetensors", ".." / dir.path().filename() / "2.safetensors"}) {
    write_index("1.safetensors", outside.string());
    EXPECT_TRUE(load_refuses({"index.json", "same folder"}));
  }
}

TEST_F(HfFolder, ReadsTheHubsCache) {
  const ScratchDir cache;
  cache.write("refs/main", "0abc\n");
  fs::create_directories(cache / "snapshots/0abc");
  for (const char* name : {"config.json", "model.safetensors"}) {
    cache.write(fs::path("blobs") / name, read_file(dir / name));
    fs::create_symlink(fs::path("../../blobs") / name, cache / "snapshots/0abc" / name);
  }
  expect_same_weights(nn::load_hf_model(cache.path()), model);
  expect_same_weights(nn::load_hf_model(cache / "snapshots/0abc"), model);
  fs::remove(cache / "blobs/model.safetensors");
  EXPECT_TRUE(refuses([&] { nn::has_hf_weights(cache.path()); }, {"model.safetensors", "broken link"}));
  cache.write("refs/main", "../blobs");
  EXPECT_TRUE(refuses([&] { nn::read_hf_spec(cache.path()); }, {"refs/main"}));
}

TEST_F(HfFolder, HasNoWeightsOnlyIfThereAreNoneInAnyFormat) {
  EXPECT_TRUE(nn::has_hf_weights(dir.path()));
  fs::remove(dir / "model.safetensors");
  dir.write("config.json", "\xEF\xBB\xBF" + read_file(dir / "config.json"));
  EXPECT_EQ(nn::gpt_config(nn::read_hf_spec(dir.path())), tiny_gpt2());
  EXPECT_FALSE(nn::has_hf_weights(dir.path()));
  EXPECT_TRUE(load_refuses({"no weights"}));
  dir.write("pytorch_model.bin", "PK");
  EXPECT_TRUE(refuses([&] { nn::has_hf_weights(dir.path()); }, {"pytorch_model.bin", "safetensors"}));
  fs::remove(dir / "config.json");
  EXPECT_TRUE(load_refuses({"config.json"}));
  EXPECT_TRUE(refuses([&] { nn::read_hf_spec(dir / "absent"); }, {"absent", "not a folder"}));
}

TEST_F(HfFolder, AnExportCarriesTheTokenizerAndTokenIds) {
  const ScratchDir source;
  source.write("config.json", R"({"bos_token_id": 1, "eos_token_id": [2, 3]})");
  source.write("tokenizer.json", "{}");
  EXPECT_EQ(nn::read_hf_stop_ids(source.path()), (std::vector<int32_t>{2, 3}));
  source.write("generation_config.json", R"({"eos_token_id": 4})");
  nn::ExportOptions options = {.overwrite = true};
  for (const char* name : {"config.json", "tokenizer.json", "generation_config.json"})
    options.files[name] = read_file(source / name);

  nn::export_hf_model(model, model.config(), dir.path(), options);
  EXPECT_EQ(read_file(dir / "tokenizer.json"), "{}");
  EXPECT_EQ(Json::read(dir / "config.json").get<int>("bos_token_id"), 1);
  EXPECT_EQ(nn::read_hf_stop_ids(dir.path()), std::vector<int32_t>{4});

  nn::export_hf_model(model, model.config(), dir.path(), {.overwrite = true});
  EXPECT_FALSE(fs::exists(dir / "tokenizer.json"));
  EXPECT_TRUE(nn::read_hf_stop_ids(dir.path()).empty());
}

TEST_F(HfFolder, AnExportReplacesOnlyWhatAnExportWrote) {
  const nn::Gpt other = random_gpt(tiny_llama());
  const std::string config = read_file(dir / "config.json");
  const auto export_other = [&] {
    nn::export_hf_model(other, other.config(), dir.path(), {.overwrite = true});
  };
  EXPECT_TRUE(refuses([&] { nn::export_hf_model(other, other.config(), dir.path()); },
                      {"another model", "overwrite"}));
  dir.write("config.json", config + " ");
  EXPECT_TRUE(refuses(export_other, {"config.json", "would be lost"}));
  expect_loads();

  dir.write("config.json", config);
  dir.write("tokenizer.json", "the user's");
  export_other();
  EXPECT_EQ(read_file(dir / "tokenizer.json"), "the user's");
  expect_same_weights(nn::load_hf_model(dir.path()), other);

  dir.write("README.md", "the user's");
  const nn::ExportOptions with_card = {.overwrite = true, .files = {{"README.md", "a card"}}};
  EXPECT_TRUE(refuses([&] { nn::export_hf_model(other, other.config(), dir.path(), with_card); },
                      {"README.md", "would be lost"}));

  save();
  EXPECT_TRUE(refuses(export_other, {"did not export"}));
  dir.write("model.safetensors", "not weights");
  EXPECT_TRUE(refuses(export_other, {"did not export"}));
  EXPECT_EQ(read_file(dir / "model.safetensors"), "not weights");
}

TEST_F(HfFolder, AnExportRefusesWhatTransformersWouldGetWrong) {
  struct Doubled : nn::Mlp {
    using Mlp::Mlp;
    Variable forward(const Variable& x) override { return Mlp::forward(Mlp::forward(x)); }
  };
  const nn::Gpt custom = nn::load_hf_model(dir.path(), {.make_mlp = [](const nn::GptConfig& config, int64_t) {
                                             return std::make_unique<Doubled>(nn::block_options(config).mlp);
                                           }});
  expect_same_weights(custom, model);
  EXPECT_TRUE(refuses([&] { nn::export_hf_model(custom, custom.config(), dir.path()); }, {"custom layers"}));

  nn::GptConfig mixed = tiny_gpt2();
  mixed.norm = NormKind::rms;
  EXPECT_TRUE(refuses([&] { nn::export_hf_model(nn::Gpt(mixed), mixed, dir.path()); }, {"save_weights"}));

  const nn::Gpt large(tiny_gpt2());
  kernels::fill(large.parameter("final_norm.bias").value(), 1e6);
  EXPECT_TRUE(refuses(
      [&] {
        nn::export_hf_model(large, large.config(), dir.path(), {.dtype = DType::fp16, .overwrite = true});
      },
      {"ln_f.bias", "fp16"}));
  expect_loads();
}

}  // namespace
}  // namespace wg::testing
