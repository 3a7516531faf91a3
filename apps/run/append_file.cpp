#include <cerrno>

#include <fcntl.h>
#include <unistd.h>

#include <widegrad/apps/run/append_file.h>

namespace wg::train {

AppendFile::AppendFile(std::filesystem::path path, int64_t keep_bytes)
    : path_(std::move(path)),
      size_(keep_bytes),
      file_(open(path_.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666)) {
  if (!file_.is_open() || ftruncate(file_.descriptor(), size_) != 0) throw_write_error(path_, errno);
}

void AppendFile::append(std::string_view record) {
  if (const int error = write_all_at(file_.descriptor(), size_, as_bytes(record)))
    throw_write_error(path_, ftruncate(file_.descriptor(), size_) == 0 ? error : errno);
  size_ += static_cast<int64_t>(record.size());
}

void AppendFile::sync() {
  if (fdatasync(file_.descriptor()) != 0) throw_write_error(path_, errno);
}

}  // namespace wg::train
