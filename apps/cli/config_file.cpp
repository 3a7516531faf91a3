// --config: flags from a TOML file.
#include <algorithm>

#include <toml++/toml.h>

#include <widegrad/apps/cli/flags.h>
#include <widegrad/core/text.h>

namespace wg::cli {
namespace {

constexpr int64_t kMaxConfigBytes = 1 << 20;
/// Each dot of a key nests a table, and toml++ recurses over those without a limit.
constexpr int64_t kMaxConfigDots = 5000;

/// A value as it would be typed after its flag.
std::string config_word(const toml::node& node, const std::string& where) {
  if (const auto* text = node.as_string()) return text->get();
  if (const auto* number = node.as_integer()) return std::to_string(number->get());
  if (const auto* number = node.as_floating_point()) return fmt::format("{}", number->get());
  if (const auto* on = node.as_boolean()) return on->get() ? "true" : "false";
  refuse("{}: needs a number, true or false, text in quotes, or a list of those", where);
}

}  // namespace

/// Fills in the flags that the command line left out. CLI11's own reader takes only a part of TOML.
void Flags::read_config(const std::filesystem::path& file) {
  const std::string text = read_text(file, kMaxConfigBytes);
  WG_REQUIRE(std::ranges::count(text, '.') <= kMaxConfigDots,
             "--config {}: has more than {} dots; in place of that many files, name their folder",
             file.string(), kMaxConfigDots);
  toml::table table;
  try {
    table = toml::parse(text);
  } catch (const toml::parse_error& error) {
    refuse(
        "--config {}, line {}: {}. Write TOML, such as: steps = 100, model = \"tiny\", data = ['C:\\a.txt']",
        file.string(), error.source().begin.line, error.description());
  }
  std::vector<std::string> keys, seen;
  for (const std::string& name : known_words(command_)) {
    if (name != "--config" && name != "--help") keys.push_back(name.substr(2));
  }
  for (const auto& [spelling, node] : table) {
    const std::string where =
        fmt::format("--config {}, line {}: {}", file.string(), node.source().begin.line, spelling.str());
    std::string key(spelling.str());
    std::ranges::replace(key, '_', '-');
    WG_REQUIRE(!node.is_table(), "{}: sections are not used; put every key at the top level", where);
    WG_REQUIRE(std::ranges::count(keys, key) > 0,
               "{}: unknown key.{} Keys are the flags' names, as in --help", where, suggestion(key, keys));
    WG_REQUIRE(std::ranges::count(seen, key) == 0, "{}: is set twice, with '-' and with '_'; remove one",
               where);
    seen.push_back(key);

    CLI::Option& flag = *command_.get_option("--" + key);
    if (flag.count() > 0) continue;
    const toml::array* list = node.as_array();
    WG_REQUIRE(!list || (flag.get_expected_max() > 1 ? !list->empty() : list->size() == 1),
               "{}: needs one value{}", where, flag.get_expected_max() > 1 ? " or more" : "");
    for (size_t i = 0; i < (list ? list->size() : 1); ++i) {
      const std::string word = config_word(list ? (*list)[i] : node, where);
      // CLI11 would take a file's name in square brackets for a list.
      flag.add_result(
          flag.get_expected_max() > 1 && word.starts_with('[') && word.ends_with(']') ? "./" + word : word);
    }
    try {
      flag.run_callback();
    } catch (const CLI::ParseError& error) {
      refuse("{}: {}", where, error.what());
    }
  }
}

}  // namespace wg::cli
