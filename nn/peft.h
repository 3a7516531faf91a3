// LoRA in the terms of Hugging Face's PEFT: its names for a model's projections, and its adapter folders.
#pragma once

#include <filesystem>

#include <widegrad/nn/architecture.h>
#include <widegrad/nn/lora.h>

namespace wg::nn {

inline constexpr const char* kPeftConfig = "adapter_config.json";
inline constexpr const char* kPeftWeights = "adapter_model.safetensors";

/// One site for each module of transformers' model: "model.layers.0.self_attn.q_proj" is a third of a packed
/// projection, and GPT-2's "c_attn" a whole one. A model that transformers lacks keeps its own names.
std::vector<LoraSite> peft_sites(const ModelSpec& spec);

struct PeftFolder {
  Adapter adapter;
  int64_t vocab_size = 0;  ///< The model's, or that of a larger embedding in the adapter.
  std::string base;        ///< PeftOptions::base, if Widegrad wrote the folder.
};

/// Reads an adapter for this model. A setting that changes the mathematics is honoured or refused by name,
/// and so is a missing, unknown or misshapen tensor.
PeftFolder read_peft_folder(const std::filesystem::path& folder, const ModelSpec& spec);

struct PeftOptions {
  DType dtype = DType::fp32;
  std::string base_name = {};  ///< Where PEFT looks for the base model.
  std::string base = {};       ///< Any text that identifies the base's weights.
  /// More files to write, such as the tokenizer's: names with contents.
  std::map<std::string, std::string> files = {};
  // As in ExportOptions.
  std::string origin = {};
  bool overwrite = false;
};

/// Writes a folder that PEFT loads. It replaces the files of an earlier export as `options` allow, and no
/// others.
void write_peft_folder(const Adapter& adapter, const ModelSpec& spec, const std::filesystem::path& folder,
                       const PeftOptions& options = {});

}  // namespace wg::nn
