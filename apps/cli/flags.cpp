#include <algorithm>
#include <cmath>
#include <numeric>

#include <fmt/ranges.h>

#include <widegrad/apps/cli/flags.h>

namespace wg::cli {
namespace {

/// `check` with a message that says what to write.
CLI::Validator reworded(const CLI::Validator& check, const std::string& needs,
                        const std::vector<std::string>& words = {}) {
  return {[=](std::string& word) {
            return check(word).empty()
                       ? ""
                       : fmt::format("must be {}, got '{}'.{}", needs, word, suggestion(word, words));
          },
          words.empty() ? "" : "One of: " + fmt::to_string(fmt::join(words, ", "))};
}

size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), size_t{0});
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j <= b.size(); ++j) {
      const size_t replace = diagonal + (letter == b[j - 1] ? 0 : 1);
      diagonal = row[j];
      row[j] = std::min({replace, row[j] + 1, row[j - 1] + 1});
    }
  }
  return row.back();
}

std::string bare_name(std::string_view word) {
  std::string name(word.substr(std::min(word.find_first_not_of('-'), word.size())));
  std::ranges::replace(name, '_', '-');
  return name;
}

/// Low for another trainer's name for it, then for a slip, then for a name with more words. SIZE_MAX for
/// none.
size_t remoteness(const std::string& typed, const std::string& name) {
  constexpr std::pair<std::string_view, std::string_view> kOtherNames[] = {
      {"learning-rate", "lr"},
      {"output", "out"},
      {"output-dir", "out"},
      {"dataset", "data"},
      {"max-length", "seq-len"},
      {"max-seq-length", "seq-len"},
      {"block-size", "seq-len"},
      {"context-length", "seq-len"},
      {"max-iters", "steps"},
      {"lora-r", "lora-rank"},
      {"max-grad-norm", "clip"},
      {"max-new-tokens", "tokens"},
      {"gradient-accumulation-steps", "micro-batch"},
      {"gradient-checkpointing", "recompute"},
      {"save-steps", "save-every"},
      {"eval-steps", "val-every"},
      {"logging-steps", "log-every"},
      {"resume", "out"}};
  if (std::ranges::count(kOtherNames, std::pair<std::string_view, std::string_view>(typed, name)) > 0)
    return 0;
  constexpr size_t kSlips = 3;
  if (const size_t distance = edit_distance(typed, name); distance < std::min(kSlips, name.size()))
    return distance + 1;
  // The first of its words counts most, as in warmup-steps, and then the longest name.
  const size_t at = ("-" + typed + "-").find("-" + name + "-");
  return at == std::string::npos ? SIZE_MAX : (at + 1) * 100 - name.size();
}

/// CLI11 would take the next flag for the value, as when a shell variable is empty.
void require_values(const CLI::App& command, const std::vector<std::string>& words) {
  const auto flag = [&](const std::string& word) {
    return word.starts_with("--") && word != "--help"
               ? command.get_option_no_throw(word.substr(0, word.find('=')))
               : nullptr;
  };
  for (size_t i = 0; i + 1 < words.size(); ++i) {
    const CLI::Option* option = words[i].find('=') >= words[i].size() - 1 ? flag(words[i]) : nullptr;
    WG_REQUIRE(!option || option->get_expected_min() == 0 || !flag(words[i + 1]),
               "{0} needs a value, and is followed by the flag {1}. If that is the value, write {0}={1}",
               option->get_name(), words[i + 1]);
  }
}

}  // namespace

std::string suggestion(std::string_view word, const std::vector<std::string>& candidates) {
  const std::string typed = bare_name(word);
  std::string best;
  size_t nearest = SIZE_MAX;
  for (const std::string& candidate : candidates) {
    const size_t distance = remoteness(typed, bare_name(candidate));
    if (distance >= nearest) continue;
    nearest = distance;
    best = fmt::format(" Did you mean {}?", candidate);
  }
  return best;
}

