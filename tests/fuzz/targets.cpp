// libFuzzer targets for every parser of files. run.sh builds them as one program, and $FUZZ_TARGET picks one.
// A parser may refuse its input with InputError; any other exception, crash or broken property is a finding.
#include <algorithm>
#include <cstdlib>
#include <fstream>

#include <widegrad/apps/data/sources.h>
#include <widegrad/apps/data/text_files.h>
#include <widegrad/apps/run/manifest.h>
#include <widegrad/apps/text/built_in_formats.h>
#include <widegrad/core/json.h>
#include <widegrad/core/log.h>
#include <widegrad/core/safetensors.h>
#include <widegrad/core/text.h>
#include <widegrad/nn/hf_layout.h>
#include <widegrad/nn/hugging_face.h>
#include <widegrad/optim/saved_state.h>

#include "tests/data/samples.h"

namespace wg::testing {
namespace {

using Seeds = std::vector<std::string>;

std::filesystem::path scratch;

std::filesystem::path as_file(const std::filesystem::path& name, std::string_view bytes) {
  // A new file each time, because rewriting one makes some file systems flush it.
  std::filesystem::remove(scratch / name);
  std::ofstream(scratch / name, std::ios::binary) << bytes;
  return scratch / name;
}

/// Turns a refusal of something that the library wrote itself into a finding.
template <class F>
auto must_accept(F&& parse) {
  try {
    return parse();
  } catch (const InputError& error) {
    fail("refused its own output: {}", error.what());
  }
}

Seeds safetensors_seeds() {
  save_safetensors(scratch / "seed",
                   {{"w", Tensor::full({2, 3}, 1.5, DType::bf16)},
                    {"n", Tensor::full({}, 7, DType::int64)},
                    {"x", Tensor::full({2}, -1, DType::fp32)},
                    {"none", Tensor::empty({0, 4})}},
                   {{"format", "pt"}});
  return {read_file(scratch / "seed")};
}

/// Most mutations break a safetensors header's length, so half of them get one that fits.
std::string sometimes_mended(std::string_view input) {
  const size_t end = input.rfind('}');
  std::string mended(input);
  if (input.size() % 2 == 1 && end != input.npos && end >= 8)
    mended.replace(0, 8, raw_ids<int64_t>({static_cast<int64_t>(end - 7)}));
  return mended;
}

void fuzz_safetensors(std::string_view input) {
  const SafetensorsReader reader(as_file("model.safetensors", sometimes_mended(input)));
  for (const auto& [name, stored] : reader.tensors()) {
    WG_ENSURE(reader.read(name).nbytes() == std::ssize(stored.bytes),
              "a tensor's size differs from its bytes");
    reader.read(name, DType::fp32);
  }
}

Seeds manifest_seeds() {
  return {train::to_json({.step = 20,
                          .position = 320,
                          .files = {{"rank-00000.safetensors", 100, "0123456789abcdef"}},
                          .model = {{"layers", "2"}},
                          .data = {{"tokens", "1000"}},
                          .fixed = {{"seed", "0"}}})};
}

void fuzz_manifest(std::string_view input) {
  const std::string text = train::to_json(train::parse_manifest(input));
  WG_ENSURE(must_accept([&] { return train::to_json(train::parse_manifest(text)); }) == text,
            "no round trip");
}

Seeds state_seeds() {
  const optim::StateHeader header = {
      .recipe = optim::parse_recipe("bf16-split"),
      .rule = "sgd",
      .moments = {"m"},
      .parameters = {{"w", {2, 2}, DType::fp32}, {"frozen", {1}, DType::fp32, true}}};
  optim::write_state_file(scratch, header, 0,
                          {{"w", "weight", 0, Tensor::zeros({3}, DType::bf16)},
                           {"w", "weight", 3, Tensor::zeros({1}, DType::bf16)},
                           {"w", "master", 0, Tensor::zeros({4}, DType::int16)},
                           {"w", "m", 0, Tensor::zeros({4})},
                           {"frozen", "weight", 0, Tensor::zeros({1}, DType::bf16)}});
  return {read_file(scratch / optim::state_file_name(0))};
}

void fuzz_state(std::string_view input) {
  as_file(optim::state_file_name(0), sometimes_mended(input));
  const optim::SavedState state(scratch);
  must_accept([&] {
    for (const dist::ParameterSpec& spec : state.header().parameters) {
      state.read_into(Tensor::empty({spec.shape.numel()}), spec.name, "weight");
    }
  });
  state.header().layout();
}

void read_windows(const std::filesystem::path& path, const data::SourceOptions& options = {}) {
  static const data::Tokenizer tokenizer =
      data::Tokenizer::load(as_file("bytes.json", tokenizer_json({{"a", "b"}})));
  const data::Sources sources({path}, {}, {.seq_len = 3, .vocab_size = 50000, .tokenizer = tokenizer},
                              options);
  const data::Dataset& set = sources.train();
  for (const int64_t index : {int64_t{0}, set.size() / 2, set.size() - 1}) {
    const auto targets = read_batch(set, {&index, 1}).targets.to_vector<int32_t>();
    const auto counted = std::count_if(targets.begin(), targets.end(), [](int32_t id) { return id >= 0; });
    WG_ENSURE(counted == set.target_count(index), "the target count differs from the targets");
  }
}

const std::vector<int64_t> kSeedIds = {1, 2, 3, 4, 5, 6, 7, 8};

Seeds shard_seeds() {
  return {llmc_shard<uint16_t>(kSeedIds), llmc_shard<uint32_t>(kSeedIds), raw_ids<uint16_t>(kSeedIds)};
}

void fuzz_shard(std::string_view input) { read_windows(as_file("tokens.bin", input)); }

Seeds index_seeds() {
  return {megatron_index({3, 5}, 4, 4), megatron_index({9, 0, 7}, 8, 2), megatron_index({4}, 5, 8)};
}

void fuzz_index(std::string_view input) {
  static const std::filesystem::path bin = as_file("pair.bin", raw_ids<int32_t>({1, 0, 2, 0, 3, 0, 4, 0}));
  as_file("pair.idx", input);
  read_windows(bin);
}

Seeds text_seeds() {
  return {"\xEF\xBB\xBF{\"text\":\"ab \\u00e9\"}\r\n\r\n{\"prompt\":\"2+2\",\"completion\":\"4<mask>\"}",
          "\xFF\xFE" + raw_ids<uint16_t>(
                           {'{', '"', 't', 'e', 'x', 't', '"', ':', '"', 0xD83D, 0xDE00, 'a', '"', '}'})};
}

void fuzz_text(std::string_view input) {
  read_windows(as_file("text.txt", input), {.reading = {.format = "text"}});
  read_windows(as_file("text.jsonl", input));
}

Seeds records_seeds() {
  Seeds seeds = text_seeds();
  seeds.emplace_back(R"([{"text":"a\ud83d\ude00","x":[NaN,1e999,"\ud83d"]},
 {"prompt":"b","completion":"c"}])");
  if (path_exists("widegrad/libwidegrad_tables.so")) {
    seeds.emplace_back("Title;\r\nid;Text\r\n1;\"a\n\"\"b\"\"\"\r\n;\r\n2;c");
    seeds.emplace_back("prompt\tcompletion\n\"a\" b\tc\n");
    seeds.push_back(read_file("source/tests/data/records.parquet"));
  }
  return seeds;
}

/// The file has no extension, so its content picks the reader.
void fuzz_records(std::string_view input) {
  const data::ReadOptions options = {.skip_bad_records = true};
  const std::vector<data::DataFile> files = data::find_data_files({as_file("part", input)}, {}, options);
  data::TextEncoder({}, options).encode(files, [](const data::DataFile& file, const data::TextChunk& chunk) {
    WG_ENSURE(file.format == data::FileFormat::text ||
                  !find_invalid_utf8(std::string(chunk.ids.begin(), chunk.ids.end())),
              "a record's text is not UTF-8");
  });
}

Seeds chat_seeds() {
  const std::string format = data::built_in_chat_format("qwen3")->line() + "\n";
  return {
      format + R"({"messages":[{"role":"user","content":[{"type":"text","text":"a b"}]},
              {"role":"assistant","content":"<think>a</think> b","weight":1}],"tools":[]})",
      format + R"({"conversations":[{"from":"human","value":"é"},{"from":"gpt","value":"ab"}],"system":"s"})",
      format + R"([{"instruction":"a","input":"","output":"b","history":[["c","d"]]}])"};
}

