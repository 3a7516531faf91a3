// What a run of an earlier release may differ in when it goes on.
#include <widegrad/apps/run/migration.h>

#include "tests/support/testing.h"

namespace wg::train {
namespace {

const Facts kStream = {{"tokens", "100"}, {"seq_len", "8"}, {"checksum", "a"}};

Facts with(Facts facts, const Facts& changes) {
  for (const auto& [key, value] : changes) facts[key] = value;
  return facts;
}

enum class Verdict { same, told, refused };

Verdict going_on(const Facts& settings, const Facts& before, const Facts& now) {
  Manifest saved{.data = before, .settings = settings};
  migrate(saved, "manifest.json");
  const std::string line = carry_over(saved, {.data = now, .settings = {{"data-rules", "2"}}});
  return saved.data != now ? Verdict::refused : line.empty() ? Verdict::same : Verdict::told;
}

TEST(Migration, OnlyARunThatRecordsNoRulesMayGetOtherRows) {
  const Facts padded = with(kStream, {{"last_window", "padded"}});
  const Facts records = {{"records", "9"}, {"seq_len", "8"}, {"checksum", "b"}};
  EXPECT_EQ(going_on({}, kStream, kStream), Verdict::same);
  EXPECT_EQ(going_on({}, kStream, with(kStream, {{"tokens", "101"}})), Verdict::told);
  EXPECT_EQ(going_on({}, kStream, records), Verdict::told);
  EXPECT_EQ(going_on({}, padded, records), Verdict::told);
  EXPECT_EQ(going_on({}, records, with(records, {{"records", "8"}})), Verdict::told);
  EXPECT_EQ(going_on({}, records, with(records, {{"checksum", "c"}})), Verdict::refused);
  EXPECT_EQ(going_on({}, kStream, with(kStream, {{"seq_len", "9"}})), Verdict::refused);
  EXPECT_EQ(going_on({}, padded, with(padded, {{"checksum", "b"}})), Verdict::refused);
  EXPECT_EQ(going_on({{"data-rules", "2"}}, kStream, records), Verdict::refused);
}

TEST(Migration, AProgramsRunOnALargeTextGainsItsChecksum) {
  for (const Facts& before : {kStream, with(kStream, {{"split", "c"}})})
    EXPECT_EQ(going_on({}, before, with(before, {{"text_checksum", "d"}})), Verdict::same);
  EXPECT_EQ(going_on({{"data-rules", "2"}}, with(kStream, {{"text_checksum", "c"}}),
                     with(kStream, {{"text_checksum", "d"}})),
            Verdict::refused);
}

}  // namespace
}  // namespace wg::train
