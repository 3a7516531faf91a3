// The commands on the families, and on a folder that has a vision tower too.
#include "tests/nn/families.h"

#include <widegrad/core/safetensors.h>
#include <widegrad/nn/hugging_face.h>

#include "tests/cli/program.h"

namespace wg::testing {
namespace {

namespace fs = std::filesystem;

constexpr const char* kTowerWeight = "vision_tower.patch.weight";

/// "gemma" is a wrapped Gemma 3.
struct GemmaShop : Workshop {
  GemmaShop() {
    make_folder(path() / "gemma");
    const Json text =
        tiny_family_file("gemma3_text", {{"vocab_size", 256}, {"cache_implementation", "hybrid"}});
    write("gemma/config.json", Json::object({{"model_type", "gemma3"},
                                             {"_name_or_path", "/home/someone/gemma"},
                                             {"vision_config", Json::object({{"depth", 3}})},
                                             {"text_config", text}})
                                   .dump());
    write("gemma/preprocessor_config.json", R"({"size": 28})");
    const nn::ModelSpec spec = nn::read_hf_spec(path() / "gemma");
    const auto model = spec.build();
    std::map<std::string, Tensor> tensors = {{kTowerWeight, Tensor::from_vector(tower)}};
    for (const auto& [name, view] : spec.architecture().hugging_face.value().tensors(*model, spec.config()))
      tensors[name] = view;
    save_safetensors(path() / "gemma/model.safetensors", tensors);
  }

  Exit tune(const std::string& model, const std::string& out, const Words& more = {}) const {
    return train(out, Words{"--model", model, "--seq-len", "8", "--steps", "2"} + more);
  }
  void expect_whole_export(const std::string& run_folder) const {
    const std::string out = run_folder + "-export";
    ASSERT_TRUE(exited(run({"export", run_folder, "--out", out, "--dtype", "bf16"}), 0));
    const SafetensorsReader file(path() / out / "model.safetensors");
    EXPECT_EQ(file.read(kTowerWeight).to_vector(), tower) << out;
    EXPECT_TRUE(file.contains("language_model.model.norm.weight"));
    const Json config = Json::read(path() / out / "config.json");
    EXPECT_EQ(config["vision_config"].get<int>("depth"), 3);
    EXPECT_EQ(config["text_config"].get<std::string>("cache_implementation"), "hybrid");
    EXPECT_FALSE(config.has("_name_or_path"));
    EXPECT_EQ(Json::read(path() / out / "preprocessor_config.json").get<int>("size"), 28);
  }

