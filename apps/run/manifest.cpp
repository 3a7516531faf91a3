#include <widegrad/apps/run/buffers.h>
#include <widegrad/apps/run/manifest.h>
#include <widegrad/config.h>
#include <widegrad/core/file.h>
#include <widegrad/core/json.h>
#include <widegrad/optim/saved_state.h>

namespace wg::train {
namespace {

constexpr const char* kManifestFormat = "widegrad-checkpoint";

/// These are not compared, and may be absent.
constexpr std::pair<const char*, Facts Manifest::*> kOtherSections[] = {
    {"job", &Manifest::job}, {"loss_watch", &Manifest::loss_watch}};

/// Of the compact JSON of every other member, so that it covers keys which a later release adds. Keys are
/// sorted here at the top level; below that they are written in order.
std::string manifest_checksum(const Json::Members& members) {
  std::map<std::string, Json> sorted(members.begin(), members.end());
  sorted.erase("checksum");
  return checksum(as_bytes(Json(sorted).dump()));
}

Json file_entry(const Manifest::File& file) {
  return Json::object({{"bytes", file.bytes}, {"checksum", file.checksum}, {"name", file.name}});
}

/// The name is known beforehand, so a manifest cannot point outside its folder.
Manifest::File parse_file_entry(const Json& file, const std::string& name) {
  if (file.get<std::string>("name") != name) file["name"].reject("must be " + name);
  return {name, file["bytes"].as_integer(0, INT64_MAX), file.get<std::string>("checksum")};
}

}  // namespace

std::string to_json(const Manifest& manifest) {
  std::vector<Json> files;
  for (const Manifest::File& file : manifest.files) files.push_back(file_entry(file));
  Json::Members members = {{"format", kManifestFormat},     {"version", kCheckpointVersion},
                           {"written_by", WG_VERSION},      {"step", manifest.step},
                           {"position", manifest.position}, {"files", files}};
  if (manifest.buffers) members.emplace_back("buffers", file_entry(*manifest.buffers));
  for (const auto& [name, section] : kManifestSections) members.emplace_back(name, manifest.*section);
  for (const auto& [name, section] : kOtherSections) {
    if (!(manifest.*section).empty()) members.emplace_back(name, manifest.*section);
  }
  if (manifest.fp8_bounds) members.emplace_back("fp8_bounds", true);
  members.emplace_back("tuning", manifest.tuning);
  members.emplace_back("checksum", manifest_checksum(members));
  return Json::object(members).dump(2) + "\n";
}

Facts facts_in(const Json& object, const char* section) {
  Facts facts;
  if (!object.has(section)) return facts;
  for (const auto& [key, value] : object[section].members()) facts[key] = value.as<std::string>();
  return facts;
}

void require_known_version(int64_t version, std::string_view source) {
  WG_REQUIRE(version >= 1, "{}: there is no version {}", source, version);
  if (version <= kCheckpointVersion) return;
  throw UnknownVersion(
      fmt::format("{} has format version {}, and Widegrad {} reads up to version {}; use a newer release, "
                  "or move it away if it is damaged",
                  source, version, WG_VERSION, kCheckpointVersion));
}

Manifest parse_manifest(std::string_view text, const std::string& source) {
  const Json json = Json::parse(text, source);
  if (json.get<std::string>("format") != kManifestFormat)
    json["format"].reject("is not that of a checkpoint");
  require_known_version(json.get<int64_t>("version"), source);

  Manifest manifest{.step = json["step"].as_integer(1, INT64_MAX / 2),
                    .position = json["position"].as_integer(0, INT64_MAX / 2),
                    .tuning = json.get<std::string>("tuning", ""),
                    .fp8_bounds = json.get<bool>("fp8_bounds", false)};
  for (const Json& file : json["files"].elements()) {
    const auto rank = static_cast<int>(manifest.files.size());
    manifest.files.push_back(parse_file_entry(file, optim::state_file_name(rank)));
  }
  if (json.has("buffers")) manifest.buffers = parse_file_entry(json["buffers"], kBuffersFile);
  if (manifest.files.empty()) json["files"].reject("is empty");
  for (const auto& [name, section] : kManifestSections) manifest.*section = facts_in(json, name);
  for (const auto& [name, section] : kOtherSections) manifest.*section = facts_in(json, name);
  WG_REQUIRE(json.get<std::string>("checksum") == manifest_checksum(json.members()),
             "{} does not match its checksum", source);
  return manifest;
}

}  // namespace wg::train
