// Declaring a subcommand's flags. CLI11 parses, converts and checks them, and writes --help.
#pragma once

#include <charconv>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include <CLI/CLI.hpp>

#include <widegrad/apps/jobs/setting.h>
#include <widegrad/core/error.h>

namespace wg::cli {

CLI::Validator at_least(double least);
CLI::Validator between(double least, double most);
CLI::Validator one_of(const std::vector<std::string>& words);

/// What is wrong with `word` as a decimal T, if anything. CLI11 would read 010 as 8, and nan as a number.
template <class T>
std::string require_decimal(std::string& word) {
  T value{};
  const char* last = word.data() + word.size();
  const auto [end, error] = std::from_chars(word.data() + (word.starts_with('+') ? 1 : 0), last, value);
  if (error == std::errc::result_out_of_range) return word + " is out of range";
  if (error != std::errc() || end != last || !std::isfinite(value)) {
    return fmt::format("'{}' is not a {}", word,
                       std::is_floating_point_v<T> ? "finite number; write it like 0.001 or 1e-3"
                       : std::is_signed_v<T>       ? "whole number; write it in plain digits, like 1000"
                                                   : "whole number from 0 up");
  }
  if constexpr (std::is_integral_v<T>) {
    word = fmt::to_string(value);
  } else if (static_cast<T>(std::strtold(word.c_str(), nullptr)) != value) {
    word = fmt::format("{:.25g}", value);  // CLI11 rounds twice, by way of long double
  }
  return "";
}

/// What a flag's words are converted to: T, or what an optional or a vector holds.
template <class T>
T element_of(const T&);
template <class T>
T element_of(const std::optional<T>&);
template <class T>
T element_of(const std::vector<T>&);

class Flags {
 public:
  /// `words` is the whole command line, without the program's name.
  Flags(CLI::App& command, std::vector<std::string> words) : command_(command), words_(std::move(words)) {}

  /// `usage` is a name and a placeholder, as in "--steps N" or "--data PATH...", or just the name of a switch
  /// or of a positional argument. `value` keeps what it holds unless the flag is given, and --help shows
  /// that.
  template <class T>
  CLI::Option* add(std::string_view usage, T& value, std::string help, const CLI::Validator& check = {}) {
    using Element = decltype(element_of(value));
    const std::string name(usage.substr(0, usage.find_first_of(" .")));
    if constexpr (std::is_same_v<T, bool>) {
      return command_.add_flag(name, value, help)->take_last()->group(group_);
    } else {
      if constexpr (std::is_arithmetic_v<T> || std::is_same_v<T, std::string>) {
        if (const std::string shown = fmt::to_string(value); !shown.empty())
          help += " (default: " + shown + ")";
      }
      CLI::Option* option = command_.add_option(name, value, help);
      if (!option->get_positional()) option->group(group_);
      if constexpr (std::is_arithmetic_v<Element>)
        return finish(option, usage, {require_decimal<Element>, ""}, check);
      const auto require_path = [](const std::string& word) {
        return word.empty() && std::is_same_v<Element, std::filesystem::path> ? "the path is empty" : "";
      };
      return finish(option, usage, {require_path, ""}, check);
    }
  }

  /// The same for a value that knows whether it was given.
  template <class T>
  CLI::Option* add(std::string_view usage, train::Setting<T>& setting, std::string help,
                   const CLI::Validator& check = {}) {
    return add_converted(usage, *setting, std::move(help), check,
                         [&setting](const T& value) { setting = value; });
  }

  /// A flag whose value goes to `take`, if it is given. --help shows `usual`.
  template <class T, class Take>
  CLI::Option* add_converted(std::string_view usage, T usual, std::string help, const CLI::Validator& check,
                             Take take) {
    const auto value = std::make_shared<T>(std::move(usual));
    CLI::Option* option = add(usage, *value, std::move(help), check);
    after_parsing_.emplace_back([=] {
      if (option->count() > 0) take(*value);
    });
    return option;
  }

  /// The heading under which --help lists the flags that are added from here on.
  void group(std::string heading) { group_ = std::move(heading); }

  /// A switch that may be followed by a word, as in "--recompute [LEVEL]". `set` gets that word, or `alone`.
  void add_switch(std::string_view usage, const std::string& alone, std::string help,
                  const std::function<void(const std::string&)>& set);

  /// Adds --config FILE, a TOML file whose keys are the other flags' names.
  void add_config() {
    add("--config FILE", config_, "The same settings as TOML, such as seq-len = 256. Flags win over it");
  }
  /// Fills in the values. Throws CLI::Success where the words ask for help, which ends with `examples`.
  void parse(const std::vector<std::string_view>& examples);

 private:
  CLI::Option* finish(CLI::Option* option, std::string_view usage, const CLI::Validator& form,
                      const CLI::Validator& check);

  void read_config(const std::filesystem::path& file);

  CLI::App& command_;
  std::optional<std::filesystem::path> config_;
  std::vector<std::string> words_;
  std::string group_ = "Options";
  std::vector<std::function<void()>> after_parsing_;
};

/// " Did you mean X?" for the candidate that `word` most resembles, or nothing if none is close.
std::string suggestion(std::string_view word, const std::vector<std::string>& candidates);

/// The flags of `command`, or for the program its subcommands too.
std::vector<std::string> known_words(const CLI::App& command);

}  // namespace wg::cli
