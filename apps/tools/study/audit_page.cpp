#include <algorithm>
#include <array>
#include <cmath>
#include <map>

#include <fmt/ranges.h>

#include <widegrad/apps/tools/report/html.h>
#include <widegrad/apps/tools/study/audit_page.h>
#include <widegrad/apps/tools/study/parameter_place.h>
#include <widegrad/core/format.h>
#include <widegrad/core/json.h>

namespace wg::study {
namespace {

using train::Audit;
using train::ParameterAudit;

constexpr const char* kAuditTitle = "Gradient audit";

/// From here on, the cosine with the true gradient may be below 0.87.
constexpr double kAlarmingError = 0.5;

/// Shaded on a log scale, from 0.001 to 1.
report::Cell error_cell(double error) {
  return {fmt::format("{:.1e}", error), std::isfinite(error) ? 1 + std::log10(error) / 3 : 1,
          !(error < kAlarmingError)};
}

report::Cell percent_cell(double error) {
  report::Cell cell = error_cell(error);
  cell.text = error < 0.995 ? fmt::format("{:.2g}%", 100 * error) : fmt::format("{:.0f}%", 100 * error);
  return cell;
}

struct NamedSource {
  const char *key, *label;
  double error;
  const char* remedy;
};

std::vector<NamedSource> named_sources(const Audit& audit) {
  const train::ErrorSources& s = audit.sources;
  const bool fp8 = audit.options.recipe.products == optim::Products::fp8;
  return {
      {"weights", "weights", s.weights, "--group PATTERN:param-dtype=fp32 keeps trained ones unrounded"},
      {"residual", "residual stream", s.residual, "--residual-dtype fp32 removes that"},
      {"activations", "other activations", s.activations,
       fp8 ? "fp8 products are part of that" : "only fp32 removes that"},
      {"logits", "logits", s.logits, "a group that gives the head's weight param-dtype=fp32 removes that"},
      {"micro_batches", "sum over micro-batches", s.micro_batches, "--grad-dtype fp32 removes that"}};
}

report::Table source_table(const Audit& audit) {
  report::Table table = {{{"rounded"}, {"error"}, {"share"}}};
  double squares = 0;
  for (const NamedSource& source : named_sources(audit)) squares += source.error * source.error;
  for (const NamedSource& source : named_sources(audit)) {
    table.push_back({{source.label},
                     {fmt::format("{:.1e}", source.error)},
                     report::share_cell(squares > 0 ? source.error * source.error / squares : 0, false)});
  }
  return table;
}

std::string largest_source(const Audit& audit) {
  const NamedSource most = std::ranges::max(named_sources(audit), {}, &NamedSource::error);
  return most.error > 0 ? fmt::format("The largest share comes from the {}; {}.", most.label, most.remedy)
                        : "Nothing is rounded.";
}

report::Table parameter_table(const Audit& audit) {
  report::Table table = {{{"parameter"},
                          {"dtype"},
                          {"grad"},
                          {"error"},
                          {"cosine"},
                          {"underflow"},
                          {"overflow"},
                          {"lost updates"},
                          {"without master"}}};
  for (const ParameterAudit& p : audit.parameters) {
    table.push_back(
        {{p.name},
         {to_string(p.dtype)},
         {to_string(p.grad_dtype)},
         error_cell(p.error),
         {fmt::format("{:.5f}", p.cosine)},
         report::share_cell(p.underflow, p.underflow > 0.05),
         report::share_cell(p.overflow),
         report::share_cell(p.lost_updates, p.lost_updates > 0.1 &&
                                                audit.options.recipe.rounding == optim::Rounding::nearest),
         report::share_cell(p.lost_without_master, false)});
  }
  return table;
}

/// A row for each block and a column for each of its parameters, or one row for the parameters outside them.
std::string error_map(const Audit& audit, bool of_blocks) {
  std::map<std::string, size_t> blocks, parts;
  report::Table table = {{{of_blocks ? "block" : ""}}};
  for (const ParameterAudit& p : audit.parameters) {
    const ParameterPlace place(p.name);
    if (place.block.empty() == of_blocks) continue;
    const size_t row = blocks.emplace(place.block, blocks.size() + 1).first->second,
                 column = parts.emplace(place.part, parts.size() + 1).first->second;
    table.resize(1 + blocks.size());
    for (std::vector<report::Cell>& each : table) each.resize(1 + parts.size());
    table[row][0].text = of_blocks ? place.block.substr(place.block.rfind('.') + 1) : "other";
    // With spaces, a name breaks between its words.
    std::ranges::replace_if(
        table[0][column].text = place.part, [](char c) { return c == '.' || c == '_'; }, ' ');
    table[row][column] = percent_cell(p.error);
  }
  return blocks.empty() ? "" : report::to_map_html(table);
}

/// The parameter whose gradient is narrowed on its way, or else the one with the largest error.
const ParameterAudit& most_telling(const Audit& audit) {
  return *std::ranges::max_element(audit.parameters, {}, [](const ParameterAudit& p) {
    return std::pair(!p.path.narrowings.empty(), std::isnan(p.error) ? INFINITY : p.error);
  });
}

/// Boxes from the loss on the left to the parameter's gradient on the right.
std::string path_drawing(const ParameterAudit& parameter) {
  constexpr size_t kNearest = 4;
  constexpr int kBox = 170, kGap = 70;
  std::vector<PathStep> steps = parameter.path.steps;
  if (steps.size() > kNearest + 2) {
    steps[kNearest] = {
        format_count(std::ssize(steps) + parameter.path.left_out - int64_t{kNearest} - 1, "more op"),
        steps.end()[-2].dtype};
    steps.erase(steps.begin() + kNearest + 1, steps.end() - 1);
  }
  steps.insert(steps.begin(), {".grad", parameter.grad_dtype});
  std::ranges::reverse(steps);
  std::string svg = fmt::format(
      R"(<svg viewBox="0 0 {} 90" style="max-width: {}px" role="img" font-size="14" text-anchor="middle">)",
      steps.size() * (kBox + kGap) - kGap + 4, steps.size() * (kBox + kGap));
  for (size_t i = 0; i < steps.size(); ++i) {
    const PathStep& step = steps[i];
    const auto x = static_cast<int>(2 + i * (kBox + kGap));
    const char* colour = step.narrows ? "#d9480f" : step.dtype == DType::fp32 ? "#1864ab" : "#566074";
    svg += fmt::format(R"(<rect x="{}" y="24" width="{}" height="42" rx="8" fill="{}" stroke="#566074"/>)"
                       R"(<text x="{}" y="50">{}</text>)",
                       x, kBox, step.narrows ? "#ffe8cc" : "#f5f6f8", x + kBox / 2, report::escape(step.op));
    if (i == 0) continue;
    svg += fmt::format(R"(<path d="M{} 45h{}m-8 -6l8 6l-8 6" fill="none" stroke="{}" stroke-width="{}"/>)"
                       R"(<text x="{}" y="34" fill="{}" font-weight="600">{}</text>)",
                       x - kGap, kGap - 2, colour, size_of(step.dtype), x - kGap / 2, colour, step.dtype);
  }
  return svg + "</svg>";
}

std::string names_of(const train::AuditFinding& finding) {
  const std::vector<std::string>& names = finding.parameters;
  const auto shown = std::min<int64_t>(std::ssize(names), 3), rest = std::ssize(names) - shown;
  return fmt::format("{}{}", fmt::join(names.begin(), names.begin() + shown, ", "),
                     rest > 0 ? fmt::format(" and {} more", rest) : "");
}

std::string audit_summary(const Audit& audit) {
  const ParameterAudit& furthest = *std::ranges::max_element(audit.parameters, {}, &ParameterAudit::error);
  return fmt::format(
      "Under {}, all gradients together are {:.2g} from fp32's, and that of {} is furthest, at {:.2g}. The "
      "loss is {:.5f}, and {:.5f} in fp32.{}",
      audit.options.recipe, audit.error, furthest.name, furthest.error, audit.loss, audit.fp32_loss,
      audit.loss_scale > 1 ? fmt::format(" The loss scale is {:g}.", audit.loss_scale) : "");
}

constexpr const char* kNoFindings =
    "Nothing to mend: no gradient is narrowed on its way, overflows or underflows, "
    "and rounding keeps the updates.";

}  // namespace

std::string to_text(const Audit& audit) {
  std::string text =
      fmt::format("{}\n{}\n{}\n{}\n", report::to_text(parameter_table(audit)),
                  report::to_text(source_table(audit)), audit_summary(audit), largest_source(audit));
  for (const train::AuditFinding& finding : audit.findings)
    text += fmt::format("\n{}:\n  {}\n", names_of(finding), finding.text);
  return audit.findings.empty() ? text + kNoFindings + "\n" : text;
}

std::string to_json(const Audit& audit) {
  constexpr std::array kKinds = {"narrow_op",    "narrow_gradient", "overflow",    "underflow",
                                 "lost_updates", "unseen_ops",      "no_gradient", "not_in_fp8"};
  Json::Members parameters;
  for (const ParameterAudit& p : audit.parameters) {
    std::vector<Json> narrowed;
    narrowed.reserve(p.path.narrowings.size());
    for (const PathStep& step : p.path.narrowings)
      narrowed.push_back(Json::object({{"op", step.op}, {"dtype", to_string(step.dtype)}}));
    parameters.emplace_back(p.name, Json::object({{"dtype", to_string(p.dtype)},
                                                  {"grad_dtype", to_string(p.grad_dtype)},
                                                  {"error", p.error},
                                                  {"cosine", p.cosine},
                                                  {"underflow", p.underflow},
                                                  {"overflow", p.overflow},
                                                  {"lost_updates", p.lost_updates},
                                                  {"lost_without_master", p.lost_without_master},
                                                  {"narrowed_at", narrowed}}));
  }
  Json::Members sources;
  for (const NamedSource& source : named_sources(audit)) sources.emplace_back(source.key, source.error);
  std::vector<Json> findings;
  findings.reserve(audit.findings.size());
  for (const auto& [kind, text, names] : audit.findings) {
    findings.push_back(Json::object({{"kind", kKinds.at(static_cast<size_t>(kind))},
                                     {"text", text},
                                     {"parameters", std::vector<Json>(names.begin(), names.end())}}));
  }
  return Json::object({{"precision", to_string(audit.options.recipe)},
                       {"loss", audit.loss},
                       {"fp32_loss", audit.fp32_loss},
                       {"error", audit.error},
                       {"sources", Json::object(sources)},
                       {"loss_scale", audit.loss_scale},
                       {"lr", audit.options.lr},
                       {"parameters", Json::object(parameters)},
                       {"findings", findings}})
             .line() +
         "\n";
}

bool is_audit_page(std::string_view text) { return report::is_page(text, kAuditTitle); }

std::string to_html(const Audit& audit, std::string_view subject) {
  using report::card, report::escape;
  std::string findings = audit.findings.empty() ? fmt::format("<p>{}</p>", kNoFindings) : "";
  for (const train::AuditFinding& finding : audit.findings)
    findings += fmt::format("<b>{}</b><p>{}</p>\n", escape(names_of(finding)), escape(finding.text));
  const ParameterAudit& drawn = most_telling(audit);
  return report::page(
      kAuditTitle, subject,
      card("Findings", audit_summary(audit), findings) +
          card("Where the error comes from", largest_source(audit) + " Errors add up in their squares.",
               report::to_html(source_table(audit))) +
          card("Error by layer",
               "Each gradient's distance from the fp32 run's, as a share of that one's size. Darker is "
               "further, and orange is over 50%.",
               error_map(audit, true) + error_map(audit, false), true) +
          card("The way to " + drawn.name,
               "From the loss to the parameter, with the dtype of the gradient on each edge. Orange marks a "
               "sum over the batch that is rounded to a narrower dtype than the parameter's own gradient.",
               path_drawing(drawn), true) +
          card("Parameters",
               fmt::format(
                   "Shares are of the elements whose fp32 gradient is not zero. An update of size {:g} is "
                   "lost if rounding leaves the weight as it was.",
                   audit.options.lr),
               report::to_html(parameter_table(audit)), true));
}

}  // namespace wg::study