/// A line with a chat format, and then records.
void fuzz_chat(std::string_view input) {
  static const data::Tokenizer kTokenizer =
      data::Tokenizer::load(as_file("spaces.json", sentencepiece_json(kLegacySpaces)));
  const std::string_view line = input.substr(0, input.find('\n'));
  const data::ReadOptions options = {
      .chat = std::make_shared<data::ChatFormat>(
          kTokenizer, data::TurnFormat::from_json(Json::parse(line, "format"), "<s>", "</s>")),
      .preferences = data::Preferences::chosen};
  data::TextEncoder(kTokenizer, options)
      .encode(data::find_data_files({as_file("chats.json", input.substr(line.size()))}, {}, options),
              [](const data::DataFile& /*file*/, const data::TextChunk& chunk) {
                int64_t done = 0;
                for (const data::TokenRange range : chunk.prompts) {
                  WG_ENSURE(
                      done <= range.begin && range.begin < range.end && range.end <= std::ssize(chunk.ids),
                      "a prompt is out of place");
                  done = range.end;
                }
              });
}

Seeds tokenizer_seeds() {
  const auto small = [](const std::string& splitter) {
    return R"({"normalizer":{"type":"Sequence","normalizers":[{"type":"NFC"}]},"pre_tokenizer":)" + splitter +
           R"(,"added_tokens":[{"id":6,"content":"<s>","special":true,"lstrip":true,"rstrip":false},
               {"id":7,"content":"  ","normalized":false,"rstrip":true,"single_word":false}],
           "post_processor":{"type":"TemplateProcessing","single":[{"SpecialToken":{"id":"s"}}],
                             "special_tokens":{"s":{"ids":[6]}}},
           "model":{"type":"BPE","unk_token":"c","fuse_unk":false,"ignore_merges":true,"merges":["a b",["Ġ","ab"]],
                    "vocab":{"a":0,"b":1,"c":2,"ab":3,"Ġ":4,"Ġab":5}}})";
  };
  return {small(kGpt2Splitter),
          small(kSmolLmSplitter),
          small(llama_splitter()),
          sentencepiece_json(kLegacySpaces),
          sentencepiece_json(kMetaspace),
          sentencepiece_json(kReplacedSpaces),
          sentencepiece_json(kLegacySpaces) + '\0' +
              R"({"tokenizer_class":"LlamaTokenizer","legacy":true,"add_prefix_space":true,"pad_token":"<p>",
                  "split_special_tokens":false,"added_tokens_decoder":{"11":{"content":"a b","normalized":true}}})"};
}

