#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <set>
#include <typeindex>

#include <widegrad/autograd/gradient_path.h>
#include <widegrad/autograd/graph.h>
#include <widegrad/autograd/modes.h>
#include <widegrad/autograd/ops.h>
#include <widegrad/core/format.h>
#include <widegrad/core/shapes_only.h>
#include <widegrad/kernels/tuning.h>
#include <widegrad/nn/trial_model.h>
#include <widegrad/nn/verify.h>

namespace wg::nn {
namespace {

using detail::Numbers, detail::Sketches, detail::Trace, detail::TrialModel;
using Status = Verification::Status;

/// Rounding in fp32 comes to about 1e-6, and a fault to about 0.1.
constexpr double kTrialTolerance = 1e-3;
/// Rounding can also tip a router's choice, so a fault has to show on each of this many texts.
constexpr uint64_t kTrialTexts = 3;
constexpr std::array kClaimNames = {"cache",       "documents", "adapter", "recompute",
                                    "micro_batch", "gradients", "width"};
constexpr std::array kStatusNames = {"passed", "skipped", "unchecked", "failed"};

struct Outcome {
  Status status = Status::passed;
  std::string layer = {}, text = {};

  bool passed() const { return status == Status::passed; }
};

Outcome skipped(std::string reason) { return {Status::skipped, "", std::move(reason)}; }

Outcome unchecked(std::string reason) { return {Status::unchecked, "", std::move(reason)}; }

double norm_of(const std::vector<double>& x) {
  return std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 0.0));
}

/// Relative to `expected`, or to `least` if that is larger.
double deviation(std::vector<double> got, const std::vector<double>& expected, double least = 1e-30) {
  got.resize(expected.size());
  std::ranges::transform(got, expected, got.begin(), std::minus());
  return norm_of(got) / std::max(norm_of(expected), least);
}

Outcome not_finite() {
  return unchecked("with random weights the results are not finite, so none were compared");
}

/// Names the first block whose result differs. `how` says what `got` was run with.
Outcome compare(const TrialModel& model, const Trace& got, const Trace& expected, std::string_view how,
                std::string_view fix) {
  const size_t last = expected.streams.size() - 1;
  for (size_t i = got.blocks == expected.blocks ? 0 : last; i <= last; ++i) {
    const Tensor &mine = i < last ? got.streams[i] : got.streams.back(), &theirs = expected.streams[i];
    if (!mine.defined() || !theirs.defined() || mine.shape() != theirs.shape()) continue;
    const std::vector<double> values = theirs.to_vector<double>();
    if (!std::isfinite(norm_of(values))) return not_finite();
    const double off = deviation(mine.to_vector<double>(), values);
    if (off <= kTrialTolerance) continue;
    const std::string layer = i % 2 == 1 ? model.name_of(expected.blocks[i]) : "";
    const std::string place = !layer.empty() ? "'" + layer + "'"
                              : i % 2 == 1   ? "a block"
                                             : "trunk(), outside its blocks,";
    return {Status::failed, layer,
            fmt::format("{}, the result of {} is off by {:.2g}. {}", how, place, off, fix)};
  }
  return {};
}

/// Names the parameter nearest to the loss whose gradient differs, since all before it follow.
Outcome compare(const TrialModel& model, Sketches got, Sketches expected, std::string_view how,
                std::string_view fix) {
  double largest = 1e-30;
  for (const auto& each : expected) {
    const double size = norm_of(each.second.sums);
    if (!std::isfinite(size)) return not_finite();
    largest = std::max(largest, size);
  }
  const std::vector<NamedParameter> parameters = model->parameters();
  for (auto each = parameters.rbegin(); each != parameters.rend(); ++each) {
    // A gradient that cancels, as that of a key's bias does, is all rounding.
    const double off = deviation(got[each->name].sums, expected[each->name].sums, 1e-3 * largest);
    if (off <= kTrialTolerance) continue;
    return {Status::failed, each->name,
            fmt::format("{}, the gradient of '{}' is off by {:.2g}. {}", how, each->name, off, fix)};
  }
  return {};
}

/// A model's own dropout would tell any two passes apart.
void train_unless_random(const TrialModel& model) {
  const RandomScope counted({});
  model->train();
  model.trace(model.tokens(1, 0));
  if (wg::detail::modes().random.draws > 0) model->eval();
}

