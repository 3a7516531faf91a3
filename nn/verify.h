// Checks what a model claims, by running it on a few tokens in ways that have to agree.
//
//   const nn::Verification result = nn::verify(spec);
//   if (!result) std::cerr << to_string(result);
#pragma once

#include <widegrad/nn/architecture.h>
#include <widegrad/nn/lora.h>

namespace wg::nn {

enum class Claim : uint8_t {
  cache,        ///< A KV cache changes no result, also after a cut and with an adapter.
  documents,    ///< Packed documents get the results that they get alone.
  adapter,      ///< An adapter does what merging it does.
  recompute,    ///< Recomputing changes no gradient.
  micro_batch,  ///< Two micro-batches give the loss, the gradients and the buffers of one.
  gradients,    ///< Every parameter gets a gradient.
  width,        ///< No gradient is rounded to 16 bits.
};

struct VerifyOptions {
  Device device = {};
  std::vector<Claim> claims = {};    ///< Empty for all.
  bool with_adapter = true;          ///< The cache is also checked with one.
  std::vector<LoraSite> sites = {};  ///< Where the adapter goes. Empty for everywhere.
};

struct Verification {
  enum class Status : uint8_t {
    passed,
    skipped,    ///< The model claims nothing of the kind.
    unchecked,  ///< The check cannot be run on it.
    failed,
  };
  struct Check {
    Claim claim;
    Status status = Status::passed;
    std::string layer = {};  ///< The dotted name of the block, parameter or buffer at fault, if there is one.
    std::string text = {};   ///< What is wrong and how to mend it, or what was left out.
  };

  std::vector<Check> checks;

  /// Whether none failed.
  explicit operator bool() const;
};

/// `build` makes the model, and is called for each check. The model gets random weights, since a new one's
/// zeros would hide faults. Its blocks share them, so that all of it takes the memory of one block and the
/// embeddings.
Verification verify(const std::function<std::unique_ptr<LanguageModel>()>& build,
                    const VerifyOptions& options = {});
Verification verify(const ModelSpec& spec, const VerifyOptions& options = {});

std::string to_string(Claim claim);
/// A line for each check.
std::string to_string(const Verification& verification);
std::string to_json(const Verification& verification);

}  // namespace wg::nn
