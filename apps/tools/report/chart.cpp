#include <algorithm>
#include <cmath>
#include <deque>
#include <numeric>

#include <fmt/ranges.h>

#include <widegrad/apps/tools/report/chart.h>
#include <widegrad/apps/tools/report/html.h>
#include <widegrad/core/error.h>

namespace wg::report {
namespace {

// The plot's frame, in pixels.
constexpr double kChartWidth = 640, kPlotLeft = 70, kPlotRight = 622, kPlotTop = 12, kPlotBottom = 312;
constexpr double kLetterWidth = 7.4, kLineHeight = 17;

/// The first few differ most in hue, because most charts have only those.
const char* series_color(size_t index) {
  constexpr const char* kColors[] = {"#0072b2", "#d55e00", "#009e73", "#cc3377", "#e69f00",
                                     "#8e5bd0", "#1b2230", "#56b4e9", "#8a8f98", "#7a5230"};
  return kColors[index % std::size(kColors)];
}

/// Series often coincide, so all but the first are dashed, each in its own rhythm.
std::string series_stroke(size_t index) {
  return fmt::format(
      R"(fill="none" stroke="{}" stroke-width="2" stroke-linejoin="round"{})", series_color(index),
      index == 0 ? "" : fmt::format(R"( stroke-dasharray="{} {}")", 7 + 5 * (index % 4), 2 + index % 3));
}

double warped(double value, Scale scale) {
  return scale == Scale::linear ? value : scale == Scale::log2 ? std::log2(value) : std::log10(value);
}

bool can_be_drawn(double value, Scale scale) { return std::abs(warped(value, scale)) < 1e100; }

/// Maps an axis' values to pixels, and chooses its ticks.
class Ruler {
 public:
  Ruler(const Chart& chart, double Point::*coordinate, const Axis& axis, double from, double to,
        double margin)
      : scale_(axis.scale), from_(from), to_(to) {
    for (const Series& series : chart.series) {
      for (const Point& point : series.points) {
        if (!shows(point.*coordinate)) continue;
        low_ = std::min(low_, warp(point.*coordinate));
        high_ = std::max(high_, warp(point.*coordinate));
      }
    }
    if (axis.limits) {
      low_ = std::fmax(low_, warp(axis.limits->first));
      high_ = std::fmin(high_, warp(axis.limits->second));
    }
    if (low_ > high_) low_ = high_ = 0;
    const bool flat = high_ - low_ <= 1e-6 * std::abs(high_);
    const double padding = !flat ? margin * (high_ - low_) : high_ == 0 ? 1 : 0.1 * std::abs(high_);
    low_ -= padding;
    high_ += padding;
  }

  bool shows(double value) const { return can_be_drawn(value, scale_); }
  double pixel(double value) const {
    return from_ + (std::clamp(warp(value), low_, high_) - low_) / (high_ - low_) * (to_ - from_);
  }

  std::vector<double> ticks() const {
    if (scale_ == Scale::log10 && high_ - low_ >= 0.7 && high_ - low_ < 3) return ticks_within_decades();
    const double base = scale_ == Scale::log2 ? 2 : 10;
    const bool powers = scale_ != Scale::linear && high_ - low_ >= 1.5;
    const bool unwarp = scale_ != Scale::linear && !powers;  // too narrow for whole powers
    const double low = unwarp ? std::pow(base, low_) : low_, high = unwarp ? std::pow(base, high_) : high_;
    double step = std::ceil((high - low) / 10);
    if (!powers) {
      const double rough = (high - low) / 7, decade = std::pow(10, std::floor(std::log10(rough)));
      step = decade * (rough <= 2 * decade ? 2 : rough <= 5 * decade ? 5 : 10);
    }
    std::vector<double> values;
    for (double i = std::ceil(low / step); i * step <= high && values.size() < 12; ++i) {
      values.push_back(powers ? std::pow(base, i * step) : i * step + 0.0);
    }
    std::erase_if(values, [&](double value) { return !shows(value); });
    return values;
  }

 private:
  /// 1, 2 and 5 times each power of ten, for a range that holds too few whole powers to read.
  std::vector<double> ticks_within_decades() const {
    std::vector<double> values;
    for (auto power = static_cast<int>(std::floor(low_)); power <= high_; ++power) {
      for (const double digit : {1.0, 2.0, 5.0}) {
        const double value = digit * std::pow(10.0, power);
        if (warp(value) >= low_ && warp(value) <= high_) values.push_back(value);
      }
    }
    return values;
  }