/// A tokenizer.json and, after a zero, a tokenizer_config.json.
void fuzz_tokenizer(std::string_view input) {
  const size_t zero = input.find('\0');
  as_file("tokenizer_config.json", zero == input.npos ? "{}" : input.substr(zero + 1));
  const data::Tokenizer tokenizer = data::Tokenizer::load(as_file("tokenizer.json", input.substr(0, zero)));
  // The file's own text has every added token in it.
  const std::string text = replace_invalid_utf8(input) + " ab  <s> abc\r\n12 e\u0301\u0323\nI'M";
  const std::vector<int32_t> ids = tokenizer.encode(text);
  std::vector<int32_t> pieces;
  for (size_t begin = 0, end = 0; begin < text.size(); begin = end) {
    end = tokenizer.next_cut(text, begin + 1);
    const data::Place place = begin == 0 ? data::Place::start : data::Place::inside;
    for (const int32_t id : tokenizer.encode(text.substr(begin, end - begin), place)) pieces.push_back(id);
  }
  const auto exported = must_accept([&] { return data::Tokenizer::parse(tokenizer.files(), ""); });
  WG_ENSURE(exported.encode(text) == ids, "its own files give other ids");
  WG_ENSURE(pieces == ids, "cutting the text changed its ids");
  for (const int32_t id : ids) WG_ENSURE(id >= 0 && id < tokenizer.vocab_size(), "id {} is out of range", id);
  WG_ENSURE(!find_invalid_utf8(tokenizer.decode(ids)), "decoded text is not UTF-8");
}