Variable trial_loss(const TrialModel& model, const Tensor& tokens, const Tensor& targets) {
  const RandomScope same_masks({});
  return model->loss(tokens, targets, Reduction::sum);
}

class Verifier {
 public:
  Verifier(std::function<std::unique_ptr<LanguageModel>()> build, const VerifyOptions& options)
      : build_(std::move(build)), options_(options), values_(options.device) {
    const ShapesOnly no_memory;
    const BuildScope on_the_cpu({.device = Device::cpu()});
    // What cannot be built is an error, and no finding.
    WG_REQUIRE(build_() != nullptr, "verify: the function that builds the model gave none");
  }

  Outcome check(Claim claim) {
    constexpr std::array kChecks = {&Verifier::cache,     &Verifier::documents,   &Verifier::adapter,
                                    &Verifier::recompute, &Verifier::micro_batch, &Verifier::gradients,
                                    &Verifier::width};
    try {
      Outcome outcome = {Status::failed};
      for (seed_ = 0; seed_ < 100 * kTrialTexts && outcome.status == Status::failed; seed_ += 100)
        outcome = (this->*kChecks.at(static_cast<size_t>(claim)))();
      return outcome;
    } catch (const InputError& error) {
      if (!takes_short_rows())
        return unchecked(fmt::format("the model refuses a few tokens: {}", error.what()));
      return {Status::failed, "", error.what()};
    } catch (const OutOfMemory&) {
      return unchecked(fmt::format("{} has no room for the embeddings and a block in fp32", options_.device));
    }
  }

 private:
  bool takes_short_rows() try {
    const TrialModel model = make();
    for (const int64_t length : {int64_t{1}, model.length()})
      model.trace(tokens(model, 1, 0).slice(1, 0, length));
    return true;
  } catch (const InputError&) {
    return false;
  }

  TrialModel make(DType dtype = DType::fp32) { return {build_, values_, dtype}; }
  Tensor tokens(const TrialModel& model, int64_t rows, uint64_t number, int64_t ids = INT32_MAX) const {
    return model.tokens(rows, seed_ + number, ids);
  }

  /// Returns the adapted sites, of which there may be none.
  std::vector<LoraSite> adapt(const TrialModel& model) const {
    std::map<const void*, int> owners;  // a tied weight cannot be merged into
    for (const auto& [name, module] : model->modules()) {
      if (!module->children().empty()) continue;
      for (const NamedParameter& each : module->parameters())
        ++owners[wg::detail::identity_of(each.variable)];
    }
    std::vector<LoraSite> sites = options_.sites.empty() ? lora_sites(*model) : options_.sites;
    std::erase_if(sites, [&](const LoraSite& site) {
      return owners[wg::detail::identity_of(model->parameter(site.linear + ".weight"))] > 1;
    });
    if (sites.empty()) return sites;
    add_lora(*model, {.rank = 4, .alpha = 2}, sites);
    for (const LoraSite& site : sites) {
      for (const std::string& name : {site.a(), site.b()}) model.randomize({name, model->parameter(name)});
    }
    return sites;
  }

  Outcome compare_cached(const TrialModel& model, const std::string& how, std::string_view fix) const {
    const int64_t length = model.length(), half = length / 2;
    const Tensor text = tokens(model, 2, 0), other = tokens(model, 2, 1);
    const Tensor changed = concat({text.slice(1, 0, half - 1), other.slice(1, half - 1, length)}, 1).value();
    // The passes without a cache come first, so that they mend no state that a layer keeps for itself.
    const std::array wholes = {model.trace(text), model.trace(changed), model.trace(other)};
    KvCache cache(half);
    Outcome outcome;
    const auto go_on = [&](const Tensor& all, const Trace& whole, int64_t end, const char* when) {
      const int64_t start = cache.length();
      cache.reserve(end);
      const Trace piece = model.trace(all.slice(1, start, end), &cache);
      if (outcome.passed())
        outcome = compare(model, piece, whole.part(0, 2, start, end - start), how + when, fix);
    };
    for (const int64_t end : {half - 1, half, half + 1, length}) go_on(text, wholes[0], end, "");
    cache.truncate(half - 1);
    go_on(changed, wholes[1], length, " that has been cut back");
    cache.clear();
    go_on(other, wholes[2], length, " that has been cleared");
    return outcome;
  }

