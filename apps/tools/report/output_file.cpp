#include <algorithm>

#include <widegrad/apps/tools/report/output_file.h>
#include <widegrad/core/file.h>

namespace wg::report {

namespace fs = std::filesystem;

OutputFile::OutputFile(fs::path path, Recognise is_own, const std::vector<fs::path>& inputs)
    : path_(std::move(path)), is_own_(is_own) {
  std::error_code ignored;
  for (fs::path place = fs::canonical(path_, ignored); place.has_filename(); place = place.parent_path()) {
    const auto is_place = [&](const fs::path& input) { return fs::equivalent(input, place, ignored); };
    WG_REQUIRE(std::ranges::none_of(inputs, is_place),
               "{} is part of the input, and would be lost; choose another --out", path_.string());
  }
  AtomicFile(path_).write("");
  require_own();
}

void OutputFile::require_own() const {
  if (!path_exists(path_)) return;
  const std::string start = InputFile(path_).read(4096);
  WG_REQUIRE(start.empty() || is_own_(start),
             "{} is not a page or result that this command wrote, and would be lost; choose another --out",
             path_.string());
}

void OutputFile::write(std::string_view text) const {
  require_own();
  write_file(path_, text);
}

}  // namespace wg::report