std::vector<std::string> known_words(const CLI::App& command) {
  std::vector<std::string> words;
  for (const CLI::Option* option : command.get_options()) words.push_back(option->get_name());
  for (const CLI::App* below : command.get_subcommands({})) words.push_back(below->get_name());
  return words;
}

CLI::Validator at_least(double least) {
  return reworded(CLI::Range(least, HUGE_VAL), fmt::format("at least {}", least));
}

CLI::Validator between(double least, double most) {
  return reworded(CLI::Range(least, most), fmt::format("at least {} and at most {}", least, most));
}

CLI::Validator one_of(const std::vector<std::string>& words) {
  return reworded(CLI::IsMember(words), fmt::format("one of {}", fmt::join(words, ", ")), words);
}

CLI::Option* Flags::finish(CLI::Option* option, std::string_view usage, const CLI::Validator& form,
                           const CLI::Validator& check) {
  // CLI11 lets `--` end the subcommand unless a positional argument is still unfilled, as this one stays.
  if (usage.ends_with("...") && option->get_positional() && std::ranges::count(words_, "--") > 0)
    command_.add_option("more")->group("");
  if (!check.get_description().empty())
    option->description(option->get_description() + ". " + check.get_description());
  // The last value wins, and no other is checked, so that a script can override a flag by adding it again.
  const int checked = usage.ends_with("...") ? -1 : 0;
  if (checked == 0) option->take_last();
  option->transform(form.application_index(checked))->check(check.application_index(checked));
  return option->option_text(std::string(option->get_positional() ? " " : usage.substr(usage.find(' ') + 1)));
}

void Flags::add_switch(std::string_view usage, const std::string& alone, std::string help,
                       const std::function<void(const std::string&)>& set) {
  const size_t space = usage.find(' ');
  command_.add_option_function<std::string>(std::string(usage.substr(0, space)), set, std::move(help))
      ->expected(0, 1)
      ->default_str(alone)
      ->take_last()
      ->group(group_)
      ->option_text(std::string(usage.substr(space + 1)));
}

void Flags::parse(const std::vector<std::string_view>& examples) {
  CLI::App& program = command_.get_parent() != nullptr ? *command_.get_parent() : command_;
  // Another program may have these commands, so its name goes in place of ours.
  std::string footer = "Examples:";
  for (const std::string_view example : examples)
    footer +=
        "\n  " + CLI::detail::find_and_replace(std::string(example), "widegrad ", program.get_name() + " ");
  command_.footer(footer);
  // A required flag may yet come from the config file.
  const std::vector<CLI::Option*> required = command_.get_options(std::mem_fn(&CLI::Option::get_required));
  for (CLI::Option* option : required)
    option->description(option->get_description() + " (required)")->required(option->get_positional());
  const std::string usage = program.get_name() + (&program == &command_ ? "" : " " + command_.get_name());
  require_values(command_, words_);
  try {
    program.parse(std::vector(words_.rbegin(), words_.rend()));
    if (config_) read_config(*config_);
    for (const CLI::Option* option : required) {
      if (option->count() == 0) throw CLI::RequiredError(option->get_name());
    }
  } catch (const CLI::Success&) {
    if (&program != &command_ || words_[0].starts_with('-')) throw;
  } catch (const CLI::ParseError& error) {
    const std::string cause = error.what();
    if (program.remaining_size(true) == 0)
      refuse("{}{} See {} --help", cause, cause.ends_with('.') || cause.ends_with('?') ? "" : ".", usage);
  }
  for (const std::string& extra : program.remaining(true)) {
    const std::string hint = suggestion(extra.substr(0, extra.find('=')), known_words(command_));
    WG_REQUIRE(extra == "--", "{} does not expect '{}'.{} See {} --help", usage, extra,
               hint.empty() && !extra.starts_with('-') && &program != &command_
                   ? " Quote a value that has spaces."
                   : hint,
               usage);
  }
  for (const std::function<void()>& take : after_parsing_) take();
}

}  // namespace wg::cli
