// Line and scatter charts as SVG.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace wg::report {

struct Point {
  double x, y;
};

struct Series {
  std::string name;
  std::vector<Point> points;  ///< By rising x. One that the axes cannot show, such as a NaN, leaves a gap.
};

enum class Scale { linear, log10, log2 };

struct Axis {
  std::string label;
  Scale scale = Scale::linear;
  /// The lowest and highest value to make room for. Points beyond them are drawn at the edge.
  std::optional<std::pair<double, double>> limits = {};
};

struct Chart {
  Axis x, y;
  std::vector<Series> series;  ///< A series' colour follows its place here.
  bool scatter = false;        ///< Marks with their series' name beside them, in place of lines and a legend.
};

/// A drawing that stands alone or goes inside a page. Its size does not grow with the number of points.
std::string to_svg(const Chart& chart);

/// Limits the y axis to the range of `values`, if the series would squeeze that into less than half of it.
/// Returns a sentence that names the series that then leave the chart, or nothing.
std::string keep_in_view(Chart& chart, const std::vector<double>& values);

/// Each point replaced by the mean of the last `window` finite ones.
std::vector<Point> smoothed(const std::vector<Point>& points, size_t window);

}  // namespace wg::report
