// What the commands write: whose files they may replace, and what those give away.
#include <algorithm>
#include <thread>

#include <widegrad/apps/jobs/training.h>
#include <widegrad/apps/text/tokenizer_source.h>
#include <widegrad/core/file.h>
#include <widegrad/core/safetensors.h>

#include "tests/cli/program.h"
#include "tests/data/samples.h"

namespace wg::testing {
namespace {

namespace fs = std::filesystem;

class OutputShop : public Workshop {
 public:
  Exit export_to(const std::string& run_name, const std::string& out, const Words& more = {}) const {
    return run(Words{"export", run_name, "--out", out} + more);
  }
  Exit tune(const std::string& base, const std::string& out, const Words& more = {}) const {
    return train(out, Words{"--model", base, "--lora-rank", "2", "--steps", "2"} + more);
  }
  Exit audit(const Words& more) const { return run(Words{"audit", "--model", "model"} + small_ + more); }
  Exit study(const Words& more) const {
    return run(Words{"study", "--model", "model", "--steps", "1", "--depth", "1", "--recipes", "fp32"} +
               small_ + more);
  }
  void copy(const std::string& from, const std::string& to) const {
    fs::copy(path() / from, path() / to, fs::copy_options::recursive);
  }
  bool holds(const fs::path& file, const std::string& text) const {
    return read_file(path() / file).find(text) != std::string::npos;
  }
  /// Gives "model" a tokenizer and a template.
  void add_tokenizer() const {
    write(
        "model/config.json",
        R"({"model_type": "gpt2", "vocab_size": 258, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2})");
    write("model/tokenizer.json", tokenizer_json());
    write("model/chat_template.jinja", "the template");
  }