  Outcome cache() {
    const TrialModel model = make();
    model->eval();
    if (!model->supports_cache()) return skipped("the model does not claim it");
    if (model.length() < 4) return unchecked("the model's context is too short");
    Outcome plain = compare_cached(model, "With a KV cache",
                                   "Take positions from the Pass, and keep what a layer needs of earlier "
                                   "tokens in its context's cache; or "
                                   "return false from supports_cache()");
    if (!plain.passed() || !options_.with_adapter || adapt(model).empty()) return plain;
    return compare_cached(model, "With an adapter and a KV cache", kReadAnew);
  }

  Outcome documents() {
    const TrialModel model = make();
    const int64_t length = model.length(), third = length / 3;
    if (length < 4) return unchecked("the model's context is too short");
    const std::vector<std::array<int64_t, 3>> spans = {// a row, a first token and a length
                                                       {0, 0, third},
                                                       {0, third, 1},
                                                       {0, third + 1, length - third - 1},
                                                       {1, 0, length - 2},
                                                       {1, length - 2, 2}};
    std::vector<int32_t> ids;
    for (const auto& span : spans) ids.insert(ids.end(), span[2], static_cast<int32_t>(ids.size()));
    const Tensor text = tokens(model, 2, 0);
    Outcome outcome = skipped("the model does not claim it");
    for (const bool training : {false, true}) {
      training ? train_unless_random(model) : model->eval();
      if (!model->supports_documents()) continue;
      const Trace packed = model.trace(
          text, nullptr, Documents(Tensor::from_vector(ids, text.shape(), DType::int32, text.device())));
      for (const auto& [row, first, count] : spans) {
        outcome = compare(model, packed.part(row, 1, first, count),
                          model.trace(text.slice(0, row, row + 1).slice(1, first, first + count)),
                          "For a document that shares its row",
                          "Take positions from the Pass, and give the context's documents to all that mixes "
                          "tokens; or return false from supports_documents()");
        if (!outcome.passed()) return outcome;
      }
    }
    return outcome;
  }

  Outcome adapter() {
    const TrialModel model = make();
    model->eval();
    const std::vector<LoraSite> sites = adapt(model);
    if (sites.empty()) return skipped("the model has no projection for one");
    const Tensor text = tokens(model, 2, 0);
    const Trace adapted = model.trace(text);
    const NoGrad no_grad;
    std::map<std::string, Tensor> merged;
    for (const auto& [name, linear] : projections(*model)) {
      if (!linear->has_terms()) continue;
      std::string key = detail::name_with(Numbers::inner, name);
      for (const auto& [part, variable] : linear->parameters())
        key += fmt::format(" {}{}", part, variable.shape());
      if (!merged.contains(key)) merged[key] = linear->weight().value();
      linear->base_weight().set_value(merged[key]);
    }
    for (const LoraSite& site : sites) {
      const Variable b = model->parameter(site.b());
      b.set_value(Tensor::zeros(b.shape(), b.dtype(), b.device()));
    }
    return compare(model, adapted, model.trace(text), "With an adapter in place of merged weights",
                   kReadAnew);
  }

  Outcome recompute() {
    const TrialModel model = make();
    model->train();
    const Tensor text = tokens(model, 2, 0), targets = tokens(model, 2, 1);
    const auto traced = [&] {
      const RandomScope same_masks({});
      return model.trace(text);
    };
    const Trace first = traced();
    const std::vector<const Module*>& blocks = first.blocks;
    if (blocks.empty())
      return skipped("trunk() runs no block with Pass::through(), so recomputing is refused");
    constexpr const char* kSameAgain =
        "A block has to compute the same when it is called again, so keep no count or result of forward() in "
        "a member";
    Outcome outcome = compare(model, traced(), first, "In a second pass", kSameAgain);
    if (!outcome.passed()) return outcome;
    std::array<Sketches, 2> gradients;
    for (const bool again : {false, true}) {
      model.reset();
      model->set_recompute(again);
      model.backward(trial_loss(model, text, targets), gradients[again ? 1 : 0]);
    }
    outcome = compare(model, gradients[1], gradients[0], "When blocks are recomputed", kSameAgain);
    std::set<std::type_index> kinds;
    for (const Module* block : blocks) kinds.emplace(typeid(*block));
    for (const auto& [name, module] : model->modules()) {
      if (!outcome.passed() || !kinds.contains(typeid(*module)) || std::ranges::count(blocks, module) > 0)
        continue;
      return {Status::passed, name,
              fmt::format("recomputing does not reach '{}', which trunk() does not run with Pass::through()",
                          name)};
    }
    return outcome;
  }

