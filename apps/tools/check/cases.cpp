#include <widegrad/apps/tools/check/trial.h>

namespace wg::check {
namespace {

constexpr const Family* kFamilies[] = {
    &kCopy,        &kElementwise, &kReduce, &kRandom,      &kEmbedding,   &kActivation, &kSoftmax,
    &kNorm,        &kRotary,      &kMatmul, &kAttention,   &kExact,       &kTopk,       &kFp8,
    &kConvolution, &kDeltaRule,   &kGroups, &kFusedMatmul, &kGatedProduct};

}  // namespace

void Table::add(std::string name, std::function<void(Trial&)> body) {
  auto run = [key = key.fork(name), body = std::move(body)](Device device) {
    Trial trial(device, key);
    body(trial);
    return trial.outcome();
  };
  cases.push_back({family, std::move(name), std::move(run)});
}

std::vector<std::string> families() {
  std::vector<std::string> names;
  for (const Family* family : kFamilies) names.emplace_back(family->name);
  return names;
}

std::vector<Case> op_cases() {
  std::vector<Case> cases;
  for (const Family* family : kFamilies) {
    Table table = {family->name, RandomKey(0), cases};
    family->add_fixed(table);
  }
  return cases;
}

std::vector<Case> random_cases(uint64_t seed, int count) {
  std::vector<Case> cases;
  for (const Family* family : kFamilies) {
    Table table = {family->name, RandomKey(seed).fork(family->name), cases};
    Dice dice(table.key);
    for (int i = 0; i < count; ++i) family->add_random(table, dice);
  }
  return cases;
}

}  // namespace wg::check
