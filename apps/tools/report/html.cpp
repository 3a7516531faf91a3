#include <algorithm>

#include <widegrad/apps/tools/report/html.h>
#include <widegrad/core/error.h>
#include <widegrad/core/text.h>

namespace wg::report {
namespace {

constexpr std::string_view kPageStyle = R"(
body { margin: 0 auto; max-width: 1440px; padding: 32px 24px; background: #f5f6f8; color: #1b2230;
       font: 16px/1.5 system-ui, -apple-system, "Segoe UI", Roboto, sans-serif; }
h1 { margin: 0; font-size: 32px; letter-spacing: -0.5px; }
h2 { margin: 0; font-size: 20px; overflow-wrap: anywhere; }
p { margin: 4px 0 12px; color: #566074; overflow-wrap: anywhere; }
main { display: grid; gap: 20px; margin-top: 20px;
       grid-template-columns: repeat(auto-fit, minmax(min(560px, 100%), 1fr)); }
section { padding: 20px 24px; background: #fff; border: 1px solid #e2e5eb; border-radius: 10px; overflow-x: auto; }
.wide { grid-column: 1 / -1; }
svg { display: block; width: 100%; height: auto; }
table { width: 100%; border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: 6px 12px; text-align: right; border-bottom: 1px solid #eceef2; }
th { color: #566074; font-size: 14px; font-weight: 600; }
th:first-child, td:first-child { text-align: left; }
td:first-child { font-weight: 600; }
pre { margin: 0; white-space: pre-wrap; overflow-wrap: anywhere; font-size: 14px; unicode-bidi: plaintext; }
.fitted table { table-layout: fixed; overflow-wrap: anywhere; font-size: 14px; }
.fitted th, .fitted td { padding: 6px; }
.fitted th { width: 5em; }
.fitted th:first-child { width: 10em; }
.map table { table-layout: fixed; margin-bottom: 12px; font-size: 12px; line-height: 1.3; }
.map th, .map td { padding: 1px 4px; font-size: 12px; text-align: center; overflow-wrap: anywhere; }
.map th { vertical-align: bottom; }
.map th:first-child { width: 7em; }
)";

/// Pages that are on users' disks are known by this, so it has to stay as it is.
std::string page_start(std::string_view title) {
  return fmt::format(R"(<!doctype html>
<html lang="en">
<head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<title>{}</title><style>)",
                     escape(title));
}

}  // namespace

std::string escape(std::string_view text) {
  std::string out;
  while (!text.empty()) {
    const std::string_view before = text;
    const int32_t code = take_character(text);
    const std::string_view bytes = before.substr(0, before.size() - text.size());
    if (std::string_view("&<>\"'").find(bytes) != std::string_view::npos) {
      out += fmt::format("&#{};", code);
    } else {
      out += printable(bytes, "\n\t\r") == bytes ? bytes : "\uFFFD";
    }
  }
  return out;
}

Cell share_cell(double share, bool alarming) {
  return {fmt::format("{:.1f}%", 100 * share), share, alarming};
}

std::string to_html(const Table& table) {
  std::string html = "<table>";
  for (const std::vector<Cell>& row : table) {
    html += "<tr>";
    for (const Cell& cell : row) {
      const std::string style = cell.shade > 0
                                    ? fmt::format(R"x( style="background: rgba({}, {:.2f})")x",
                                                  cell.alarming ? "230, 85, 30" : "60, 130, 200",
                                                  (cell.alarming ? 0.75 : 0.5) * std::min(cell.shade, 1.0))
                                    : "";
      html += fmt::format("<{0}{1}>{2}</{0}>", &row == table.data() ? "th" : "td", style, escape(cell.text));
    }
    html += "</tr>\n";
  }
  return html + "</table>";
}

std::string to_fitted_html(const Table& table) {
  return R"(<div class="fitted">)" + to_html(table) + "</div>";
}

std::string to_map_html(const Table& table) { return R"(<div class="map">)" + to_html(table) + "</div>"; }

std::string to_text(const Table& table) {
  std::vector<size_t> widths;
  for (const std::vector<Cell>& row : table) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].text.size());
  }
  std::string text;
  for (const std::vector<Cell>& row : table) {
    for (size_t i = 0; i < row.size(); ++i) {
      text += i == 0 ? fmt::format("{:<{}}", row[i].text, widths[i])
                     : fmt::format("  {:>{}}", row[i].text, widths[i]);
    }
    text += '\n';
  }
  return text;
}

std::string card(std::string_view title, std::string_view caption, std::string_view html, bool wide) {
  return fmt::format("<section{}><h2>{}</h2><p>{}</p>\n{}</section>\n", wide ? R"( class="wide")" : "",
                     escape(title), escape(caption), html);
}

std::string page(std::string_view title, std::string_view subtitle, std::string_view cards) {
  return page_start(title) + fmt::format(R"({1}</style></head>
<body><h1>{0}</h1><p>{2}</p>
<main>
{3}</main></body></html>
)",
                                         escape(title), kPageStyle, escape(subtitle), cards);
}

bool is_page(std::string_view text, std::string_view title) { return text.starts_with(page_start(title)); }

}  // namespace wg::report
