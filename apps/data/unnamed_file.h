// A file that no folder lists, so that nothing is left behind however the process ends. Internal.
#pragma once

#include <widegrad/core/file.h>

namespace wg::data {

class UnnamedFile {
 public:
  /// In memory.
  UnnamedFile();
  /// On the disk that holds `folder`.
  explicit UnnamedFile(const std::filesystem::path& folder);

  void append(std::span<const std::byte> bytes);
  /// Opens it while this object lives. A map of it stays valid after that.
  std::filesystem::path path() const { return file_.path(); }

 private:
  std::filesystem::path place_;  // for messages
  Descriptor file_;
  int64_t size_ = 0;
};

}  // namespace wg::data
