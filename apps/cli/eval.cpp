// widegrad eval
#include <cmath>

#include <widegrad/apps/cli/command.h>
#include <widegrad/apps/cli/job_flags.h>
#include <widegrad/apps/jobs/open_job.h>
#include <widegrad/core/format.h>
#include <widegrad/core/text.h>

namespace wg::cli {
namespace {

void print_score(const train::Score& score, bool json) {
  const double perplexity = std::exp(score.loss);
  Json::Members members = {{"loss", score.loss}, {"perplexity", perplexity}, {"tokens", score.targets}};
  std::string text = fmt::format("loss {:.4f}, perplexity {:.3f}, over {}\n", score.loss, perplexity,
                                 format_count(score.targets, "token"));
  if (const auto& pairs = score.pairs) {
    members[1] = {"pairs", *pairs};
    text = fmt::format("DPO loss {:.4f}, over {}\n", score.loss, format_count(*pairs, "pair"));
  }
  if (const auto& choices = score.choices) {
    members.insert(members.end(), {{"accuracy", choices->accuracy},
                                   {"accuracy_norm", choices->accuracy_norm},
                                   {"questions", choices->questions}});
    text.insert(0, fmt::format("accuracy {:.4f}, accuracy_norm {:.4f}, over {}\n", choices->accuracy,
                               choices->accuracy_norm, format_count(choices->questions, "question")));
  } else {
    members.emplace_back("tokens_left_out", score.tokens_left_out);
  }
  for (const auto& [name, value] : score.named) {
    if (std::ranges::count(members, name, &Json::Members::value_type::first) > 0) continue;
    members.emplace_back(name, value);
    text += fmt::format("{} {:.4f}\n", printable(name), value);
  }
  if (const auto& matches = score.matches) {
    members.insert(members.end(), {{"exact_match", matches->exact_match}, {"answers", matches->answers}});
    text += fmt::format("exact_match {:.4f}, over {}\n", matches->exact_match,
                        format_count(matches->answers, "answer"));
  }
  json ? print_json(members) : print(text);
}

}  // namespace

int run_eval(Flags& flags) {
  JobFlags shared(flags);
  train::Job& job = shared.job;
  train::Paths paths;
  train::EvaluateChoice choice;
  bool json = false;
  shared.add_trained_model();
  shared.add_set();
  flags
      .add("--data PATH...", paths,
           "Text, records, token files, multiple-choice questions, or folders of them")
      ->required();
  shared.add_packing();
  shared.add_objective();
  flags.add("--generate", choice.generate,
            "Also draw each record's last answer greedily, and add exact_match");
  flags.add("--tokens N", choice.max_tokens,
            "The most tokens of such an answer (default: 256, or the longest that is expected)", at_least(1));
  flags.add_config();
  shared.add_seq_len("Tokens per window (default: the run's, or the context up to 1024)");
  shared.add_tokenizer();
  shared.add_weights_precision("the run's, else fp32");
  flags.add("--micro-batch N", job.micro_batch, "Windows per forward pass (default: what fits)", at_least(1));
  shared.add_ranks();
  flags.add("--zero N", job.zero, "With 3, shard the weights over the ranks", between(1, 3));
  flags.add("--offload", job.offload, "With --zero 3, keep those shards in pinned host memory");
  flags.add("--json", json, "Print the result as JSON");
  shared.parse({"widegrad eval --model runs/book --data sequel.txt",
                "widegrad eval --model runs/chat --data test.jsonl --generate",
                "widegrad eval --model gpt2/ --data hellaswag_val.jsonl",
                "widegrad eval --model gpt2/ --data val.bin --seq-len 1024 --ranks 4 --json"});

  WG_REQUIRE(!job.offload || job.zero == 3, "--offload: eval has only weights, which take --zero 3");
  if (job.machine.starts_ranks()) {
    const train::OpenJob refused_once(job, train::OpenJob::Purpose::evaluate);
    return supervise(job.machine);
  }
  const train::Score score = job.evaluate(paths, choice);
  if (score.first_rank) print_score(score, json);
  return 0;
}

}  // namespace wg::cli