 private:
  const Words small_ = {"--seq-len", "8", "--batch", "2", "--device", "cpu", "--threads", "1"};
};

TEST(Exports, BelongToARunWhereverItIsAndNotToItsPath) {
  const OutputShop shop;
  ASSERT_TRUE(exited(shop.train("run", {"--stop-after", "2"}), 0));
  ASSERT_TRUE(exited(shop.export_to("run", "out"), 0));
  const auto first = shop.files("out");
  fs::rename(shop / "run", shop / "moved");
  ASSERT_TRUE(exited(shop.train("run"), 0));
  EXPECT_TRUE(exited(shop.export_to("run", "out"), 2, {"another model", "--overwrite"}));
  EXPECT_EQ(shop.files("out"), first);

  ASSERT_TRUE(exited(shop.train("moved", {"--keep", "1"}), 0));
  EXPECT_TRUE(exited(shop.export_to("moved", "out"), 0));
  EXPECT_NE(shop.files("out"), first);
  EXPECT_TRUE(
      exited(shop.export_to("out", "out", {"--dtype", "bf16", "--overwrite"}), 2, {"being exported"}));
}

TEST(Exports, OfACopyThatWentAnotherWayAreKept) {
  for (const Words& kind : {Words{}, Words{"--adapter-only"}}) {
    const OutputShop shop;
    const auto go_on = [&](const std::string& run, const Words& more) {
      return shop.train(run,
                        Words{"--keep", "1"} + (kind.empty() ? Words{} : Words{"--lora-rank", "2"}) + more);
    };
    ASSERT_TRUE(exited(go_on("run", {"--steps", "2"}), 0));
    shop.copy("run", "copy");
    ASSERT_TRUE(exited(go_on("run", {"--steps", "5"}), 0));
    ASSERT_TRUE(exited(shop.export_to("run", "out", kind), 0));
    const auto files = shop.files("out");
    // First the checkpoints of step 5 tell them apart, and then only the metrics do.
    for (const char* steps : {"5", "8"}) {
      ASSERT_TRUE(exited(go_on("copy", {"--steps", steps, "--lr", "0.02"}), 0));
      EXPECT_TRUE(exited(shop.export_to("copy", "out", kind), 2, {"step 5", "gone another way"}));
    }
    EXPECT_EQ(shop.files("out"), files);
  }
}

TEST(Exports, OfALaterStepGoOnlyWhileItsCheckpointIsIntact) {
  const OutputShop shop;
  ASSERT_TRUE(exited(shop.train("run", {"--save-every", "6"}), 0));
  ASSERT_TRUE(exited(shop.export_to("run", "out"), 0));
  EXPECT_TRUE(exited(shop.export_to("run/checkpoints/step-00000006", "out"), 0));
  ASSERT_TRUE(exited(shop.export_to("run", "out"), 0));
  const auto files = shop.files("out");
  shop.write("run/checkpoints/step-00000012/rank-00000.safetensors", "lost");
  EXPECT_TRUE(exited(shop.export_to("run", "out"), 2, {"step 12", "no intact checkpoint"}));
  EXPECT_EQ(shop.files("out"), files);
  EXPECT_TRUE(exited(shop.export_to("run", "out", {"--overwrite"}), 0));
}

TEST(Exports, AreNotNamedLikeASingleFile) {
  const OutputShop shop;
  ASSERT_TRUE(exited(shop.train("run", {"--lora-rank", "2", "--steps", "1"}), 0));
  EXPECT_TRUE(exited(shop.export_to("run", "m.GGUF"), 2, {"single file", "convert_hf_to_gguf.py"}));
  for (const char* name : {"m.safetensors", "m.bin", "m.onnx", "m.pt"}) {
    EXPECT_TRUE(exited(shop.export_to("run", name, {"--adapter-only"}), 2, {"a folder such as m,"}));
    EXPECT_FALSE(path_exists(shop / name));
  }
  EXPECT_TRUE(exited(shop.export_to("run", "qwen2.5-0.5b"), 0));
}

TEST(LoraBase, IsNotExportedOver) {
  const OutputShop shop;
  ASSERT_TRUE(exited(shop.train("run", {"--stop-after", "2"}), 0));
  ASSERT_TRUE(exited(shop.export_to("run", "base"), 0));
  const auto bare = shop.files("base");
  EXPECT_TRUE(exited(shop.tune("base", "lora", {"--data", "absent.txt"}), 2));
  EXPECT_EQ(shop.files("base"), bare);

  ASSERT_TRUE(exited(shop.tune("base", "lora", {"--ranks", "2", "--stop-after", "1"}), 0));
  EXPECT_EQ(shop.files("base").size(), bare.size() + 1);
  ASSERT_TRUE(exited(shop.train("run"), 0));
  EXPECT_TRUE(
      exited(shop.export_to("run", "base", {"--overwrite"}), 2, {"base of a LoRA run", "lora-base.txt"}));
  // A run that names only itself marks its base too.
  fs::remove(shop / "base/lora-base.txt");
  ASSERT_TRUE(exited(shop.tune("lora", "lora"), 0));
  EXPECT_TRUE(exited(shop.export_to("run", "base"), 2, {"base of a LoRA run"}));
}

TEST(LoraBase, IsSafeWhileTheRunIsStillStarting) {
  const CapturedLog quiet;
  const OutputShop shop;
  ASSERT_TRUE(exited(shop.train("run", {"--stop-after", "2"}), 0));
  ASSERT_TRUE(exited(shop.export_to("run", "base"), 0));
  for (const std::string base : {"run", "base"}) {
    train::Job job{.model = (shop / base).string(),
                   .data = {shop / "text.txt"},
                   .out = shop / (base + "-lora"),
                   .lora = {.rank = 2}};
    job.machine.device = "cpu";
    // This is first called to plan memory, before any data or weight is read.
    bool called = false;
    job.objective = [&](nn::LanguageModel& model, const train::Companions& /*none*/) {
      if (!std::exchange(called, true)) {
        EXPECT_TRUE(base == "run"
                        ? exited(shop.train("run", {"--keep", "1"}), 0)
                        : exited(shop.export_to("run", "base", {"--overwrite"}), 2, {"is starting"}));
      }
      return train::Objective{.sum = train::token_loss(model)};
    };
    const train::Training training(job);
    EXPECT_TRUE(called);
  }
  EXPECT_TRUE(path_exists(shop / "run/checkpoints/step-00000002/rank-00000.safetensors"));

  const AtomicFile next_export(shop / "base/model.safetensors");
  EXPECT_TRUE(exited(shop.tune("base", "late"), 2, {"being exported to"}));
}

TEST(LoraBase, ThatNoExportWouldReplaceIsLeftAsItIs) {
  const OutputShop shop;
  const std::string cached = "hub/models--org--name/snapshots/abc";
  ASSERT_TRUE(exited(shop.train("run", {"--steps", "1"}), 0));
  ASSERT_TRUE(exited(shop.export_to("run", "download"), 0));
  fs::create_directories(shop / cached);
  shop.copy("download", cached);
  const SafetensorsReader exported(shop / "download/model.safetensors");
  std::map<std::string, Tensor> tensors;
  for (const auto& each : exported.tensors()) tensors[each.first] = exported.read(each.first);
  save_safetensors(shop / "download/model.safetensors", tensors);
  for (const std::string& base : {std::string("download"), cached}) {
    const auto files = shop.files(base);
    fs::remove_all(shop / "lora");
    ASSERT_TRUE(exited(shop.tune(base, "lora"), 0));
    EXPECT_TRUE(exited(shop.export_to("run", base, {"--overwrite"}), 2));
    EXPECT_EQ(shop.files(base), files);
  }
  ASSERT_TRUE(exited(shop.export_to("lora", "adapter", {"--adapter-only"}), 0));
  EXPECT_TRUE(shop.holds("adapter/adapter_config.json", "\"org/name\""));
}

TEST(Pages, ReplaceOnlyTheirOwnKindAndNeverTheInput) {
  const OutputShop shop;
  ASSERT_TRUE(exited(shop.train("run", {"--steps", "1"}), 0));
  const auto report = [&](const char* out) {
    return shop.run({"report", "run", "--tokens", "0", "--out", out});
  };
  shop.write("own/report.html", "");
  for (int time = 0; time < 2; ++time) {
    EXPECT_TRUE(exited(report("own/report.html"), 0));
    EXPECT_TRUE(exited(shop.audit({"--data", "text.txt", "--out", "own/audit.html"}), 0));
    EXPECT_TRUE(exited(shop.study({"--data", "text.txt", "--out", "own"}), 0));
  }
  shop.write("own/index.html", "<!doctype html><title>Widegrad runs</title>My notes");
  shop.write("own/a/study.json", R"({"steps": 3, "lr": 0.1, "recipes": {"soup": "leeks"}})");
  shop.write("own/b/study.html", "<h1>A study of mine</h1>");
  const auto files = shop.files("own");
  for (const Exit& exit : {report("own/index.html"), report("own/audit.html"),
                           shop.audit({"--data", "text.txt", "--out", "own/index.html"}),
                           shop.study({"--data", "text.txt", "--out", "own/a"}),
                           shop.study({"--data", "text.txt", "--out", "own/b"})})
    EXPECT_TRUE(exited(exit, 2, {"that this command wrote"}));
  for (const char* data : {"own/./audit.html", "own"})
    EXPECT_TRUE(exited(shop.audit({"--data", data, "--out", "own/audit.html"}), 2, {"part of the input"}));
  EXPECT_TRUE(exited(shop.study({"--data", "own/study.html", "--out", "own"}), 2, {"part of the input"}));
  EXPECT_EQ(shop.files("own"), files);
}

TEST(Sharing, NothingThatIsMadeForItSaysWhereItWasMade) {
  const OutputShop shop;
  const auto at = [&](const char* name) { return (shop / name).string(); };
  shop.add_tokenizer();
  shop.write(
      "model/tokenizer_config.json",
      Json::object({{"name_or_path", at("model")}, {"tokenizer_file", at("model/tokenizer.json")}}).dump());
  ASSERT_TRUE(exited(shop.train(at("a/run"), {"--steps", "1", "--data", at("text.txt")}), 0));
  ASSERT_TRUE(exited(shop.export_to(at("a/run"), "shared/base"), 0));
  ASSERT_TRUE(exited(shop.tune(at("shared/base"), at("b/run")), 0));
  ASSERT_TRUE(exited(shop.export_to(at("b/run"), "shared/adapter", {"--adapter-only"}), 0));
  ASSERT_TRUE(exited(
      shop.run({"report", at("a/run"), at("b/run"), "--tokens", "0", "--out", "shared/report.html"}), 0));
  ASSERT_TRUE(exited(
      shop.audit({"--model", at("a/run"), "--data", at("text.txt"), "--out", "shared/audit.html"}), 0));
  ASSERT_TRUE(exited(shop.study({"--model", at("a/run"), "--data", at("text.txt"), "--out", "shared"}), 0));
  for (const auto& file : shop.files("shared"))
    EXPECT_FALSE(shop.holds("shared/" + file.first, shop.path().filename())) << file.first;
  EXPECT_TRUE(
      shop.holds("shared/adapter/adapter_config.json", R"("base_model_name_or_path": "shared/base")"));
  EXPECT_TRUE(shop.holds("shared/report.html", ">b/run<"));

  // The way from outside the user's home would spell its name.
  const ProcessOptions at_home = {.variables = {{"HOME", at("shared")}}};
  ASSERT_TRUE(exited(shop.run({"export", "b/run", "--out", "adapter", "--adapter-only"}, at_home), 0));
  EXPECT_TRUE(shop.holds("adapter/adapter_config.json", R"("base_model_name_or_path": "base")"));
}

TEST(RunTokenizer, DamageIsNamedAndAResumeMendsIt) {
  const OutputShop shop;
  shop.add_tokenizer();
  ASSERT_TRUE(exited(shop.train("run", {"--stop-after", "1"}), 0));
  auto whole = shop.files("run/tokenizer");
  fs::remove(shop / "run/tokenizer/chat_template.jinja");
  for (const Words& command : {Words{"export", "run", "--out", "out"}, Words{"sample", "--model", "run"},
                               Words{"eval", "--model", "run", "--data", "text.txt"},
                               shop.training("run") + Words{"--model", "run"}})
    EXPECT_TRUE(exited(shop.run(command), 2, {"chat_template.jinja is missing", "--tokenizer"}))
        << command[0];
  EXPECT_TRUE(exited(shop.run({"plan", "--model", "run"}), 0, {"tokenizer of run is damaged"}));
  EXPECT_TRUE(
      exited(shop.run({"report", "run", "--tokens", "0", "--out", "a.html"}), 0, {"jinja is missing"}));
  ASSERT_TRUE(exited(shop.train("run", {"--stop-after", "1"}), 0));
  EXPECT_EQ(shop.files("run/tokenizer"), whole);

  whole["notes.txt"] = file_checksum(shop.write("run/tokenizer/notes.txt", "mine"));
  whole["chat_template.jinja.old"] = file_checksum(shop.write("run/tokenizer/chat_template.jinja", "edited"));
  EXPECT_TRUE(exited(shop.export_to("run", "out"), 2, {"chat_template.jinja is damaged or was edited"}));
  ASSERT_TRUE(exited(shop.train("run", {"--stop-after", "1"}), 0, {"chat_template.jinja.old"}));
  EXPECT_EQ(shop.files("run/tokenizer"), whole);

  // Without checksums an edit stays, and a file that is missing still comes back.
  fs::remove(shop / "run/tokenizer.checksums");
  shop.write("run/tokenizer/chat_template.jinja", "meant");
  ASSERT_TRUE(exited(shop.train("run", {"--stop-after", "1"}), 0));
  EXPECT_TRUE(shop.holds("run/tokenizer/chat_template.jinja", "meant"));
  fs::remove(shop / "run/tokenizer/chat_template.jinja");
  ASSERT_TRUE(exited(shop.train("run"), 0));
  EXPECT_EQ(shop.files("run/tokenizer"), whole);
}

TEST(RunTokenizer, SavingLosesNoFileThatItDidNotWrite) {
  const CapturedLog quiet;
  const OutputShop shop;
  shop.add_tokenizer();
  shop.copy("model", "tokenizer");
  shop.copy("model", "tokenizer/original");
  const auto before = shop.files("tokenizer");
  train::TokenizerSource::open(shop / "tokenizer/original")
      .with_chat({{"<end>"}, "<end>", "new"})
      .save_in_run(shop.path());
  const auto after = shop.files("tokenizer");
  for (const auto& file : before)
    EXPECT_TRUE(std::ranges::any_of(after, [&](const auto& each) { return each.second == file.second; }))
        << file.first;
  EXPECT_EQ(read_file(shop / "tokenizer/chat_template.jinja"), "new");

  fs::create_directory(shop / "run");
  fs::create_directory_symlink(shop / "model", shop / "run/tokenizer");
  const auto linked = shop.files("model");
  train::TokenizerSource().save_in_run(shop / "run");
  EXPECT_EQ(shop.files("model"), linked);
}

TEST(StartUp, EndsUnderAnyLimitOnTheAddressSpace) {
#ifdef __SANITIZE_ADDRESS__
  GTEST_SKIP() << "ASan cannot start under a limit on the address space";
#endif
  const Workshop shop;
  // A library that retries a refused allocation would do so just above what loading takes.
  int successes = 0;
  for (rlim_t megabytes = 32; megabytes <= 4096 && successes < 8; megabytes += 32) {
    Process process(shop.path(), {"--version"}, {.memory_limit = megabytes << 20});
    for (int waits = 0; process.running(); ++waits) {
      ASSERT_LT(waits, 100'000) << "it hangs under " << megabytes << " MiB";
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    successes += process.wait().status == 0 ? 1 : 0;
  }
  EXPECT_EQ(successes, 8);
}

}  // namespace
}  // namespace wg::testing