Seeds config_seeds() {
  const std::string llama =
      R"("hidden_size":32,"num_hidden_layers":2,"num_attention_heads":4,"num_key_value_heads":2,
      "head_dim":16,"intermediate_size":48,"vocab_size":99,"max_position_embeddings":64,"rms_norm_eps":1e-5,
      "hidden_act":"silu","tie_word_embeddings":true,"initializer_range":0.02,)";
  return {
      nn::GptConfig::preset("llama-tiny").to_json(),
      R"({"model_type":"gpt2","n_embd":32,"n_layer":2,"n_head":4,"n_positions":64,"n_inner":null,"vocab_size":99,
              "activation_function":"gelu_new","layer_norm_epsilon":1e-5,"scale_attn_weights":true})",
      "{" + llama +
          R"("model_type":"llama","rope_theta":500000,"rope_scaling":{"rope_type":"llama3","factor":32,
              "low_freq_factor":1,"high_freq_factor":4,"original_max_position_embeddings":8192}})",
      "{" + llama +
          R"("model_type":"mistral","sliding_window":8,"layer_types":["sliding_attention","full_attention"]})",
      R"({"model_type":"gemma3","vision_config":{},"text_config":{)" + llama +
          R"("rope_scaling":{"rope_type":"linear","factor":8}}})",
      "{" + llama +
          R"("model_type":"phi3","partial_rotary_factor":0.25,"rope_scaling":{"type":"su","short_factor":[1,1],"long_factor":[2,3]}})",
      "{" + llama +
          R"("model_type":"ministral3","rope_parameters":{"type":"yarn","factor":16,"llama_4_scaling_beta":0.1}})",
      "{" + llama + R"("model_type":"lfm2","full_attn_idxs":[1],"block_ff_dim":96,"block_multiple_of":8})",
      "{" + llama + R"("model_type":"qwen3_5_moe_text","full_attention_interval":2,"num_experts":4})",
      "{" + llama +
          R"("model_type":"qwen3","use_sliding_window":false,"layer_types":["full_attention","full_attention"],
              "rope_parameters":{"rope_type":"default","rope_theta":1e6}})"};
}

void fuzz_config(std::string_view input) {
  if (input.find("model_type") == input.npos) {
    const nn::GptConfig config = nn::GptConfig::from_json(input);
    WG_ENSURE(must_accept([&] { return nn::GptConfig::from_json(config.to_json()); }) == config,
              "no round trip");
    return;
  }
  make_folder(scratch / "config");
  const auto read = [](std::string_view text) {
    return nn::read_hf_spec(as_file("config/config.json", text).parent_path());
  };
  const nn::ModelSpec spec = read(input);
  const Json written = nn::detail::require_hf_mapping(spec, "export").write_config(spec.config());
  WG_ENSURE(must_accept([&] { return read(written.dump()); }).vocab_size() == spec.vocab_size(),
            "no round trip");
}

Seeds weight_map_seeds() {
  make_folder(scratch / "model");
  for (const char* name : {"model/a", "model/b", "a"}) as_file(name, "");
  return {R"({"metadata":{"total_size":8},"weight_map":{"wte.weight":"a","ln_f.bias":"b"}})"};
}

void fuzz_weight_map(std::string_view input) {
  const std::filesystem::path index = as_file("model/model.safetensors.index.json", input);
  const std::filesystem::path folder = canonical(index.parent_path());
  WG_ENSURE(nn::has_hf_weights(folder), "a model with an index would start from scratch");
  for (const auto& [tensor, file] : Json::read(index)["weight_map"].members()) {
    WG_ENSURE(canonical(folder / file.as<std::string>()).parent_path() == folder, "a shard lies elsewhere");
  }
}

struct Target {
  std::string_view name;
  Seeds (*seeds)();
  void (*run)(std::string_view);
};

constexpr Target kTargets[] = {{"safetensors", safetensors_seeds, fuzz_safetensors},
                               {"manifest", manifest_seeds, fuzz_manifest},
                               {"state", state_seeds, fuzz_state},
                               {"shard", shard_seeds, fuzz_shard},
                               {"index", index_seeds, fuzz_index},
                               {"text", text_seeds, fuzz_text},
                               {"records", records_seeds, fuzz_records},
                               {"chat", chat_seeds, fuzz_chat},
                               {"tokenizer", tokenizer_seeds, fuzz_tokenizer},
                               {"config", config_seeds, fuzz_config},
                               {"weight_map", weight_map_seeds, fuzz_weight_map}};

const Target* target = nullptr;

/// Works in a folder named after the target, and writes the seeds to corpus/ there.
void start_target() {
  const char* name = std::getenv("FUZZ_TARGET");
  target = std::ranges::find(kTargets, std::string_view(name ? name : ""), &Target::name);
  WG_REQUIRE(target != std::end(kTargets), "FUZZ_TARGET names no target");
  logging::set_level(logging::Level::off);
  scratch = target->name;
  make_folder(scratch / "corpus");
  int number = 0;
  for (const std::string& seed : target->seeds()) {
    as_file(fmt::format("corpus/seed-{}", number++), seed);
    // A seed that is refused would leave the fuzzer in the parser's first lines.
    target->run(seed);
  }
}

}  // namespace
}  // namespace wg::testing

extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  wg::testing::start_target();
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* bytes, size_t size) {
  try {
    wg::testing::target->run({reinterpret_cast<const char*>(bytes), size});
  } catch (const wg::InputError& error) {
    WG_ENSURE(!wg::find_invalid_utf8(error.what()), "a message is not UTF-8");
  }
  return 0;
}
