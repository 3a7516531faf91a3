#include <algorithm>
#include <cctype>

#include <widegrad/core/safetensors.h>
#include <widegrad/nn/export_folder.h>

namespace wg::nn::detail {
namespace {

/// How to get the one file that a name with this extension promises. Null if it promises none.
const char* way_to_single_file(std::string extension) {
  for (char& c : extension) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  const auto is = [&](std::initializer_list<std::string_view> all) {
    return std::ranges::count(all, extension) > 0;
  };
  if (is({".gguf", ".ggml"}))
    return "convert that with llama.cpp's convert_hf_to_gguf.py, or convert_lora_to_gguf.py";
  if (is({".safetensors"})) return "take the .safetensors file from it";
  if (is({".onnx"})) return "convert that with `optimum-cli export onnx`";
  if (is({".zip", ".tar", ".gz", ".tgz", ".xz", ".zst", ".7z"})) return "pack that";
  if (is({".bin", ".pt", ".pth", ".ckpt", ".pkl", ".h5", ".keras", ".npz", ".msgpack", ".tflite"}))
    return "load that in Python with from_pretrained(), to save it in another format";
  return nullptr;
}

}  // namespace

std::optional<std::string> export_origin(const std::filesystem::path& weights) {
  try {
    const Metadata metadata = SafetensorsReader(weights).metadata();
    if (metadata.contains(kExportOriginKey)) return metadata.at(kExportOriginKey);
  } catch (const InputError&) {
    // Unreadable weights are not known to be an export's.
  }
  return {};
}

void require_export_folder(const std::filesystem::path& folder) {
  std::error_code ignored;
  const char* const way = way_to_single_file(folder.extension());
  WG_REQUIRE(way == nullptr || is_directory(folder, ignored),
             "{} names a single file, and an export is a folder with safetensors; export to a folder such as "
             "{}, and {}",
             folder.string(), (folder.parent_path() / folder.stem()).string(), way);
  const std::filesystem::path pin = folder / kLoraBaseFile;
  WG_REQUIRE(!is_being_written(pin),
             "{} is the base of a LoRA run that is starting; export to another folder", folder.string());
  WG_REQUIRE(!path_exists(pin),
             "{} is the base of a LoRA run, or a run's companion, and is needed as it is; export to another "
             "folder, or delete {} once no run or adapter needs these weights",
             folder.string(), pin.string());
}

}  // namespace wg::nn::detail
