// Writing files, and holding folders.
#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <system_error>

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <widegrad/core/file.h>
#include <widegrad/core/log.h>
#include <widegrad/core/text.h>

namespace wg {
namespace {

std::filesystem::path folder_of(const std::filesystem::path& path) {
  return path.has_parent_path() ? path.parent_path() : ".";
}

/// Removes the temporary files PREFIXPID-N.tmp that no writer has locked, and the later files of their sets.
/// Returns whether a writer has locked any.
bool remove_abandoned(const std::filesystem::path& folder, const std::string& prefix) {
  bool in_use = false;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(folder, ignored)) {
    const std::string name = entry.path().filename();
    int end = 0;
    if (name.starts_with(prefix)) std::sscanf(name.c_str() + prefix.size(), "%*[0-9]-%*[0-9].tmp%n", &end);
    if (end == 0) continue;
    const Descriptor first(open((folder / name.substr(0, prefix.size() + end)).c_str(), O_RDWR | O_CLOEXEC));
    if (first.is_open() ? flock(first.descriptor(), LOCK_EX | LOCK_NB) == 0 : errno == ENOENT)
      unlink(entry.path().c_str());
    else if (errno == EWOULDBLOCK)
      in_use = true;
  }
  return in_use;
}

std::string temporary_prefix(const std::filesystem::path& path) {
  return fmt::format(".{}.", path.filename().string().substr(0, 200));
}

/// Without links, dots or a last slash.
std::filesystem::path plain_path(const std::filesystem::path& path) {
  std::error_code error;
  const std::filesystem::path full = absolute(path, error), real = weakly_canonical(full, error);
  return ((error ? full.lexically_normal() : real) / "").parent_path();
}

bool lies_in(const std::filesystem::path& path, const std::filesystem::path& folder) {
  return std::ranges::mismatch(folder, path).in1 == folder.end();
}

}  // namespace

int write_all_at(int descriptor, int64_t offset, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t written = pwrite(descriptor, bytes.data(), bytes.size(), offset);
    if (written < 0 && errno == EINTR) continue;
    if (written < 0) return errno;
    bytes = bytes.subspan(written);
    offset += written;
  }
  return 0;
}

void throw_write_error(const std::filesystem::path& path, int error) {
  const std::string name = shown_path(path), cause = std::generic_category().message(error);
  switch (error) {
    case ENOSPC:
    case EDQUOT:
      fail("{}: cannot be written: the disk is full ({}); free some space", name, cause);
    case EFBIG:
      fail("{}: cannot be written: {}; check `ulimit -f` and the file system's limit", name, cause);
    case EACCES:
    case EPERM:
    case EROFS:
      refuse("{}: cannot be written: its folder is read-only ({}); choose another place", name, cause);
    case ENOENT:
      refuse("{}: cannot be written: the folder {} does not exist", name, shown_path(folder_of(path)));
    case EEXIST:
    case EISDIR:
    case ELOOP:
    case ENAMETOOLONG:
    case ENOTDIR:
    case EINVAL:
      refuse("{}: cannot be written: {}; choose another path", name, cause);
    default:
      fail("{}: cannot be written: {}", name, cause);
  }
}

AtomicFile::AtomicFile(std::filesystem::path path, Access access) : path_(std::move(path)), access_(access) {
  const std::string prefix = temporary_prefix(path_);
  remove_abandoned(folder_of(path_), prefix);
  create(prefix, ".tmp");
}

AtomicFile::AtomicFile(std::filesystem::path path, const AtomicFile& first)
    : path_(std::move(path)), access_(first.access_) {
  create(first.temporary_.filename().string() + ".", "");
}

void AtomicFile::create(const std::string& prefix, std::string_view suffix) {
  std::error_code ignored;
  const auto status = std::filesystem::status(path_, ignored);
  WG_REQUIRE(path_.has_filename() && (!exists(status) || is_regular_file(status)),
             "{}: is a folder or a device; give the name of a file to write", shown_path(path_));
  const mode_t mode = access_ == Access::owner ? 0600
                      : exists(status)         ? (static_cast<mode_t>(status.permissions()) & 0066) | 0600
                                               : 0666;
  static std::atomic<int> serial = 0;
  // Until the new file is locked, another writer may take it for abandoned.
  do {
    temporary_ = folder_of(path_) / fmt::format("{}{}-{}{}", prefix, getpid(), serial++, suffix);
    file_ = Descriptor(open(temporary_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode));
    if (!file_.is_open() && errno != EEXIST) throw_write_error(path_, errno);
  } while (!file_.is_open() || (flock(file_.descriptor(), LOCK_EX) == 0 && !path_exists(temporary_)));
}

