#include <algorithm>

#include <widegrad/apps/text/space_marks.h>
#include <widegrad/apps/text/tokenizer_settings.h>
#include <widegrad/core/text.h>

namespace wg::data {
namespace {

void require_space_mark(const Json& value) {
  if (value.as<std::string>() != kSpaceMark)
    value.reject(fmt::format("is {}; only \"{}\" is supported", excerpt(value.dump()), kSpaceMark));
}

bool matches_a_space(const Json& step) { return step["pattern"].get<std::string>("String", "") == " "; }

}  // namespace

std::string mark_spaces(std::string_view text) {
  std::string marked;
  marked.reserve(text.size() + text.size() / 2);
  for (const char byte : text) byte == ' ' ? marked += kSpaceMark : marked += byte;
  return marked;
}

bool SpaceMarks::are_used(const Json& root) {
  const auto has = [](const std::vector<Json>& steps, std::string_view type) {
    return std::ranges::any_of(steps, [&](const Json& step) { return is_step(step, type); });
  };
  const std::vector<Json> steps = pre_tokenizer_steps(root);
  return !has(steps, "ByteLevel") && (has(steps, "Metaspace") || has(normalizer_steps(root), "Replace"));
}

SpaceMarks::SpaceMarks(const Json& root) {
  for (const Json& step : normalizer_steps(root)) {
    if (is_step(step, "Prepend") && !prepends_) {
      require_space_mark(step["prepend"]);
      prepends_ = true;
    } else if (is_step(step, "Replace") && matches_a_space(step)) {
      require_space_mark(step["content"]);
      replaces_ = true;
    } else {
      step.reject(
          fmt::format("is {}; SentencePiece-style BPE is supported with one Prepend and a Replace of spaces",
                      excerpt(step.dump())));
    }
  }
  const std::vector<Json> steps = pre_tokenizer_steps(root);
  for (const Json& step : steps) {
    if (is_step(step, "Metaspace") && steps.size() == 1) {
      read_metaspace(step);
    } else if (!(is_step(step, "Split") && replaces_ && matches_a_space(step) &&
                 !step.get<bool>("invert", false))) {
      // Gemma has such a Split, which finds no space left.
      step.reject(fmt::format("is {}; SentencePiece-style BPE is supported with a Metaspace step alone",
                              excerpt(step.dump())));
    }
  }
}

void SpaceMarks::read_metaspace(const Json& step) {
  require_space_mark(step["replacement"]);
  splits_ = step.get<bool>("split", true);
  const auto scheme =
      step.get<std::string>("prepend_scheme", step.get<bool>("add_prefix_space", true) ? "always" : "never");
  if (scheme != "never" && !step.get<bool>("add_prefix_space", true))
    step["add_prefix_space"].reject("is false, which disagrees with prepend_scheme");
  if (scheme != "never" && scheme != "first" && scheme != "always")
    step["prepend_scheme"].reject("must be first, always or never");
  scheme_ = scheme == "never" ? Scheme::never : scheme == "first" ? Scheme::first : Scheme::always;
}

std::string SpaceMarks::normalize(std::string_view piece, bool continues) const {
  std::string normal = replaces_ ? mark_spaces(piece) : std::string(piece);
  if (prepends_ && !continues) normal.insert(0, kSpaceMark);
  return normal;
}

void SpaceMarks::split(std::string_view piece, std::optional<Place> place,
                       const std::function<void(std::string_view)>& emit) const {
  std::string marked = mark_spaces(piece);
  const bool wanted = place == Place::start ? scheme_ != Scheme::never : !place && scheme_ == Scheme::always;
  if (wanted && !marked.starts_with(kSpaceMark)) marked.insert(0, kSpaceMark);
  for (std::string_view rest = marked; !rest.empty();) {
    const std::string_view word = rest.substr(0, splits_ ? rest.find(kSpaceMark, 1) : rest.size());
    emit(word);
    rest.remove_prefix(word.size());
  }
}

}  // namespace wg::data
