// Files: reading or mapping them, replacing them atomically, holding and locking a folder, and checksums.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include <widegrad/core/error.h>
#include <widegrad/core/scope.h>

struct XXH3_state_s;

namespace wg {

inline std::span<const std::byte> as_bytes(std::string_view text) { return std::as_bytes(std::span(text)); }
inline std::string_view as_text(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

/// An owned file descriptor, or -1.
class Descriptor {
 public:
  explicit Descriptor(int descriptor = -1) : descriptor_(descriptor) {}
  Descriptor(Descriptor&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(descriptor_, other.descriptor_);
    return *this;
  }
  ~Descriptor();

  int descriptor() const { return descriptor_; }
  bool is_open() const { return descriptor_ >= 0; }
  /// Leads to what is open, wherever that has been moved, and never to something that has taken its name.
  std::filesystem::path path() const { return kPaths + std::to_string(descriptor_); }
  static constexpr const char* kPaths = "/proc/self/fd/";

 private:
  int descriptor_;
};

/// A regular file, read from its start.
class InputFile {
 public:
  /// Refuses one of more than `limit` bytes.
  explicit InputFile(std::filesystem::path path, int64_t limit = INT64_MAX);

  /// The size when it was opened.
  int64_t size() const { return size_; }
  /// The next `count` bytes, or as many as are left.
  std::string read(int64_t count);
  /// Refuses a file that was written to or cut short since it was opened.
  void require_unchanged() const;

 private:
  friend class MappedFile;
  std::filesystem::path path_, absolute_path_;
  Descriptor file_;
  int64_t size_;
  std::pair<uint64_t, uint64_t> identity_;  // device and inode
  std::pair<int64_t, int64_t> modified_;    // seconds and nanoseconds
};

/// A read-only map of a regular file, for tokens and weights. Copies share the map, which holds no file
/// descriptor.
///
/// Touching a part that has since been cut off the file reads zeros, so call require_unchanged() between
/// reading bytes() and trusting them. That takes a SIGBUS handler, which is installed only while a map
/// exists.
class MappedFile {
 public:
  explicit MappedFile(const std::filesystem::path& path);

  const std::filesystem::path& path() const;
  std::span<const std::byte> bytes() const;
  int64_t size() const { return static_cast<int64_t>(bytes().size()); }

  /// Refuses a file that was written to, cut short or unreadable since it was mapped.
  void require_unchanged() const;
  /// Takes a part of bytes() that has been read out of the process's resident memory. It stays readable.
  void release(std::span<const std::byte> part) const;

 private:
  struct Map;
  std::shared_ptr<const Map> map_;
};

/// Whether its folder has this entry. A broken link counts, so that it is reported and not taken for absent.
bool path_exists(const std::filesystem::path& path);

/// The whole of a regular file. Refuses one of more than `limit` bytes before reading it.
std::string read_file(const std::filesystem::path& path, int64_t limit = INT64_MAX);

/// Writes a file that appears whole or not at all. The bytes go to a hidden temporary file beside `path`,
/// which commit() syncs and renames, and which is removed if commit() is never reached. What a killed process
/// left is removed by the next writer of `path`. The new file is no more open to others than one that it
/// replaces.
///
/// A missing or read-only folder throws InputError; a full disk or a failed device throws Error.
class AtomicFile : wg::detail::Scoped {
 public:
  /// Who may read it: whoever the umask allows, or its owner alone.
  enum class Access { usual, owner };

  explicit AtomicFile(std::filesystem::path path, Access access = Access::usual);
  /// Another file in the folder of `first`, which stays open until all are written. The next writer of
  /// `first` removes what a killed process left of the whole set.
  AtomicFile(std::filesystem::path path, const AtomicFile& first);
  ~AtomicFile();

  /// Appends. There is no buffer, so pass large pieces.
  void write(std::span<const std::byte> bytes);
  void write(std::string_view text) { write(as_bytes(text)); }
  /// Replaces bytes that were written before, such as a count in a header.
  void overwrite(int64_t offset, std::span<const std::byte> bytes);
  int64_t size() const { return size_; }

  /// Ends the writing and gives the descriptor back, for a later file of a set.
  void close();
  /// Once this returns, the file and its name survive a power cut.
  void commit();

 private:
  void create(const std::string& prefix, std::string_view suffix);

  std::filesystem::path path_, temporary_;
  Access access_;
  Descriptor file_;
  int64_t size_ = 0;
};

/// Whether an AtomicFile for `path` is open, in any process.
bool is_being_written(const std::filesystem::path& path);

/// Writes all of `bytes` at `offset`. Returns 0, or the errno of the failure.
int write_all_at(int descriptor, int64_t offset, std::span<const std::byte> bytes);

/// Writes a whole file through AtomicFile.
void write_file(const std::filesystem::path& path, std::string_view bytes);

/// Creates a folder and those above it, unless it exists. Throws as AtomicFile does.
void make_folder(const std::filesystem::path& folder);

/// Makes the folder's entries durable, after a rename or removal in it.
void sync_folder(const std::filesystem::path& folder);

/// Throws what `error`, an errno value, means for someone who tried to write `path`, as AtomicFile does.
[[noreturn]] void throw_write_error(const std::filesystem::path& path, int error);

/// Holds on to a folder, whatever happens to its name.
Descriptor open_folder(const std::filesystem::path& folder);

/// `path` for a message: one that goes through a Descriptor::path() is given by its present name.
std::string shown_path(const std::filesystem::path& path);

/// `path` for a file that may be published: from the working folder, or only its last name where the way
/// there leads through the root or into the user's home.
std::string shareable_path(const std::filesystem::path& path);

/// Keeps other FolderLocks, in any process, out of an existing folder, through its file ".lock". The system
/// releases the lock when its holder dies. Refuses a folder that is locked, and names the holder.
class FolderLock {
 public:
  explicit FolderLock(const std::filesystem::path& folder);

  /// False once the lock's file has been removed or replaced, after which it keeps nobody out.
  bool held() const;

 private:
  std::filesystem::path path_;
  Descriptor file_;
};

/// The 64-bit XXH3 hash, as `xxhsum -H3` prints it. It detects damage, not tampering.
class Checksum {
 public:
  Checksum();
  void add(std::span<const std::byte> bytes);
  /// Sixteen hexadecimal digits for everything added so far.
  std::string hex() const;

 private:
  std::unique_ptr<XXH3_state_s, void (*)(XXH3_state_s*)> state_;
};

std::string checksum(std::span<const std::byte> bytes);
/// The same as a number.
uint64_t hash_of(std::span<const std::byte> bytes);
std::string file_checksum(const MappedFile& file);
std::string file_checksum(const std::filesystem::path& path);

}  // namespace wg