AtomicFile::~AtomicFile() {
  if (!temporary_.empty()) unlink(temporary_.c_str());
}

void AtomicFile::write(std::span<const std::byte> bytes) {
  if (const int error = write_all_at(file_.descriptor(), size_, bytes)) throw_write_error(path_, error);
  size_ += std::ssize(bytes);
}

void AtomicFile::overwrite(int64_t offset, std::span<const std::byte> bytes) {
  WG_REQUIRE(offset >= 0 && offset <= size_ - std::ssize(bytes), "{}: cannot overwrite {} bytes at {} of {}",
             path_.string(), bytes.size(), offset, size_);
  if (const int error = write_all_at(file_.descriptor(), offset, bytes)) throw_write_error(path_, error);
}

void AtomicFile::close() {
  if (!file_.is_open()) return;
  // A network file system may report a full disk only at fsync or close.
  const int descriptor = file_.descriptor();
  if (fsync(descriptor) != 0) throw_write_error(path_, errno);
  std::construct_at(&file_);  // skips ~Descriptor(), whose close() drops the error
  if (::close(descriptor) != 0) throw_write_error(path_, errno);
}

void AtomicFile::commit() {
  const Descriptor keeps_the_lock(fcntl(file_.descriptor(), F_DUPFD_CLOEXEC, 0));
  close();
  if (rename(temporary_.c_str(), path_.c_str()) != 0) throw_write_error(path_, errno);
  temporary_.clear();
  sync_folder(folder_of(path_));
}

bool is_being_written(const std::filesystem::path& path) {
  return remove_abandoned(folder_of(path), temporary_prefix(path));
}

void write_file(const std::filesystem::path& path, std::string_view bytes) {
  AtomicFile file(path);
  file.write(bytes);
  file.commit();
}

void make_folder(const std::filesystem::path& folder) {
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (error) throw_write_error(folder, error.value());
}

Descriptor open_folder(const std::filesystem::path& folder) {
  Descriptor opened(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!opened.is_open()) throw_write_error(folder, errno);
  return opened;
}

void sync_folder(const std::filesystem::path& folder) {
  const Descriptor opened = open_folder(folder);
  // Some file systems have no way to sync a folder.
  if (fsync(opened.descriptor()) != 0 && errno != EINVAL && errno != ENOTSUP)
    throw_write_error(folder, errno);
}

std::string shown_path(const std::filesystem::path& path) {
  std::string text = path;
  if (!text.starts_with(Descriptor::kPaths)) return text;
  const std::string link = text.substr(0, text.find('/', std::strlen(Descriptor::kPaths)));
  std::error_code ignored;
  const std::filesystem::path name = std::filesystem::read_symlink(link, ignored);
  const std::string relative = name.lexically_proximate(std::filesystem::current_path(ignored));
  return (relative.starts_with("..") ? name.string() : relative) + text.substr(link.size());
}

std::string shareable_path(const std::filesystem::path& path) {
  const std::filesystem::path full = plain_path(path), here = plain_path(".");
  const char* const home = std::getenv("HOME");
  const bool through_root = std::distance(full.begin(), std::ranges::mismatch(full, here).in1) < 2;
  const bool into_home =
      home != nullptr && lies_in(full, plain_path(home)) && !lies_in(here, plain_path(home));
  return through_root || into_home ? full.filename() : full.lexically_relative(here);
}

FolderLock::FolderLock(const std::filesystem::path& folder)
    : path_(folder / ".lock"), file_(open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666)) {
  if (!file_.is_open()) throw_write_error(path_, errno);
  char text[256] = {};
  if (flock(file_.descriptor(), LOCK_EX | LOCK_NB) != 0) {
    WG_REQUIRE(errno != EWOULDBLOCK, "{}: is in use by {}; wait for it to end, or choose another folder",
               shown_path(folder),
               pread(file_.descriptor(), text, sizeof text - 1, 0) > 0 ? excerpt(text) : "another process");
    logging::warning("{}: this file system has no locks; take care that only one process uses the folder",
                     shown_path(folder));
  }
  // The name serves only the message above, so failing to write it does no harm.
  gethostname(text, sizeof text - 1);
  if (ftruncate(file_.descriptor(), 0) == 0) {
    write_all_at(file_.descriptor(), 0, as_bytes(fmt::format("process {} on {}", getpid(), text)));
  }
}

bool FolderLock::held() const {
  std::error_code ignored;
  return std::filesystem::equivalent(file_.path(), path_, ignored);
}

}  // namespace wg