  Outcome buffers_stay(const TrialModel& model) const {
    model->train();
    const std::vector<NamedBuffer> buffers = model->buffers();
    std::vector<WriteWatch> watches;
    watches.reserve(buffers.size());
    for (const NamedBuffer& buffer : buffers) watches.emplace_back(buffer.value);
    trial_loss(model, tokens(model, 2, 0), tokens(model, 2, 1));
    for (size_t i = 0; i < buffers.size(); ++i) {
      if (!watches[i].written()) continue;
      return {Status::failed, buffers[i].name,
              fmt::format("A forward pass writes the buffer '{}', which then depends on the micro-batch and "
                          "the rank. Give add_to() what it needs, and change it in after_step()",
                          buffers[i].name)};
    }
    return {};
  }

  Outcome micro_batch() {
    const TrialModel model = make();
    if (Outcome written = buffers_stay(model); !written.passed()) return written;
    train_unless_random(model);
    const Tensor text = tokens(model, 2, 0), targets = tokens(model, 2, 1);
    const std::vector<NamedBuffer> buffers = model->buffers();
    std::array<Sketches, 2> gradients;
    std::array<std::vector<std::vector<double>>, 2> results;  // each buffer, and then the loss
    for (const int parts : {1, 2}) {
      model.reset();
      double total = 0;
      for (int64_t first = 0, rows = 2 / parts; first < 2; first += rows) {
        const Variable loss =
            trial_loss(model, text.slice(0, first, first + rows), targets.slice(0, first, first + rows));
        model.backward(loss, gradients[parts - 1]);
        total += loss.item();
      }
      detail::call_after_step(*model);
      for (const NamedBuffer& buffer : buffers)
        results[parts - 1].push_back(buffer.value.to_vector<double>());
      results[parts - 1].push_back({total});
    }
    const char* const how = "With two micro-batches in place of one";
    constexpr const char* kApart =
        "Let no row of a batch change another's result, and make each auxiliary loss a sum over tokens";
    const Trace whole = model.trace(text);
    Outcome outcome =
        compare(model, model.trace(text.slice(0, 1, 2)), whole.part(1, 1, 0, model.length()), how, kApart);
    if (outcome.passed()) outcome = compare(model, gradients[1], gradients[0], how, kApart);
    for (size_t i = 0; i <= buffers.size() && outcome.passed(); ++i) {
      const double off = deviation(results[1][i], results[0][i]);
      if (!(off > kTrialTolerance)) continue;
      if (i == buffers.size())
        return {Status::failed, "", fmt::format("{}, the loss is off by {:.2g}. {}", how, off, kApart)};
      return {Status::failed, buffers[i].name,
              fmt::format(
                  "{}, the buffer '{}' is off by {:.2g}. Give add_to() sums over tokens, and keep nothing "
                  "else of a pass for after_step()",
                  how, buffers[i].name, off)};
    }
    return outcome;
  }

  /// The trained parameters for which `is_sound` holds in none of a few passes. Like experts, those that
  /// differ only by a number within their block answer for each other. Ids repeat, so that every gradient is
  /// a sum.
  std::vector<std::string> never_sound(const TrialModel& model,
                                       const std::function<bool(const detail::Sketch&)>& is_sound,
                                       Sketches& sketches) const {
    std::vector<std::string> names;
    for (const auto& [name, variable] : model->parameters()) {
      if (variable.requires_grad()) names.push_back(name);
    }
    model->train();
    for (uint64_t pass = 0; pass < 2 && !names.empty(); ++pass) {
      model.reset();
      model.backward(trial_loss(model, tokens(model, 2, 2 * pass, 12), tokens(model, 2, 2 * pass + 1)),
                     sketches);
      std::set<std::string> sound;
      for (const auto& [name, sketch] : sketches) {
        if (is_sound(sketch)) sound.insert(detail::name_with(Numbers::outer, name));
      }
      std::erase_if(
          names, [&](const auto& name) { return sound.contains(detail::name_with(Numbers::outer, name)); });
    }
    return names;
  }