  std::vector<float> tower = {1.00001F, -3.14159F};  // which bf16 would round
};

TEST(FamilyCommands, AVisionTowerGoesAlongWhereverTheModelDoes) {
  const GemmaShop shop;
  ASSERT_TRUE(exited(shop.tune("gemma", "full"), 0));
  ASSERT_TRUE(exited(shop.tune("gemma", "lora", {"--lora-rank", "2"}), 0));
  shop.expect_whole_export("lora");
  fs::rename(shop / "gemma", shop / "moved");
  shop.expect_whole_export("full");
  ASSERT_TRUE(exited(shop.tune("full", "again"), 0));
  ASSERT_TRUE(exited(shop.tune("full", "lora-on-run", {"--lora-rank", "2"}), 0));
  ASSERT_TRUE(exited(shop.run({"train", "--from", "full", "--out", "branch", "--steps", "3"}), 0));
  for (const char* run : {"again", "lora-on-run", "branch"}) shop.expect_whole_export(run);

  std::string bytes = read_file(shop / "full/other-parts/model.safetensors");
  bytes.back() ^= 1;
  shop.write("full/other-parts/model.safetensors", bytes);
  EXPECT_TRUE(exited(shop.run({"export", "full", "--out", "no"}), 2, {"other-parts", "damaged"}));
  fs::remove_all(shop / "full/other-parts");
  EXPECT_TRUE(exited(shop.run({"export", "full", "--out", "no"}), 2, {"other-parts", "missing"}));
  fs::create_directory_symlink(shop / "moved", shop / "full/other-parts");
  shop.expect_whole_export("full");
}

TEST(FamilyCommands, AWrappedConfigWithoutWeightsExportsAsATextModel) {
  const GemmaShop shop;
  fs::remove(shop / "gemma/model.safetensors");
  ASSERT_TRUE(exited(shop.tune("gemma", "run"), 0));
  ASSERT_TRUE(exited(shop.run({"export", "run", "--out", "export"}), 0));
  EXPECT_EQ(Json::read(shop / "export/config.json").get<std::string>("model_type"), "gemma3_text");
  EXPECT_TRUE(SafetensorsReader(shop / "export/model.safetensors").contains("model.norm.weight"));
}

TEST(FamilyCommands, ASettingThatWouldBeLostIsRefused) {
  const GemmaShop shop;
  const auto tune_with = [&](const std::string& setting) {
    return shop.tune("gemma", "run", {"--lora-rank", "2", "--set", setting});
  };
  EXPECT_TRUE(
      exited(tune_with(R"(rope_scaling={"rope_type": "default", "rope_theta": 5})"), 2, {"rope_theta"}));
  EXPECT_TRUE(exited(tune_with(R"(rope_scaling={"rope_type": "yarn", "factor": 2, "truncate": false})"), 2,
                     {"truncate"}));
  ASSERT_TRUE(exited(tune_with("rope_theta=5"), 0));
  EXPECT_TRUE(
      exited(shop.run({"export", "run", "--out", "adapter", "--adapter-only"}), 2, {"rope_theta", "merged"}));
  shop.write("ministral/config.json", tiny_family_file("ministral3").dump());
  EXPECT_TRUE(
      exited(shop.run({"plan", "--model", "ministral", "--set", "original_max_position_embeddings=5"}), 2,
             {"follows from"}));
}

TEST(FamilyCommands, EachTrainsWithMuonInFp8AndResumesFromItsRecord) {
  const Workshop shop;
  for (const auto& entry : tiny_family_keys()) {
    const std::string &type = entry.first, whole = type + "-whole", parts = type + "-parts";
    SCOPED_TRACE(type);
    make_folder(shop / type);
    shop.write(type + "/config.json", tiny_family_file(type, {{"vocab_size", 256}}).dump());
    const Words flags = {"--model", type,          "--seq-len", "16",          "--steps",
                         "2",       "--optimizer", "muon",      "--precision", "fp8"};
    ASSERT_TRUE(exited(shop.train(whole, flags), 0));
    ASSERT_TRUE(exited(shop.train(parts, flags + Words{"--stop-after", "1"}), 0));
    ASSERT_TRUE(exited(shop.run({"train", "--out", parts, "--threads", "1"}), 0, {"at step 1"}));
    EXPECT_EQ(shop.state(parts), shop.state(whole));
  }
}

TEST(FamilyCommands, APlanSaysWhatHeadsOf256Cost) {
  const Workshop shop;
  const Words plan = {"plan", "--device", "cuda", "--seq-len", "2048", "--set", "layers=4", "--model"};
  const Json fallback =
      json_output(shop.run(plan + Words{"qwen3.5-0.8b-shape", "--json"}))["attention_fallback"];
  EXPECT_EQ(fallback.get<int>("head_dim"), 256);
  EXPECT_GT(fallback.get<int64_t>("scratch_bytes"), int64_t{8} << 25);
  EXPECT_NE(shop.run(plan + Words{"qwen3.5-0.8b-shape"}).out.find("heads of 256 on most cards but Hopper"),
            std::string::npos);
  EXPECT_FALSE(json_output(shop.run(plan + Words{"qwen3-8b-shape", "--json"})).has("attention_fallback"));
}

}  // namespace
}  // namespace wg::testing
