#include <algorithm>
#include <cmath>
#include <set>
#include <utility>

#include <widegrad/autograd/graph.h>
#include <widegrad/core/text.h>
#include <widegrad/optim/setup.h>

namespace wg::optim {

std::vector<NamedParameter> detail::distinct_parameters(const std::vector<NamedParameter>& parameters) {
  std::vector<NamedParameter> distinct;
  std::set<std::string_view> names;
  std::set<const void*> seen;
  for (const NamedParameter& p : parameters) {
    require_utf8(p.name, "optimizer: a parameter's name");
    WG_REQUIRE(p.variable.defined() && p.variable.is_leaf() && is_float(p.variable.dtype()),
               "optimizer: '{}' is not a parameter; make it with Variable::parameter()", p.name);
    if (!seen.insert(wg::detail::identity_of(p.variable)).second) continue;
    WG_REQUIRE(names.insert(p.name).second,
               "optimizer: two parameters are named '{}'; checkpoints need unique names", p.name);
    distinct.push_back(p);
  }
  return distinct;
}

namespace {

void require_not_negative(std::string_view setting, double value) {
  WG_REQUIRE(value >= 0 && std::isfinite(value), "optimizer: {} is {}; it must be finite and at least 0",
             setting, value);
}

void require_valid_options(const Options& options) {
  using kernels::StepPolicy;
  options.sharding.validate();
  require_not_negative("weight_decay", options.weight_decay);
  require_not_negative("clip", options.clip);
  for (const ParameterGroup& group : options.groups) {
    require_not_negative("a group's lr_scale", group.lr_scale);
    require_not_negative("a group's weight_decay", group.weight_decay.value_or(0));
  }
  WG_REQUIRE(options.max_skipped_steps >= 1, "optimizer: max_skipped_steps must be at least 1");
  WG_REQUIRE(options.loss_scale_interval >= 1, "optimizer: loss_scale_interval must be at least 1");
  WG_REQUIRE(options.initial_loss_scale >= StepPolicy::kMinLossScale &&
                 options.initial_loss_scale <= StepPolicy::kMaxLossScale,
             "optimizer: initial_loss_scale is {}; it must be from 2^-16 to 2^40",
             options.initial_loss_scale);
}

void require_valid_rule(const Rule& rule) {
  WG_REQUIRE(rule.apply && rule.moments.size() <= kernels::kMaxMoments,
             "optimizer: needs a rule such as optim::adamw(), or one from make_rule()");
  WG_REQUIRE(is_float(rule.matrix_dtype), "optimizer: the matrices of the rule {} cannot be {}", rule.name,
             rule.matrix_dtype);
  std::set<std::string_view> kinds = {"weight", "master"};
  for (const std::string& moment : rule.moments) {
    WG_REQUIRE(kinds.insert(moment).second && !moment.ends_with(kScaleKindEnd) &&
                   moment.find(':') == std::string::npos,
               "optimizer: the rule {} needs another name for its moment '{}'", rule.name, moment);
  }
}

}  // namespace

std::vector<dist::ParameterSpec> parameter_specs(const std::vector<NamedParameter>& parameters,
                                                 const Recipe& recipe,
                                                 const std::vector<ParameterGroup>& groups) {
  recipe.validate();
  std::vector<dist::ParameterSpec> specs;
  std::map<const void*, size_t> places;
  for (const auto& [name, variable] : detail::distinct_parameters(parameters)) {
    const bool frozen = !variable.requires_grad();
    const DType grad_dtype =
        !frozen && variable.has_own_grad_dtype() ? variable.grad_dtype() : recipe.grad_dtype;
    WG_REQUIRE(grad_dtype != DType::fp16 || recipe.loss_scaling == LossScaling::dynamic,
               "optimizer: the fp16 gradient of '{}' would underflow; give the recipe dynamic loss scaling",
               name);
    WG_REQUIRE(variable.kept_dtype() != DType::fp16 || recipe.loss_scaling == LossScaling::dynamic,
               "optimizer: small gradients would underflow behind the fp16 weights of '{}'; give the recipe "
               "dynamic loss scaling",
               name);
    places[wg::detail::identity_of(variable)] = specs.size();
    specs.push_back({name, variable.shape(), grad_dtype, frozen});
    if (variable.kept_dtype() != recipe.param_dtype) specs.back().dtype = variable.kept_dtype();
  }

  std::vector<const ParameterGroup*> group_of(specs.size());
  size_t rules = 0;
  for (const ParameterGroup& group : groups) {
    rules += group.rule ? 1 : 0;
    for (const NamedParameter& member : group.parameters) {
      const auto place =
          member.variable.defined() ? places.find(wg::detail::identity_of(member.variable)) : places.end();
      WG_REQUIRE(place != places.end(), "optimizer: a group has '{}', which is not among the parameters",
                 member.name);
      const ParameterGroup* const earlier = std::exchange(group_of[place->second], &group);
      WG_REQUIRE(earlier == nullptr || earlier == &group, "optimizer: '{}' is in two groups", member.name);
      dist::ParameterSpec& spec = specs[place->second];
      if (spec.frozen) continue;
      spec.rule = group.rule ? rules : 0;
      spec.lr_scale = group.lr_scale;
      spec.weight_decay = group.weight_decay;
    }
  }
  return specs;
}

namespace detail {

Setup::Setup(const std::vector<NamedParameter>& named, Rule update_rule, const Options& settings,
             std::shared_ptr<dist::Communicator> ranks)
    : options(settings),
      rules{std::move(update_rule)},
      layout(parameter_specs(named, options.recipe, options.groups), ranks ? ranks->size() : 1,
             options.bucket_elements, options.sharding.zero > 1),
      communicator(std::move(ranks)) {
  for (const NamedParameter& each : distinct_parameters(named)) parameters.push_back(each.variable);
  for (const ParameterGroup& group : options.groups) {
    if (group.rule) rules.push_back(*group.rule);
  }
  std::ranges::for_each(rules, require_valid_rule);
  require_valid_options(options);
  WG_REQUIRE(!std::ranges::all_of(layout.parameters, &dist::ParameterSpec::frozen),
             "optimizer: has no parameter to train");
  if (!communicator) communicator = dist::Communicator::alone(named[0].variable.device());
  for (size_t p = 0; p < parameters.size(); ++p) {
    const dist::ParameterSpec& spec = layout.parameters[p];
    WG_REQUIRE(parameters[p].device() == communicator->device(),
               "optimizer: '{}' is on {}, but the run is on {}", spec.name, parameters[p].device(),
               communicator->device());
    WG_REQUIRE(spec.frozen || !rules[spec.rule].direction || spec.shape.rank() >= 2,
               "optimizer: the rule {} is for matrices, and '{}' has shape {}; give the rule to a group of "
               "matrices",
               rules[spec.rule].name, spec.name, spec.shape);
    WG_REQUIRE(options.sharding.zero == 1 || !parameters[p].grad().defined(),
               "optimizer: '{}' has a gradient already, which stage {} cannot take over; call zero_grad()",
               spec.name, options.sharding.zero);
  }

  // Ranks with different layouts would pair up unrelated collectives, and with other settings would train
  // their shards differently.
  std::string description =
      fmt::format("{} {} {} {} {} {} {}", to_json(header()), layout.elements(), options.clip, options.seed,
                  options.diagnostics, options.loss_scale_interval, options.max_skipped_steps);
  description += fmt::format(" {}", options.weight_decay);
  const std::vector<std::string> all =
      communicator->all_gather_text(checksum(as_bytes(description)), "optimizer set-up");
  for (size_t rank = 1; rank < all.size(); ++rank) {
    WG_REQUIRE(all[rank] == all[0], "optimizer: ranks 0 and {} differ in their parameters, rule or options",
               rank);
  }
}

size_t Setup::index_of(std::string_view parameter) const {
  const auto found = std::ranges::find(layout.parameters, parameter, &dist::ParameterSpec::name);
  WG_REQUIRE(found != layout.parameters.end(), "optimizer: has no parameter '{}'", parameter);
  return found - layout.parameters.begin();
}

StateHeader Setup::header() const {
  const bool scaled = options.recipe.loss_scaling == LossScaling::dynamic;
  StateHeader header = {.recipe = options.recipe,
                        .rule = rules[0].name,
                        .moments = rules[0].moments,
                        .parameters = layout.parameters,
                        .ranks = layout.ranks,
                        .bucket_elements = options.bucket_elements,
                        .loss_scale = scaled ? static_cast<float>(options.initial_loss_scale) : 1,
                        .zero = options.sharding.zero};
  for (size_t r = 1; r < rules.size(); ++r) header.group_rules.push_back({rules[r].name, rules[r].moments});
  std::erase_if(header.parameters, [&](const dist::ParameterSpec& spec) {
    return spec.frozen && (!options.save_frozen || std::ranges::count(options.unsaved, spec.name) > 0);
  });
  return header;
}

float Setup::weight_decay(size_t parameter) const {
  const double usual = layout.parameters[parameter].shape.rank() >= 2 ? options.weight_decay : 0;
  return static_cast<float>(layout.parameters[parameter].weight_decay.value_or(usual));
}

std::vector<kernels::Chunk> Setup::chunks(size_t parameter) const {
  const dist::ParameterSpec& spec = layout.parameters[parameter];
  const RandomKey key = RandomKey(options.seed).fork("stochastic rounding").fork(spec.name);
  const dist::Piece own = layout.piece(parameter, communicator->rank());
  std::vector<kernels::Chunk> result;
  for (int64_t at = 0; at < own.count; at += kernels::kChunkElements) {
    result.push_back({own.offset + at, own.first + at, key, std::min(kernels::kChunkElements, own.count - at),
                      static_cast<float>(spec.lr_scale), weight_decay(parameter)});
  }
  return result;
}

}  // namespace detail
}  // namespace wg::optim
