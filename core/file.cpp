// Reading files, and checksums.
#include <system_error>

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include <widegrad/core/file.h>

namespace wg {
namespace {

[[noreturn]] void refuse_unreadable(const std::filesystem::path& path, int error) {
  std::error_code ignored;
  if (error == ENOENT && std::filesystem::is_symlink(path, ignored)) {
    refuse("{}: is a link to a file that does not exist; copy the file itself", shown_path(path));
  }
  if (error == ENOENT) refuse("{}: no such file; check the path", shown_path(path));
  refuse("{}: cannot be read: {}", shown_path(path), std::generic_category().message(error));
}

}  // namespace

Descriptor::~Descriptor() {
  if (is_open()) close(descriptor_);
}

bool path_exists(const std::filesystem::path& path) {
  std::error_code ignored;
  return exists(symlink_status(path, ignored));
}

InputFile::InputFile(std::filesystem::path path, int64_t limit)
    // Without O_NONBLOCK, opening a pipe waits for a writer.
    : path_(std::move(path)), file_(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  struct stat status = {};
  if (!file_.is_open() || fstat(file_.descriptor(), &status) != 0) refuse_unreadable(path_, errno);
  WG_REQUIRE(!S_ISDIR(status.st_mode), "{}: is a folder, where a file is needed", shown_path(path_));
  WG_REQUIRE(S_ISREG(status.st_mode), "{}: is a pipe or a device; save it as a file first",
             shown_path(path_));
  WG_REQUIRE(status.st_size <= limit, "{}: has {} bytes, over the limit of {} for such a file",
             shown_path(path_), status.st_size, limit);
  absolute_path_ = absolute(path_);
  size_ = status.st_size;
  identity_ = {status.st_dev, status.st_ino};
  modified_ = {status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
}

std::string InputFile::read(int64_t count) {
  std::string bytes(std::min(count, size_), '\0');
  size_t filled = 0;
  while (const ssize_t got = ::read(file_.descriptor(), bytes.data() + filled, bytes.size() - filled)) {
    if (got < 0 && errno != EINTR) refuse_unreadable(path_, errno);
    filled += std::max<ssize_t>(got, 0);
  }
  bytes.resize(filled);
  return bytes;
}

void InputFile::require_unchanged() const {
  struct stat now = {};
  // A file that was removed or renamed over lives on, unchanged.
  if (stat(absolute_path_.c_str(), &now) != 0 || identity_ != std::pair(now.st_dev, now.st_ino)) return;
  WG_REQUIRE(now.st_size == size_ && modified_ == std::pair(now.st_mtim.tv_sec, now.st_mtim.tv_nsec),
             "{}: changed while in use{}; restore it and start again", shown_path(path_),
             now.st_size == size_ ? "" : fmt::format(", from {} to {} bytes", size_, now.st_size));
}

std::string read_file(const std::filesystem::path& path, int64_t limit) {
  return InputFile(path, limit).read(limit);
}

Checksum::Checksum() : state_(XXH3_createState(), [](XXH3_state_t* state) { XXH3_freeState(state); }) {
  WG_ENSURE(XXH3_64bits_reset(state_.get()) == XXH_OK, "no memory for a checksum");
}

void Checksum::add(std::span<const std::byte> bytes) {
  if (!bytes.empty()) XXH3_64bits_update(state_.get(), bytes.data(), bytes.size());
}

std::string Checksum::hex() const { return fmt::format("{:016x}", XXH3_64bits_digest(state_.get())); }

std::string checksum(std::span<const std::byte> bytes) {
  Checksum sum;
  sum.add(bytes);
  return sum.hex();
}

uint64_t hash_of(std::span<const std::byte> bytes) { return XXH3_64bits(bytes.data(), bytes.size()); }

std::string file_checksum(const MappedFile& file) {
  Checksum sum;
  for (auto rest = file.bytes(); !rest.empty();) {
    const auto part = rest.first(std::min(rest.size(), size_t{16} << 20));
    sum.add(part);
    file.release(part);
    rest = rest.subspan(part.size());
  }
  file.require_unchanged();
  return sum.hex();
}

std::string file_checksum(const std::filesystem::path& path) {
  InputFile file(path);
  Checksum sum;
  for (std::string part; !(part = file.read(1 << 20)).empty();) sum.add(as_bytes(part));
  file.require_unchanged();
  return sum.hex();
}

}  // namespace wg
