#include <algorithm>

#include <widegrad/apps/cli/shared_flags.h>
#include <widegrad/apps/cli/subject_flags.h>

namespace wg::cli {

void SubjectFlags::declare(Flags& flags) {
  flags.add("--data PATH...", paths, "Text, records or token files; the last tenth of each is held out")
      ->required();
  flags.add("--mix W...", mix, kMixHelp);
  reading.declare(flags);
  packing.declare(flags);
  flags.add("--model PRESET|DIR", model, "One of train's presets, a Hugging Face folder or a run");
  adapter.declare(flags);
  flags.add("--tokenizer DIR", tokenizer, kTokenizerHelp);
}

Subject SubjectFlags::open(std::optional<int64_t> seq_len) {
  train::ModelSource source = train::ModelSource::open(model);
  adapter.apply(source);
  train::TokenizerSource tokens = source.tokenizer(tokenizer);
  warn_of_wrong_tokenizer(source, tokens);
  reading.set_up_chat(source, tokens);
  const int64_t length = fit_seq_len(source, seq_len);
  nn::ModelSpec& spec = source.spec;
  if (source.is_preset())
    spec = spec.with("vocab_size", std::max(spec.vocab_size(), tokens.tokenizer.vocab_size()));
  data::Sources sources(paths, {}, {length, spec.vocab_size(), tokens.tokenizer},
                        {.mix = mix,
                         .reading = reading.options(),
                         .packing = packing.packing(),
                         .shares_rows = spec.outline()->supports_documents()});
  sources.log();
  return {std::move(source), length, std::move(sources)};
}

}  // namespace wg::cli
