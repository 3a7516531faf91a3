// A log file that grows by whole records. Internal.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string_view>

#include <widegrad/core/file.h>

namespace wg::train {

class AppendFile {
 public:
  /// Opens or creates the file, and cuts it down to its first `keep_bytes`.
  AppendFile(std::filesystem::path path, int64_t keep_bytes);

  /// There is no buffer, so a kill loses nothing. A write that fails is taken back.
  void append(std::string_view record);
  /// What was appended survives a power cut once this returns.
  void sync();

 private:
  std::filesystem::path path_;
  int64_t size_;
  Descriptor file_;
};

}  // namespace wg::train
