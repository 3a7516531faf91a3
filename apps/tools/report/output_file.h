// A file that a tool writes its results to, again and again, and that must be nobody else's.
#pragma once

#include <filesystem>
#include <string_view>
#include <vector>

namespace wg::report {

class OutputFile {
 public:
  /// Says whether a file that begins with this text is an earlier result of the same kind.
  using Recognise = bool (*)(std::string_view start);

  /// Make it before the work. Refuses a path that cannot be written, a file that is not empty and is not
  /// recognised, and one that is among `inputs` or in a folder of theirs.
  OutputFile(std::filesystem::path path, Recognise is_own,
             const std::vector<std::filesystem::path>& inputs = {});

  /// Refuses as above, if another file has appeared since.
  void write(std::string_view text) const;

 private:
  void require_own() const;

  std::filesystem::path path_;
  Recognise is_own_;
};

}  // namespace wg::report
