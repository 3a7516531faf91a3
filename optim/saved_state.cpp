#include <algorithm>
#include <charconv>
#include <set>

#include <fmt/ranges.h>

#include <widegrad/core/json.h>
#include <widegrad/core/text.h>
#include <widegrad/core/threads.h>
#include <widegrad/kernels/update.h>
#include <widegrad/optim/saved_state.h>

namespace wg::optim {
namespace {

constexpr int kStateVersion = 2;
constexpr const char* kHeaderKey = "widegrad.optimizer";
constexpr const char* kRankKey = "widegrad.rank";

const std::string& state_metadata(const SafetensorsReader& file, const char* key) {
  const auto found = file.metadata().find(key);
  WG_REQUIRE(found != file.metadata().end(), "{}: not optimizer state: its metadata lacks '{}'",
             file.file().path().string(), key);
  return found->second;
}

/// parse(), with the place of `value` added to any refusal.
template <class Parse>
auto parse_at(const Json& value, Parse parse) {
  try {
    return parse();
  } catch (const InputError& error) {
    value.reject(fmt::format("is not valid: {}", error.what()));
  }
}

std::vector<std::string> parse_moments(const Json& json) {
  std::vector<std::string> moments;
  for (const Json& moment : json.elements()) moments.push_back(moment.as<std::string>());
  if (moments.size() > kernels::kMaxMoments) json.reject("has too many entries");
  return moments;
}

std::string describe_rule(const SavedRule& rule) {
  return fmt::format("{}({})", excerpt(rule.name), excerpt(fmt::to_string(fmt::join(rule.moments, ", "))));
}

dist::ParameterSpec parse_spec(const Json& json, size_t group_rules) {
  std::vector<int64_t> sizes;
  for (const Json& size : json["shape"].elements()) sizes.push_back(size.as_integer(0, INT64_MAX));
  dist::ParameterSpec spec = {.name = json.get<std::string>("name"), .frozen = json.get<bool>("frozen")};
  spec.rule = json["rule"].as_integer(0, static_cast<int64_t>(group_rules));
  const auto grad_dtype = json.get<std::string>("grad_dtype");
  spec.lr_scale = json.get<double>("lr_scale", 1);
  if (json.has("weight_decay")) spec.weight_decay = json.get<double>("weight_decay");
  return parse_at(json, [&] {
    spec.shape = Shape(sizes);
    spec.shape.numel();
    spec.grad_dtype = parse_dtype(grad_dtype);
    if (json.has("dtype"))
      spec.dtype = require_float("a weight", parse_dtype(json.get<std::string>("dtype")));
    return spec;
  });
}

/// A header of any version, as the newest has it. Version 1 has no rules for groups.
Json migrate_header(const Json& json) {
  const auto version = json.get<int64_t>("version");
  if (version == kStateVersion) return json;
  if (version != 1)
    json["version"].reject(fmt::format("is not 1 or {}; the state needs a newer Widegrad", kStateVersion));
  const auto with = [](const Json& object, const std::map<std::string, Json>& changes) {
    const Json::Members members = object.members();
    std::map<std::string, Json> all = changes;
    all.insert(members.begin(), members.end());
    return Json(all);
  };
  std::vector<Json> parameters = json["parameters"].elements();
  for (Json& parameter : parameters) parameter = with(parameter, {{"rule", 0}});
  return Json::parse(with(json, {{"parameters", parameters}, {"group_rules", std::vector<Json>()}}).dump(),
                     json.source());
}

StateHeader parse_state_header(const SafetensorsReader& file) {
  const Json json =
      migrate_header(Json::parse(state_metadata(file, kHeaderKey), file.file().path().string()));
  StateHeader header;
  const auto recipe = json.get<std::string>("recipe");
  header.recipe = parse_at(json["recipe"], [&] { return parse_recipe(recipe); });
  header.rule = json.get<std::string>("rule");
  header.moments = parse_moments(json["moments"]);
  for (const Json& rule : json["group_rules"].elements())
    header.group_rules.push_back({rule.get<std::string>("rule"), parse_moments(rule["moments"])});
  if (json.has("zero")) header.zero = static_cast<int>(json["zero"].as_integer(1, 3));
  std::set<std::string> names;
  for (const Json& parameter : json["parameters"].elements()) {
    header.parameters.push_back(parse_spec(parameter, header.group_rules.size()));
    if (!names.insert(header.parameters.back().name).second) parameter.reject("repeats a name");
  }
  header.ranks = static_cast<int>(json["ranks"].as_integer(1, INT32_MAX));
  header.bucket_elements = json["bucket_elements"].as_integer(1, INT64_MAX);
  const auto count = [&](std::string_view key) { return json[key].as_integer(0, INT64_MAX / 4); };
  header.updates = count("updates");
  header.skipped_steps = count("skipped_steps");
  header.skipped_in_row = count("skipped_in_row");
  header.steps_at_scale = count("steps_at_scale");
  header.loss_scale = json.get<float>("loss_scale");
  if (header.loss_scale < kernels::StepPolicy::kMinLossScale ||
      header.loss_scale > kernels::StepPolicy::kMaxLossScale) {
    json["loss_scale"].reject("is out of range");
  }
  return header;
}

bool is_scale(const Recipe& recipe, std::string_view kind) {
  return recipe.moment_dtype == DType::int8 && kind.ends_with(kScaleKindEnd);
}

/// The dtype of one of a parameter's arrays; none if it has no such array.
std::optional<DType> stored_dtype(const Recipe& of_run, const dist::ParameterSpec& spec,
                                  std::string_view kind) {
  const Recipe recipe = of_run.with_own(spec.dtype);
  if (kind == "weight") return recipe.param_dtype;
  if (spec.frozen || (kind == "master" && recipe.master == Master::none)) return std::nullopt;
  if (is_scale(recipe, kind)) return DType::bf16;
  return kind == "master" ? kernels::master_dtype(recipe.master) : recipe.moment_dtype;
}

const dist::ParameterSpec* find_spec(const StateHeader& header, std::string_view name) {
  const auto found = std::ranges::find(header.parameters, name, &dist::ParameterSpec::name);
  return found == header.parameters.end() ? nullptr : &*found;
}

}  // namespace

SavedRule StateHeader::rule_of(const dist::ParameterSpec& parameter) const {
  return parameter.rule == 0 ? SavedRule{rule, moments} : group_rules.at(parameter.rule - 1);
}

std::vector<std::string> StateHeader::kinds(const dist::ParameterSpec& parameter) const {
  std::vector<std::string> names = rule_of(parameter).moments;
  for (size_t k = 0, count = names.size(); recipe.moment_dtype == DType::int8 && k < count; ++k)
    names.push_back(names[k] + std::string(kScaleKindEnd));
  names.insert(names.begin(), {"weight", "master"});
  return names;
}

std::string to_json(const StateHeader& header) {
  std::vector<Json> parameters, rules;
  parameters.reserve(header.parameters.size());
  for (const dist::ParameterSpec& spec : header.parameters) {
    Json::Members fields = {{"name", spec.name},
                            {"shape", std::vector(spec.shape.begin(), spec.shape.end())},
                            {"grad_dtype", to_string(spec.grad_dtype)},
                            {"frozen", spec.frozen},
                            {"rule", static_cast<int64_t>(spec.rule)}};
    if (spec.dtype) fields.emplace_back("dtype", to_string(*spec.dtype));
    if (spec.lr_scale != 1) fields.emplace_back("lr_scale", spec.lr_scale);
    if (spec.weight_decay) fields.emplace_back("weight_decay", *spec.weight_decay);
    parameters.push_back(Json::object(fields));
  }
  rules.reserve(header.group_rules.size());
  for (const auto& [name, moments] : header.group_rules)
    rules.push_back(Json::object({{"rule", name}, {"moments", moments}}));
  Json::Members members = {{"version", kStateVersion},
                           {"recipe", to_string(header.recipe)},
                           {"rule", header.rule},
                           {"moments", header.moments},
                           {"ranks", header.ranks},
                           {"bucket_elements", header.bucket_elements},
                           {"updates", header.updates},
                           {"skipped_steps", header.skipped_steps},
                           {"skipped_in_row", header.skipped_in_row},
                           {"steps_at_scale", header.steps_at_scale},
                           {"loss_scale", header.loss_scale},
                           {"parameters", parameters},
                           {"group_rules", rules}};
  if (header.zero > 1) members.emplace_back("zero", header.zero);
  return Json::object(members).dump();
}

std::string state_file_name(int rank) { return fmt::format("rank-{:05}.safetensors", rank); }

void reserve_pieces(const std::vector<StatePiece>& pieces, std::vector<StatePiece>& copies) {
  copies.resize(pieces.size());
  for (size_t i = 0; i < pieces.size(); ++i) {
    const Tensor &from = pieces[i].values, earlier = copies[i].values;
    const bool fits = earlier.defined() && earlier.shape() == from.shape() && earlier.dtype() == from.dtype();
    const Tensor values = fits ? earlier : Tensor::empty(from.shape(), from.dtype(), Device::cpu());
    copies[i] = {pieces[i].parameter, pieces[i].kind, pieces[i].first, values};
  }
}

void copy_pieces(const std::vector<StatePiece>& pieces, std::vector<StatePiece>& copies) {
  constexpr int64_t kPart = 4 << 20;
  reserve_pieces(pieces, copies);
  std::vector<std::pair<std::byte*, std::span<const std::byte>>> parts;
  for (size_t i = 0; i < pieces.size(); ++i) {
    const Tensor &from = pieces[i].values, &to = copies[i].values;
    if (from.device().is_cuda()) to.copy_from(from);
    for (int64_t at = 0; from.device().is_cpu() && at < from.nbytes(); at += kPart)
      parts.emplace_back(to.mutable_bytes() + at,
                         std::span(from.bytes() + at, std::min(kPart, from.nbytes() - at)));
  }
  wg::detail::run_parts(std::ssize(parts),
                        [&](int64_t i) { std::ranges::copy(parts[i].second, parts[i].first); });
}

std::string write_state_file(const std::filesystem::path& folder, const StateHeader& header, int rank,
                             const std::vector<StatePiece>& pieces) {
  std::map<std::string, Tensor> tensors;
  for (const StatePiece& piece : pieces) {
    tensors[fmt::format("{}:{}:{}", piece.parameter, piece.kind, piece.first)] = piece.values;
  }
  make_folder(folder);
  return save_safetensors(folder / state_file_name(rank), tensors,
                          {{kHeaderKey, to_json(header)}, {kRankKey, std::to_string(rank)}});
}

SavedState::SavedState(const std::filesystem::path& folder) : folder_(folder) {
  for (int rank = 0; rank < header_.ranks; ++rank) {
    const std::filesystem::path path = folder / state_file_name(rank);
    const SafetensorsReader& file = files_.emplace_back(path);
    if (rank == 0) header_ = parse_state_header(file);
    WG_REQUIRE(state_metadata(file, kHeaderKey) == state_metadata(files_[0], kHeaderKey),
               "{}: comes from another run or step than {}", path.string(), state_file_name(0));
    WG_REQUIRE(state_metadata(file, kRankKey) == std::to_string(rank), "{}: holds the state of rank {}",
               path.string(), excerpt(state_metadata(file, kRankKey)));
    index(rank);
  }
  require_complete();
}

void SavedState::index(size_t file) {
  const std::string path = files_[file].file().path().string();
  for (const auto& [key, tensor] : files_[file].tensors()) {
    // A parameter's name may hold colons, so the key is split from the right.
    const size_t second = key.rfind(':');
    const size_t first =
        second == std::string::npos || second == 0 ? std::string::npos : key.rfind(':', second - 1);
    int64_t offset = -1;
    if (first != std::string::npos) std::from_chars(key.data() + second + 1, key.data() + key.size(), offset);
    WG_REQUIRE(offset >= 0 && key.substr(second + 1) == std::to_string(offset) && tensor.shape.rank() == 1,
               "{}: '{}' is not a flat tensor named PARAMETER:KIND:OFFSET", path, excerpt(key));
    Parts& parts = parts_[{key.substr(0, first), key.substr(first + 1, second - first - 1)}];
    WG_REQUIRE(parts.emplace(offset, Part{file, key, tensor.shape[0]}).second,
               "{}: another rank's file has '{}' too", path, excerpt(key));
  }
}

void SavedState::require_complete() const {
  size_t arrays = 0;
  for (const dist::ParameterSpec& spec : header_.parameters) {
    for (const std::string& kind : header_.kinds(spec)) {
      const std::optional<DType> dtype = stored_dtype(header_.recipe, spec, kind);
      if (!dtype || spec.shape.numel() == 0) continue;
      const auto require = [&](bool condition, std::string_view problem) {
        WG_REQUIRE(condition, "{}: the {} of '{}' {}", folder_.string(), excerpt(kind), excerpt(spec.name),
                   problem);
      };
      const auto found = parts_.find({spec.name, kind});
      require(found != parts_.end(), "is missing");
      int64_t end = 0;
      for (const auto& [first, part] : found->second) {
        require(first == end, "has a gap or an overlap");
        require(files_[part.file].at(part.key).dtype == dtype, fmt::format("is not stored as {}", *dtype));
        end += part.count;
      }
      require(end == ceil_div(spec.shape.numel(), is_scale(header_.recipe, kind) ? kernels::kMomentGroup : 1),
              fmt::format("has {} elements, but its shape is {}", end, spec.shape));
      ++arrays;
    }
  }
  WG_REQUIRE(arrays == parts_.size(), "{}: has tensors that its header does not describe", folder_.string());
}

void SavedState::require_like(const StateHeader& expected) const {
  const std::string folder = folder_.string();
  WG_REQUIRE(header_.recipe == expected.recipe, "{}: was saved with the recipe {}, not {}", folder,
             header_.recipe, expected.recipe);
  for (const dist::ParameterSpec& spec : expected.parameters) {
    const dist::ParameterSpec* saved = find_spec(header_, spec.name);
    WG_REQUIRE(saved != nullptr, "{}: lacks the model's parameter '{}'", folder, spec.name);
    WG_REQUIRE(saved->shape == spec.shape, "{}: '{}' has shape {}, but the model's has {}", folder, spec.name,
               saved->shape, spec.shape);
    WG_REQUIRE(saved->frozen == spec.frozen,
               "{}: '{}' was {}, but the model's is not; to change that, start a new run from these weights",
               folder, spec.name, saved->frozen ? "frozen" : "trained");
    WG_REQUIRE(saved->dtype == spec.dtype, "{}: '{}' was saved in {}, not {}", folder, spec.name,
               saved->dtype.value_or(header_.recipe.param_dtype),
               spec.dtype.value_or(header_.recipe.param_dtype));
    WG_REQUIRE(spec.frozen || header_.rule_of(*saved) == expected.rule_of(spec),
               "{}: '{}' was saved with the rule {}, not {}", folder, spec.name,
               describe_rule(header_.rule_of(*saved)), describe_rule(expected.rule_of(spec)));
  }
  for (const dist::ParameterSpec& spec : header_.parameters) {
    WG_REQUIRE(find_spec(expected, spec.name) != nullptr, "{}: has the parameter '{}', which the model lacks",
               folder, excerpt(spec.name));
  }
}

void SavedState::require_unchanged() const {
  for (const SafetensorsReader& file : files_) file.file().require_unchanged();
}

void SavedState::read_into(const Tensor& out, const std::string& parameter, const std::string& kind,
                           int64_t first) const {
  if (out.numel() == 0) return;
  const auto found = parts_.find({parameter, kind});
  WG_REQUIRE(found != parts_.end(), "{}: has no {} for '{}'", folder_.string(), kind, parameter);
  const auto& [last_first, last] = *found->second.rbegin();
  WG_REQUIRE(first >= 0 && first <= last_first + last.count - out.numel(),
             "{}: '{}' lacks {} elements from {} on", folder_.string(), parameter, out.numel(), first);
  const Tensor flat = out.view({out.numel()});
  for (const auto& [part_first, part] : found->second) {
    const int64_t begin = std::max(first, part_first),
                  end = std::min(first + out.numel(), part_first + part.count);
    if (begin < end)
      files_[part.file].read_into(flat.slice(0, begin - first, end - first), part.key, begin - part_first);
  }
}

std::map<std::string, Tensor> SavedState::weights() const {
  std::map<std::string, Tensor> all;
  for (const dist::ParameterSpec& spec : header_.parameters)
    all[spec.name] = weight(spec.name, 0, spec.shape.numel()).view(spec.shape);
  return all;
}

Tensor SavedState::weight(const std::string& parameter) const {
  const dist::ParameterSpec* spec = find_spec(header_, parameter);
  WG_REQUIRE(spec != nullptr, "{}: has no parameter '{}'", folder_.string(), parameter);
  return weight(parameter, 0, spec->shape.numel()).view(spec->shape);
}

Tensor SavedState::weight(const std::string& parameter, int64_t first, int64_t count) const {
  const dist::ParameterSpec* spec = find_spec(header_, parameter);
  WG_REQUIRE(spec != nullptr, "{}: has no parameter '{}'", folder_.string(), parameter);
  const auto read = [&](const std::string& kind) {
    const std::optional<DType> dtype = stored_dtype(header_.recipe, *spec, kind);
    if (!dtype) return Tensor();
    Tensor array = Tensor::empty({count}, *dtype);
    read_into(array, parameter, kind, first);
    return array;
  };
  Tensor values = Tensor::empty({count});
  const Tensor master = read("master");
  kernels::load_precise(read("weight"), master,
                        master.defined() ? header_.recipe.with_own(spec->dtype).master : Master::none,
                        values);
  require_unchanged();
  return values;
}

}  // namespace wg::optim