  double warp(double value) const { return warped(value, scale_); }

  Scale scale_;
  double from_, to_, low_ = INFINITY, high_ = -INFINITY;
};

std::string svg_text(double x, double y, std::string_view text, std::string_view anchor,
                     std::string_view color = "#566074") {
  return fmt::format(R"(<text x="{:.1f}" y="{:.1f}" text-anchor="{}" fill="{}">{}</text>)", x, y, anchor,
                     color, escape(text));
}

std::string draw_axes(const Chart& chart, const Ruler& x, const Ruler& y) {
  std::string grid, labels;
  for (const double tick : x.ticks()) {
    grid += fmt::format("M{:.1f} {}V{}", x.pixel(tick), kPlotTop, kPlotBottom);
    labels += svg_text(x.pixel(tick), kPlotBottom + 18, fmt::format("{:.7g}", tick), "middle");
  }
  const std::vector<double> y_ticks = y.ticks();
  const bool powers = std::ranges::all_of(
      y_ticks, [](double tick) { return std::abs(std::remainder(std::log10(tick), 1)) < 1e-9; });
  for (const double tick : y_ticks) {
    grid += fmt::format("M{} {:.1f}H{}", kPlotLeft, y.pixel(tick), kPlotRight);
    const std::string text =
        powers && tick < 1 ? fmt::format("1e{:.0f}", std::log10(tick)) : fmt::format("{:.6g}", tick);
    labels += svg_text(kPlotLeft - 7, y.pixel(tick) + 4, text, "end");
  }
  return fmt::format(R"(<path d="{}" stroke="#e8eaef"/>)", grid) + labels +
         svg_text((kPlotLeft + kPlotRight) / 2, kPlotBottom + 38, chart.x.label, "middle") +
         R"x(<g transform="rotate(-90)">)x" +
         svg_text(-(kPlotTop + kPlotBottom) / 2, 12, chart.y.label, "middle") + "</g>\n";
}

std::string draw_mark(const Point& pixel, double radius, size_t index) {
  return fmt::format(R"(<circle cx="{:.1f}" cy="{:.1f}" r="{}" fill="{}"/>)", pixel.x, pixel.y, radius,
                     series_color(index));
}

std::string draw_line(const Series& series, size_t index, const Ruler& x, const Ruler& y) {
  // Points that share a pixel column are drawn as its highest and lowest, so that a spike survives.
  std::string path, marks;
  std::vector<Point> column;
  bool gap = true, skipped = false;
  const auto flush = [&](bool then_gap) {
    if (column.empty()) return;
    const auto [low, high] = std::ranges::minmax_element(column, {}, &Point::y);
    for (const auto point : {std::min(low, high), std::max(low, high)}) {
      path += fmt::format("{}{:.1f} {:.1f}", gap ? 'M' : 'L', point->x, point->y);
      gap = false;
      if (low == high) break;
    }
    gap = then_gap;
    column.clear();
  };
  for (const Point& point : series.points) {
    if (!x.shows(point.x) || !y.shows(point.y)) {
      skipped = true;
      continue;
    }
    const Point pixel{x.pixel(point.x), y.pixel(point.y)};
    if (!column.empty() && std::floor(pixel.x) != std::floor(column[0].x)) flush(skipped);
    skipped = false;
    column.push_back(pixel);
    if (series.points.size() <= 30) marks += draw_mark(pixel, 3, index);
  }
  flush(true);
  return fmt::format(R"(<path d="{}" {}><title>{}</title></path>)", path, series_stroke(index),
                     escape(series.name)) +
         marks + "\n";
}

/// Marks with names beside them, each name moved up or down until it covers no other.
std::string draw_scatter(const Chart& chart, const Ruler& x, const Ruler& y) {
  struct Box {
    double left, right, y;
  };
  std::vector<Box> taken;
  std::string svg;
  for (size_t i = 0; i < chart.series.size(); ++i) {
    for (const Point& point : chart.series[i].points) {
      if (!x.shows(point.x) || !y.shows(point.y)) continue;
      const Point pixel{x.pixel(point.x), y.pixel(point.y)};
      const double half = kLetterWidth * static_cast<double>(chart.series[i].name.size()) / 2;
      const double step = pixel.y > (kPlotTop + kPlotBottom) / 2 ? -kLineHeight : kLineHeight;
      const double centre = std::max(kPlotLeft + half, std::min(pixel.x, kChartWidth - half));
      Box box{centre - half, centre + half, pixel.y + step + 4};
      const auto overlaps = [&](const Box& other) {
        return other.left < box.right && box.left < other.right &&
               std::abs(other.y - box.y) < kLineHeight - 1;
      };
      while (std::ranges::any_of(taken, overlaps)) box.y += step;
      taken.push_back(box);
      svg +=
          draw_mark(pixel, 6, i) + svg_text(centre, box.y, chart.series[i].name, "middle", series_color(i));
    }
  }
  return svg;
}

/// Flows the names under the plot, and moves `bottom` past them.
std::string draw_legend(const Chart& chart, double& bottom) {
  std::string svg;
  double left = kChartWidth;
  for (size_t i = 0; i < chart.series.size(); ++i) {
    const double width = 48 + kLetterWidth * static_cast<double>(chart.series[i].name.size());
    if (left + width > kChartWidth) {
      left = 20;
      bottom += kLineHeight + 3;
    }
    svg += fmt::format(R"(<path d="M{:.0f} {:.0f}h28" {}/>)", left, bottom - 9, series_stroke(i)) +
           svg_text(left + 33, bottom - 5, chart.series[i].name, "start", "#1b2230");
    left += width;
  }
  return svg;
}

}  // namespace

std::string to_svg(const Chart& chart) {
  const Ruler x(chart, &Point::x, chart.x, kPlotLeft, kPlotRight, chart.scatter ? 0.08 : 0.02);
  const Ruler y(chart, &Point::y, chart.y, kPlotBottom, kPlotTop, 0.05);
  std::string body = draw_axes(chart, x, y);
  double height = kPlotBottom + 48;
  if (chart.scatter) {
    body += draw_scatter(chart, x, y);
  } else {
    for (size_t i = 0; i < chart.series.size(); ++i) body += draw_line(chart.series[i], i, x, y);
    body += draw_legend(chart, height);
  }
  return fmt::format(R"(<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {} {}" role="img" )"
                     R"(font-family="system-ui, sans-serif" font-size="13"><title>{} by {}</title>)"
                     R"(<rect width="100%" height="100%" fill="#fff"/>{}</svg>)",
                     kChartWidth, height, escape(chart.y.label), escape(chart.x.label), body);
}

std::string keep_in_view(Chart& chart, const std::vector<double>& values) {
  const Scale scale = chart.y.scale;
  double low = INFINITY, high = -INFINITY;
  for (const double value : values) {
    if (!can_be_drawn(value, scale)) continue;
    low = std::min(low, value);
    high = std::max(high, value);
  }
  if (low >= high) return "";
  double lowest = low, highest = high;
  std::vector<std::string> beyond;
  for (const Series& series : chart.series) {
    bool leaves = false;
    for (const Point& point : series.points) {
      if (!can_be_drawn(point.y, scale)) continue;
      leaves = leaves || point.y < low || point.y > high;
      lowest = std::min(lowest, point.y);
      highest = std::max(highest, point.y);
    }
    if (leaves) beyond.push_back(series.name);
  }
  if (warped(highest, scale) - warped(lowest, scale) <= 2 * (warped(high, scale) - warped(low, scale)))
    return "";
  chart.y.limits = {low, high};
  return fmt::format("Off the scale, and drawn at its edge: {}. ", fmt::join(beyond, ", "));
}

std::vector<Point> smoothed(const std::vector<Point>& points, size_t window) {
  std::vector<Point> result = points;
  std::deque<double> recent;
  double sum = 0;
  for (Point& point : result) {
    if (!std::isfinite(point.y)) continue;
    sum += recent.emplace_back(point.y);
    if (recent.size() > std::max<size_t>(window, 1)) {
      const double oldest = recent.front();
      recent.pop_front();
      sum -= oldest;
      // A huge value has rounded the others out of the sum.
      if (std::abs(oldest) > 1e6 * std::abs(sum)) sum = std::accumulate(recent.begin(), recent.end(), 0.0);
    }
    point.y = sum / static_cast<double>(recent.size());
  }
  return result;
}

}  // namespace wg::report
