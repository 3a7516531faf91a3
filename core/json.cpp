#include <algorithm>
#include <cmath>
#include <limits>

#include <nlohmann/json.hpp>

#include <widegrad/core/json.h>
#include <widegrad/core/text.h>

namespace wg {
namespace {

using Tree = nlohmann::ordered_json;

const Tree& tree(const void* node) { return *static_cast<const Tree*>(node); }

/// The library's own insertion searches the whole object for each key.
Tree make_object(std::vector<std::pair<std::string, Tree>> members) {
  return Tree::object_t(std::move_iterator(members.begin()), std::move_iterator(members.end()));
}

/// Builds the tree from the parser's events, so as to stop at a limit before memory or stack runs out.
struct LimitedParser {
  const std::string& source;
  Json::Keys order;
  /// The arrays and objects not yet closed, inside one that takes the result. An array's keys are empty.
  std::vector<std::vector<std::pair<std::string, Tree>>> open{1};
  int64_t values = 0;

  bool add(Tree value) {
    WG_REQUIRE(++values <= kMaxJsonValues, "{}: has more than {} JSON values, which is the limit", source,
               kMaxJsonValues);
    if (open.back().empty() || !open.back().back().second.is_discarded()) open.back().emplace_back();
    open.back().back().second = std::move(value);
    return true;
  }
  bool null() { return add(nullptr); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(int64_t value) { return add(value); }
  bool number_unsigned(uint64_t value) { return add(value); }
  bool number_float(double value, const std::string& /*text*/) { return add(value); }
  bool string(std::string& value) { return add(std::move(value)); }
  static bool binary(Tree::binary_t& /*value*/) { return false; }
  bool key(std::string& name) {
    open.back().emplace_back(std::move(name), Tree::value_t::discarded);
    return true;
  }
  bool start_array(size_t /*size*/) {
    WG_REQUIRE(std::ssize(open) <= kMaxJsonDepth, "{}: nests deeper than {} levels, which is the limit",
               source, kMaxJsonDepth);
    open.emplace_back();
    return true;
  }
  bool start_object(size_t size) { return start_array(size); }
  bool end_array() {
    Tree array = Tree::array();
    for (auto& element : open.back()) array.push_back(std::move(element.second));
    open.pop_back();
    return add(std::move(array));
  }
  bool end_object() {
    auto members = std::move(open.back());
    open.pop_back();
    if (order == Json::Keys::sorted) std::ranges::sort(members, {}, &std::pair<std::string, Tree>::first);
    std::vector<std::string_view> keys;
    keys.reserve(members.size());
    for (const auto& member : members) keys.emplace_back(member.first);
    std::ranges::sort(keys);
    const auto repeated = std::ranges::adjacent_find(keys);
    WG_REQUIRE(repeated == keys.end(), "{}: the key \"{}\" appears twice in one object; keep one", source,
               excerpt(*repeated));
    return add(make_object(std::move(members)));
  }
  bool parse_error(size_t /*offset*/, const std::string& /*token*/, const std::exception& error) const {
    std::string cause = error.what();
    cause.erase(0, cause.find(' ') + 1);  // the library's "[json.exception...] "
    // "Line 1" would contradict a source that names a line of a file.
    constexpr std::string_view kFirstLine = "parse error at line 1, ";
    if (cause.starts_with(kFirstLine)) cause.replace(0, kFirstLine.size(), "parse error at ");
    refuse("{}: is not valid JSON: {}", source, excerpt(cause, 200));
  }
};

/// The keys and indices that lead from `from` to `target`.
std::optional<std::string> path_to(const Tree& from, const Tree& target) {
  if (&from == &target) return "";
  if (!from.is_structured()) return std::nullopt;
  for (const auto& item : from.items()) {
    if (const auto rest = path_to(item.value(), target))
      return (from.is_array() ? "[" + item.key() + "]" : "." + excerpt(item.key())) + *rest;
  }
  return std::nullopt;
}

void require_json_type(const Json& json, bool matches, std::string_view wanted) {
  if (matches) return;
  const std::string got = json.is_array()    ? "an array"
                          : json.is_object() ? "an object"
                                             : excerpt(json.dump());
  json.reject(fmt::format("must be {}, not {}", wanted, got));
}

}  // namespace

struct Json::Document {
  Tree root;
  std::string source;
};

Json::Json(Document&& document)
    : document_(std::make_shared<Document>(std::move(document))), node_(&document_->root) {}
Json::Json(std::nullptr_t) : Json(Document{}) {}
Json::Json(std::string_view text) : Json(Document{replace_invalid_utf8(text)}) {}
Json::Json(double value) : Json(Document{value}) {}
Json::Json(int64_t value) : Json(Document{value}) {}
Json::Json(uint64_t value) : Json(Document{value}) {}
Json::Json(bool value) : Json(Document{value}) {}

Json Json::array(const std::vector<Json>& elements) {
  Tree array = Tree::array();
  for (const Json& element : elements) array.push_back(tree(element.node_));
  return Json(Document{std::move(array)});
}

Json Json::object(const Members& members) {
  std::vector<std::pair<std::string, Tree>> copies;
  for (const auto& [key, value] : members) copies.emplace_back(replace_invalid_utf8(key), tree(value.node_));
  return Json(Document{make_object(std::move(copies))});
}

Json Json::parse(std::string_view text, std::string source, Keys order) {
  WG_REQUIRE(std::ssize(text) <= kMaxJsonBytes, "{}: has {} bytes of JSON, over the limit of {}", source,
             text.size(), kMaxJsonBytes);
  WG_REQUIRE(!text.empty(), "{}: is empty, where JSON is needed", source);
  // The parser would take a zero byte for the end of the text.
  const size_t zero = text.find('\0');
  WG_REQUIRE(zero == text.npos, "{}: is not valid JSON: byte {} is zero", source, zero);
  LimitedParser parser{source, order};
  Tree::sax_parse(text, &parser);
  return Json(Document{std::move(parser.open[0][0].second), std::move(source)});
}

Json Json::read(const std::filesystem::path& path) {
  return parse(read_text(path, kMaxJsonBytes), path.string());
}

bool Json::is_null() const { return tree(node_).is_null(); }
bool Json::is_number() const { return tree(node_).is_number(); }
bool Json::is_string() const { return tree(node_).is_string(); }
bool Json::is_array() const { return tree(node_).is_array(); }
bool Json::is_object() const { return tree(node_).is_object(); }

int64_t Json::as_integer(int64_t low, int64_t high) const {
  const Tree& node = tree(node_);
  const double real = node.is_number() ? node.get<double>() : 0.5;
  const bool whole = node.is_number_unsigned()
                         ? node.get<uint64_t>() <= INT64_MAX
                         : node.is_number_integer() || (std::abs(real) <= 0x1p53 && real == std::trunc(real));
  if (!whole || node.get<int64_t>() < low || node.get<int64_t>() > high)
    require_json_type(*this, false,
                      low == INT64_MIN ? "an integer" : fmt::format("an integer from {} to {}", low, high));
  return node.get<int64_t>();
}

template <class T>
T Json::as() const {
  using Limits = std::numeric_limits<T>;
  const Tree& node = tree(node_);
  if constexpr (std::is_same_v<T, bool>) {
    require_json_type(*this, node.is_boolean(), "true or false");
  } else if constexpr (std::is_same_v<T, std::string>) {
    require_json_type(*this, node.is_string(), "a string");
  } else if constexpr (std::is_floating_point_v<T>) {
    require_json_type(*this, node.is_number(), "a number");
    require_json_type(*this, std::abs(node.get<double>()) <= Limits::max(), "a number that fp32 can hold");
  } else if (std::is_signed_v<T> || !node.is_number_unsigned()) {
    as_integer(Limits::min(), std::min<uint64_t>(Limits::max(), INT64_MAX));
  }
  return node.get<T>();
}
template bool Json::as() const;
template int Json::as() const;
template int64_t Json::as() const;
template uint64_t Json::as() const;
template float Json::as() const;
template double Json::as() const;
template std::string Json::as() const;

bool Json::has(std::string_view key) const {
  require_json_type(*this, is_object(), "an object");
  const auto member = tree(node_).find(key);
  return member != tree(node_).end() && !member->is_null();
}

Json Json::operator[](std::string_view key) const {
  require_json_type(*this, is_object(), "an object");
  const auto member = tree(node_).find(key);
  if (member == tree(node_).end()) reject(fmt::format("lacks the key \"{}\"", excerpt(key)));
  return {document_, &*member};
}

std::vector<Json> Json::elements() const {
  require_json_type(*this, is_array(), "an array");
  std::vector<Json> out;
  for (const Tree& element : tree(node_)) out.push_back({document_, &element});
  return out;
}

Json::Members Json::members() const {
  require_json_type(*this, is_object(), "an object");
  Members out;
  for (const auto& item : tree(node_).items()) out.emplace_back(item.key(), Json(document_, &item.value()));
  return out;
}

std::string Json::dump(int indent) const { return tree(node_).dump(indent); }

std::string Json::line() const {
  std::string text;
  for (const char c : dump(0)) {
    if (c != '\n' || text.back() == ',') text += c == '\n' ? ' ' : c;
  }
  return text;
}

const std::string& Json::source() const { return document_->source; }

std::string Json::where() const {
  const std::string path = path_to(document_->root, tree(node_)).value_or("");
  return document_->source + (path.empty() ? ":" : ": " + path.substr(path[0] == '.' ? 1 : 0));
}

void Json::reject(std::string_view problem) const { refuse("{} {}", where(), problem); }

}  // namespace wg
