#include <algorithm>
#include <cmath>
#include <set>

#include <widegrad/apps/data/token_dataset.h>
#include <widegrad/apps/tools/report/chart.h>
#include <widegrad/apps/tools/report/html.h>
#include <widegrad/apps/tools/report/runs.h>
#include <widegrad/apps/tools/study/study.h>
#include <widegrad/core/json.h>
#include <widegrad/core/text.h>

#include "tests/support/testing.h"

namespace wg {
namespace {

bool contains(const std::string& text, std::string_view part) { return text.find(part) != std::string::npos; }

TEST(Report, NamesAndSamplesAreText) {
  const std::string page =
      report::runs_page({{"<script>a&\"b", {{.step = 1, .loss = 2}}, "</pre><img src=x>\xff\x01"}});
  EXPECT_FALSE(contains(page, "<script"));
  EXPECT_FALSE(contains(page, "<img"));
  EXPECT_TRUE(contains(page, "&#60;script&#62;a&#38;&#34;b"));
  EXPECT_TRUE(contains(page, "&#60;img src=x&#62;\uFFFD\uFFFD"));
  EXPECT_FALSE(find_invalid_utf8(page));
}

TEST(Report, ShowsEveryMetricThatARunHas) {
  const std::string page = report::runs_page({{"a", {{.step = 1, .loss = 2, .val_loss = 1.25}}}, {"empty"}});
  for (const char* title :
       {"Training loss", "Validation loss", "Gradient norm", "Learning rate", "Tokens per second"}) {
    EXPECT_TRUE(contains(page, fmt::format("<h2>{}</h2>", title))) << title;
  }
  EXPECT_TRUE(contains(page, "<td>1.2500</td>"));
  EXPECT_FALSE(contains(page, "Loss scale"));
}

TEST(Report, ChartsEachNamedMetricOfAnyRun) {
  const std::string page =
      report::runs_page({{"a", {{.step = 1}, {.step = 2, .named = {{"<b>", 1}, {"val_<b>", 2}}}}},
                         {"b", {{.step = 1, .named = {{"z", 1}}}}}});
  for (const char* title : {"&#60;b&#62;", "val_&#60;b&#62;", "z"})
    EXPECT_TRUE(contains(page, fmt::format("<h2>{}</h2>", title))) << title;
  EXPECT_FALSE(contains(page, "<b>"));
  EXPECT_FALSE(contains(page, "val_z"));
}

TEST(Report, ListsOnlyTheSettingsThatDiffer) {
  const train::Manifest a = {.model = {{"layers", "2"}}, .settings = {{"lr", "0.1"}, {"clip", "1"}}};
  train::Manifest b = a;
  const auto page = [&] {
    return report::runs_page({{.name = "a", .manifest = a}, {"new"}, {.name = "b", .manifest = b}});
  };
  EXPECT_TRUE(contains(page(), "None. new has no checkpoint"));
  b.settings["lr"] = "0.2";
  b.model["<i>"] = "<u>";
  EXPECT_TRUE(contains(page(),
                       "<table><tr><th>setting</th><th>a</th><th>b</th></tr>\n"
                       "<tr><td>model: &#60;i&#62;</td><td>not recorded</td><td>&#60;u&#62;</td></tr>\n"
                       "<tr><td>settings: lr</td><td>0.1</td><td>0.2</td></tr>\n</table>"));
}

TEST(Report, NoNameTurnsThePageRoundAndASampleKeepsItsScript) {
  const std::string sample = "\u05E9\u05DC\u05D5\u05DD\u200F! \U0001F469\u200D\U0001F52C";
  const std::string turn = "\xE2\x80" + std::string("\xAE");
  const std::string page =
      report::runs_page({{"a" + turn + "b\u200B", {{.step = 1, .named = {{turn, 1}}}}, sample + turn}});
  EXPECT_FALSE(contains(page, turn) || contains(page, "\u200B"));
  EXPECT_TRUE(contains(page, "<td>a\\u202Eb\\u200B</td>"));
  EXPECT_TRUE(contains(page, sample));
}

TEST(Report, ShowsOnlyTheLastNameOfAPath) {
  const train::Manifest manifest = {
      .settings = {{"data", R"(["/home/ann/my texts/a.txt","/home/ann/b/"])"}, {"end", "</s>"}},
      .layout = {{"base", "/home/ann/base"}, {"way", "../../home/ann/base"}}};
  const std::string page =
      report::runs_page({{.name = "a", .manifest = manifest}, {.name = "b", .manifest = train::Manifest()}});
  EXPECT_FALSE(contains(page, "/ann") || contains(page, "texts"));
  for (const char* kept : {"/a.txt", "/b/", "/base<", "&#60;/s&#62;"})
    EXPECT_TRUE(contains(page, kept)) << kept;
  EXPECT_EQ(report::run_names({"/home/ann/a/run", "/home/ann/b/run/", "/home/ann/x", "/home/ann/x"}),
            (std::vector<std::string>{"a/run", "b/run", "x", "x"}));
}

TEST(Report, ARunThatBlewUpLeavesTheScaleToTheOthers) {
  report::Run good{"good"}, bad{"bad"}, other{"other"};
  for (int64_t step = 1; step <= 20; ++step) {
    const double loss = 5 - 0.1 * double(step);
    good.metrics.push_back({.step = step, .loss = loss, .lr = 1e-3 * loss, .val_loss = loss});
    bad.metrics.push_back(
        {.step = step, .loss = step < 5 ? loss : 2e3, .lr = 1, .val_loss = step < 4 ? loss : 2e3});
    other.metrics.push_back({.step = step, .loss = 10 * loss, .initial_val_loss = 1});
  }
  const auto line_of_good = [](const std::string& page, const char* title) {
    const size_t end = page.find("<title>good<", page.find(title)), begin = page.rfind("<path", end);
    return page.substr(begin, end - begin);
  };
  const std::string alone = report::runs_page({good}), both = report::runs_page({good, bad});
  for (const char* title : {"<h2>Training loss", "<h2>Validation loss", "<h2>Learning rate"})
    EXPECT_EQ(line_of_good(both, title), line_of_good(alone, title)) << title;
  EXPECT_TRUE(contains(both, "at its edge: bad."));
  EXPECT_LT(both.rfind("<svg"), both.find("Settings that differ"));
  // A run that is only far from the others has not blown up.
  const std::string apart = report::runs_page({good, other});
  EXPECT_FALSE(contains(apart, "Off the scale") || contains(apart, "initial_val_loss"));
}

TEST(Report, KnowsThePagesOfTheFirstRelease) {
  EXPECT_TRUE(report::is_runs_page(R"(<!doctype html>
<html lang="en">
<head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<title>Widegrad runs</title><style>
body { margin: 0 auto;)"));
}

TEST(Chart, AMeanRecoversFromAHugeValue) {
  EXPECT_EQ(report::smoothed({{1, 2}, {2, 1e30}, {3, 3}, {4, 4}, {5, 5}}, 2).back().y, 4.5);
}

TEST(Chart, ALongSeriesStaysSmallAndKeepsItsSpike) {
  report::Chart chart{{"x"}, {"y"}, {{"flat"}}};
  for (int i = 0; i < 200000; ++i) {
    chart.series[0].points.push_back({static_cast<double>(i), i % 3 == 0 ? NAN : i == 1234 ? 2.0 : 1.0});
  }
  const std::string svg = to_svg(chart);
  EXPECT_LT(svg.size(), 30000U);
  EXPECT_TRUE(contains(svg, " 25.6"));  // the top of the plot, less its margin
}

TEST(Chart, ALogAxisAroundOnePowerOfTenHasTicksOnBothSides) {
  const std::string svg =
      to_svg(report::Chart{{"x"}, {"y", report::Scale::log10}, {{"a", {{70, 0.2}, {90, 8}}}}});
  for (const char* tick : {">0.2<", ">0.5<", ">1<", ">2<", ">5<"}) EXPECT_TRUE(contains(svg, tick)) << tick;
}

TEST(Chart, ValuesThatCannotBeDrawnLeaveNoTrace) {
  for (const auto scale : {report::Scale::linear, report::Scale::log10, report::Scale::log2}) {
    for (const double odd : {double{NAN}, double{INFINITY}, 0.0, -1.0, 1e308, 5e-324, 1.0}) {
      const std::string svg = to_svg(report::Chart{{"x"}, {"y", scale}, {{"a", {{1, odd}, {2, 1}}}, {"b"}}});
      EXPECT_FALSE(contains(svg, "nan") || contains(svg, "inf")) << odd;
    }
  }
}

TEST(Study, ShowsWhatEachRecipeAndEachWayOfSummingLoses) {
  std::string text;
  for (int i = 0; i < 300; ++i) text += fmt::format("{} squared is {}.\n", i, i * i);
  const data::TokenDataset dataset = data::TokenDataset::from_text(text, {.seq_len = 16});
  const study::Results results = study::run(
      dataset, dataset,
      {.model = nn::GptConfig{.vocab_size = 256, .context_length = 16, .layers = 1, .width = 16, .heads = 2},
       .recipes = {optim::parse_recipe("bf16-master"), optim::parse_recipe("bf16-nomaster")},
       .steps = 40,
       .batch = 4,
       .lr = 3e-5,
       .depth = 100});
  const Json json = Json::parse(study::to_json(results), "study");
  const Json master = json["recipes"]["bf16-master"], bare = json["recipes"]["bf16-nomaster"];
  EXPECT_EQ(master.get<double>("bytes_per_parameter"), 18);
  EXPECT_EQ(bare.get<double>("bytes_per_parameter"), 14);
  EXPECT_LT(master.get<double>("lost_updates"), 0.01);
  EXPECT_GT(bare.get<double>("lost_updates"), 0.5);
  EXPECT_EQ(bare["lost_updates_by_layer"].get<double>("norm gains"), 1);
  EXPECT_LT(master.get<double>("val_loss"), bare.get<double>("val_loss"));

  // One rounding to bf16 costs 1.7e-3 in the mean, and a bf16 sum adds one with every term.
  const study::AccumulationError layer = results.layer_errors.back(), model = results.model_errors.back();
  EXPECT_EQ(layer.micro_batches, 100);
  EXPECT_LT(layer.direct, 1e-6);
  EXPECT_NEAR(layer.round_then_add, 1.7e-3, 2e-4);
  EXPECT_GT(layer.bf16, 5 * layer.round_then_add);
  EXPECT_GT(layer.fp8, 0.02);  // the operands' rounding, which no sum can mend
  EXPECT_GT(model.direct, 1e-4);
  EXPECT_GT(model.bf16, 2 * model.direct);
  EXPECT_TRUE(contains(study::to_html(results), "Lost updates by layer"));
  EXPECT_TRUE(contains(study::to_text(results), "bf16-nomaster"));

  study::Results close = results;
  close.recipes[1].val_loss = close.recipes[0].val_loss - 1e-6;
  EXPECT_FALSE(contains(study::to_text(close), "-0.0000"));
  EXPECT_FALSE(contains(study::to_html(close), "last 1 steps"));
}

TEST(Chart, TheFirstThreeSeriesAreLedByDifferentPrimaryColours) {
  const std::string svg =
      to_svg(report::Chart{{"x"}, {"y"}, {{"a", {{1, 1}}}, {"b", {{2, 2}}}, {"c", {{3, 3}}}}, true});
  std::set<int64_t> strongest;
  for (size_t at = 0; (at = svg.find("<circle", at)) != std::string::npos; ++at) {
    const int colour = std::stoi(svg.substr(svg.find('#', at) + 1, 6), nullptr, 16);
    const int channels[] = {colour >> 16, colour >> 8 & 255, colour & 255};
    strongest.insert(std::ranges::max_element(channels) - channels);
  }
  EXPECT_EQ(strongest.size(), 3);
}

}  // namespace
}  // namespace wg
