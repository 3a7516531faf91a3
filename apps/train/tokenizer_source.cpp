
#include <widegrad/apps/data/bpe.h>
#include <widegrad/apps/train/tokenizer_source.h>
#include <widegrad/core/file.h>
#include <widegrad/core/json.h>
#include <widegrad/nn/hugging_face.h>

namespace wg::train {

namespace fs = std::filesystem;

namespace {

/// A byte-level BPE with no merges, in which each byte's id is its value.
std::string byte_tokenizer_json() {
  Json::Members vocabulary;
  for (int byte = 0; byte < 256; ++byte) vocabulary.emplace_back(data::byte_spelling(byte), byte);
  const Json level = Json::object(
      {{"type", "ByteLevel"}, {"add_prefix_space", false}, {"trim_offsets", true}, {"use_regex", true}});
  const Json model =
      Json::object({{"type", "BPE"}, {"merges", Json::array({})}, {"vocab", Json::object(vocabulary)}});
  return Json::object({{"version", "1.0"},
                       {"added_tokens", Json::array({})},
                       {"normalizer", nullptr},
                       {"post_processor", nullptr},
                       {"pre_tokenizer", level},
                       {"decoder", level},
                       {"model", model}})
             .line() +
         "\n";
}

}  // namespace

data::Tokenizer load_tokenizer(const fs::path& path) {
  if (path == "bytes") return {};
  std::error_code ignored;
  return data::Tokenizer::load(fs::is_directory(path, ignored) ? nn::resolve_hf_folder(path) : path);
}

TokenizerSource TokenizerSource::open(const fs::path& path) {
  if (path == "bytes") return {};
  data::Tokenizer tokenizer = load_tokenizer(path);
  if (std::error_code ignored; fs::is_directory(path, ignored))
    return {std::move(tokenizer), nn::resolve_hf_folder(path)};
  WG_REQUIRE(path.filename() == "tokenizer.json",
             "{}: name the file tokenizer.json, so that it can go with the model", path.string());
  return {std::move(tokenizer), fs::absolute(path).parent_path()};
}

void TokenizerSource::save_in_run(const fs::path& run) const {
  const fs::path to = run / "tokenizer";
  if (std::error_code ignored; !folder.empty() && fs::equivalent(folder, to, ignored)) return;
  fs::remove_all(to);
  if (!tokenizer.is_bytes()) return nn::copy_hf_companions(folder, to);
  make_folder(to);
  const Json config = Json::object({{"tokenizer_class", "PreTrainedTokenizerFast"},
                                    {"clean_up_tokenization_spaces", false},
                                    {"model_input_names", std::vector{"input_ids", "attention_mask"}}});
  write_file(to / "tokenizer_config.json", config.line() + "\n");
  write_file(to / "tokenizer.json", byte_tokenizer_json());
}

}  // namespace wg::train