  static Outcome fault_of(const std::vector<std::string>& names, std::string_view text) {
    if (names.empty()) return {};
    const std::string more =
        names.size() > 1 ? fmt::format(" (and {})", format_count(std::ssize(names) - 1, "other parameter"))
                         : "";
    return {Status::failed, names[0], fmt::format("'{}'{} {}", names[0], more, text)};
  }

  Outcome gradients() {
    Sketches sketches;
    return fault_of(
        never_sound(
            make(), [](const auto& sketch) { return norm_of(sketch.sums) != 0; }, sketches),
        "gets no gradient. Use it in the forward pass, with no detach() or value() on the way; or "
        "freeze it");
  }

  Outcome width() {
    const TrialModel model = make(DType::bf16);
    std::vector<std::string> narrow;
    std::vector<Variable> leaves;
    const std::vector<NamedParameter> parameters = model->parameters();
    for (const auto& [name, variable] : parameters) {
      leaves.push_back(variable);
      if (variable.requires_grad() && variable.grad_dtype() != DType::fp32) narrow.push_back(name);
    }
    if (!narrow.empty())
      return fault_of(narrow, "keeps its gradient in 16 bits. Remove its set_grad_dtype()");
    const auto paths = gradient_paths(trial_loss(model, tokens(model, 2, 0), tokens(model, 2, 1)), leaves);
    for (size_t i = 0; i < paths.size(); ++i) {
      if (!paths[i].narrowings.empty()) narrow.push_back(parameters[i].name);
    }
    if (!narrow.empty()) {
      return fault_of(narrow,
                      "has its gradient rounded to 16 bits, where a parameter passes for a batch. "
                      "reshape() that to a matrix, or cast() it to fp32");
    }
    Sketches sketches;
    narrow = never_sound(
        model, [](const auto& sketch) { return sketch.is_wide; }, sketches);
    std::erase_if(narrow, [&](const std::string& name) { return norm_of(sketches[name].sums) == 0; });
    return fault_of(narrow,
                    "has its gradient rounded to bf16 before it reaches its fp32 buffer. Let the op that "
                    "reads it write straight to its sink, as matmul_into() and map_into() do");
  }

  static constexpr const char* kReadAnew =
      "Call each Linear, or read its weight() anew in each pass, and not a parameter that was taken from it";

  std::function<std::unique_ptr<LanguageModel>()> build_;
  VerifyOptions options_;
  detail::TrialValues values_;
  uint64_t seed_ = 0;
};

}  // namespace

Verification::operator bool() const {
  return std::ranges::count(checks, Status::failed, &Check::status) == 0;
}

Verification verify(const std::function<std::unique_ptr<LanguageModel>()>& build,
                    const VerifyOptions& options) {
  WG_REQUIRE(build, "verify: needs a function that builds the model");
  const GradScope recording(true);
  const RandomScope own_draws({});
  const wg::detail::ReportScope unheard({});
  const kernels::detail::FleetingShapes each_pass_is_another;
  Verifier verifier(build, options);
  Verification result;
  for (size_t number = 0; number < kClaimNames.size(); ++number) {
    const auto claim = static_cast<Claim>(number);
    if (!options.claims.empty() && std::ranges::count(options.claims, claim) == 0) continue;
    const Outcome outcome = verifier.check(claim);
    result.checks.push_back({claim, outcome.status, outcome.layer, outcome.text});
  }
  return result;
}

Verification verify(const ModelSpec& spec, const VerifyOptions& options) {
  return verify([&] { return spec.build(); }, options);
}

std::string to_string(Claim claim) { return kClaimNames.at(static_cast<size_t>(claim)); }

std::string to_string(const Verification& verification) {
  std::string text;
  for (const auto& [claim, status, layer, note] : verification.checks) {
    text += fmt::format("{:<13}{}{}{}\n", to_string(claim), kStatusNames.at(static_cast<size_t>(status)),
                        note.empty() ? "" : ": ", note);
  }
  return text;
}

std::string to_json(const Verification& verification) {
  std::vector<Json> checks;
  checks.reserve(verification.checks.size());
  for (const auto& [claim, status, layer, note] : verification.checks) {
    checks.push_back(Json::object({{"check", to_string(claim)},
                                   {"status", kStatusNames.at(static_cast<size_t>(status))},
                                   {"layer", layer.empty() ? Json() : Json(layer)},
                                   {"text", note}}));
  }
  return Json::object({{"ok", bool(verification)}, {"checks", checks}}).line();
}

}  // namespace wg::nn
