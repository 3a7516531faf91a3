#include <fcntl.h>
#include <sys/mman.h>

#include <widegrad/apps/data/unnamed_file.h>

namespace wg::data {

UnnamedFile::UnnamedFile() : place_("a file in memory"), file_(memfd_create("widegrad", MFD_CLOEXEC)) {
  if (!file_.is_open()) throw_write_error(place_, errno);
}

UnnamedFile::UnnamedFile(const std::filesystem::path& folder) : place_(folder) {
  std::string name = folder / "widegrad-XXXXXX";
  file_ = Descriptor(mkostemp(name.data(), O_CLOEXEC));
  if (!file_.is_open()) throw_write_error(place_, errno);
  std::filesystem::remove(name);
}

void UnnamedFile::append(std::span<const std::byte> bytes) {
  if (const int error = write_all_at(file_.descriptor(), size_, bytes)) throw_write_error(place_, error);
  size_ += std::ssize(bytes);
}

}  // namespace wg::data
