// The pieces of a self-contained HTML page: no script, and nothing loaded from elsewhere.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace wg::report {

/// Any bytes as text that is safe between tags and inside quotes. Malformed UTF-8 and the characters that
/// printable() escapes in prose become U+FFFD.
std::string escape(std::string_view text);

struct Cell {
  std::string text;
  double shade = 0;      ///< From 0 to 1: how strongly the cell is coloured.
  bool alarming = true;  ///< In orange. Blue only shows a size.
};

/// A percentage, shaded by its size.
Cell share_cell(double share, bool alarming = true);

/// The first row is the header.
using Table = std::vector<std::vector<Cell>>;

std::string to_html(const Table& table);
/// For a few columns of long words: they share the width, and break anywhere.
std::string to_fitted_html(const Table& table);
/// For many rows and columns of short figures, all in view at once.
std::string to_map_html(const Table& table);
/// In aligned columns, for a terminal.
std::string to_text(const Table& table);

/// A titled box around `html`, with a caption under the title. A wide one spans the page.
std::string card(std::string_view title, std::string_view caption, std::string_view html, bool wide = false);

/// The whole document around some cards.
std::string page(std::string_view title, std::string_view subtitle, std::string_view cards);
/// Whether `text` begins as a page() of that title does.
bool is_page(std::string_view text, std::string_view title);

}  // namespace wg::report
