// JSON values: parsed within limits, read with errors that name the file and the key, built, and written.
// nlohmann's tree holds them, and stays out of this header.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <widegrad/core/error.h>

namespace wg {

inline constexpr int64_t kMaxJsonBytes = 100'000'000;
inline constexpr int64_t kMaxJsonValues = 4'000'000;
inline constexpr int kMaxJsonDepth = 64;

/// A cheap handle to a value that never changes. Whatever is missing or of another type is refused.
class Json {
 public:
  using Members = std::vector<std::pair<std::string, Json>>;

  Json(std::nullptr_t = nullptr);
  Json(std::string_view text);
  Json(const std::string& text) : Json(std::string_view(text)) {}
  Json(const char* text) : Json(std::string_view(text)) {}
  /// A number that is not finite is written as null.
  Json(double value);
  Json(int64_t value);
  Json(uint64_t value);
  Json(int value) : Json(int64_t{value}) {}
  Json(bool value);
  Json(const void*) = delete;  // it would pass for true
  template <class T>
  Json(const std::optional<T>& value) : Json(value ? Json(*value) : Json()) {}
  template <class T>
  Json(const std::map<std::string, T>& values) : Json(object({values.begin(), values.end()})) {}
  template <class T>
  Json(const std::vector<T>& values) : Json(array({values.begin(), values.end()})) {}
  static Json array(const std::vector<Json>& elements);
  /// The keys are distinct, and are written in this order.
  static Json object(const Members& members);

  enum class Keys { sorted, as_written };
  /// Parses UTF-8. `source` names it in messages. A key that an object repeats is refused.
  static Json parse(std::string_view text, std::string source, Keys order = Keys::sorted);
  /// Parses a file, which may have a byte-order mark or be UTF-16.
  static Json read(const std::filesystem::path& path);

  bool is_null() const;
  bool is_number() const;
  bool is_string() const;
  bool is_array() const;
  bool is_object() const;

  /// T is bool, int, int64_t, uint64_t, float, double or std::string. An integer may be written as 12.0.
  template <class T>
  T as() const;
  /// An integer from `low` to `high`, both included.
  int64_t as_integer(int64_t low, int64_t high) const;

  /// True when this object has `key` and its value is not null.
  bool has(std::string_view key) const;
  Json operator[](std::string_view key) const;
  template <class T>
  T get(std::string_view key) const {
    return (*this)[key].template as<T>();
  }
  /// `fallback` when the key is missing or null.
  template <class T>
  T get(std::string_view key, T fallback) const {
    return has(key) ? get<T>(key) : std::move(fallback);
  }

  /// An array's elements.
  std::vector<Json> elements() const;
  /// An object's members. Those of a parsed one are sorted by key, unless parse() was told otherwise.
  Members members() const;

  /// This value as JSON: compact, or indented by that many spaces. Malformed UTF-8 becomes U+FFFD.
  std::string dump(int indent = -1) const;
  /// The same on one line, with a space after each comma and colon.
  std::string line() const;
  /// What names the whole document in messages.
  const std::string& source() const;
  /// Such as "config.json: rope_scaling.factor". It searches the document, so call it only to report.
  std::string where() const;
  /// Throws InputError with where(), a space and `problem`, such as "must be even".
  [[noreturn]] void reject(std::string_view problem) const;

 private:
  struct Document;
  Json(std::shared_ptr<const Document> document, const void* node)
      : document_(std::move(document)), node_(node) {}
  explicit Json(Document&& document);

  std::shared_ptr<const Document> document_;
  const void* node_;  // in the document's tree
};

}  // namespace wg
