// Gpt: the Decoder that a GptConfig describes.
#pragma once

#include <widegrad/nn/decoder.h>
#include <widegrad/nn/gpt_config.h>

namespace wg::nn {

using GptOptions = ModelOptions;

/// What a config makes of one block. Of `options`, it takes the dropout and the two factories.
BlockOptions block_options(const GptConfig& config, int64_t layer = 0, const ModelOptions& options = {});
/// What it makes of the whole, with those blocks.
DecoderOptions decoder_options(const GptConfig& config, const ModelOptions& options = {});

class Gpt : public Decoder {
 public:
  explicit Gpt(const GptConfig& config, const ModelOptions& options = {});

  /// Resolved.
  const GptConfig& config() const { return config_; }
  std::string details() const override { return describe(config_); }

 private:
  GptConfig config_;
};

}  // namespace wg::nn
