#include <system_error>

#include <archive.h>
#include <fcntl.h>
#include <unistd.h>
#include <zlib.h>

#include <widegrad/apps/data/readers/byte_stream.h>

namespace wg::data {
namespace {

constexpr size_t kStreamBlock = size_t{128} << 10;

/// A whole block, unless `source` ends first.
std::string fill_block(const std::function<size_t(char*, size_t)>& source) {
  std::string block(kStreamBlock, '\0');
  size_t filled = 0;
  for (size_t got = 1; got > 0 && filled < block.size(); filled += got)
    got = source(block.data() + filled, block.size() - filled);
  block.resize(filled);
  return block;
}

}  // namespace

ByteStream::ByteStream(const DataFile& file, bool unpack)
    : name_(file.piped && file.path == "-" ? "standard input" : file.name()) {
  if (file.piped) {
    pipe_ = Descriptor(file.path == "-" ? dup(STDIN_FILENO) : open(file.path.c_str(), O_RDONLY | O_CLOEXEC));
    WG_REQUIRE(pipe_.is_open(), "{}: cannot be read: {}", name_, std::generic_category().message(errno));
  } else {
    file_.emplace(file.path);
  }
  read_stored();
  if (unpack && !stored_.empty())
    unpack_ = stored_.starts_with("\x1F\x8B\x08") ? through_zlib() : through_libarchive();
  start_ = unpack_ ? fill_block(unpack_) : std::move(stored_);
}

void ByteStream::read_stored() {
  if (file_) {
    stored_ = file_->read(kStreamBlock);
    file_->require_unchanged();
  } else {
    stored_ = fill_block([&](char* out, size_t size) {
      const ssize_t got = TEMP_FAILURE_RETRY(::read(pipe_.descriptor(), out, size));
      WG_REQUIRE(got >= 0, "{}: cannot be read: {}", name_, std::generic_category().message(errno));
      return got;
    });
  }
  position_ += std::ssize(stored_);
}

std::string ByteStream::read() {
  if (!start_.empty()) return std::exchange(start_, {});
  if (unpack_) return fill_block(unpack_);
  read_stored();
  return std::move(stored_);
}

void ByteStream::look_for_damage() {
  constexpr size_t kBlocks = (size_t{64} << 20) / kStreamBlock;
  // A pipe might keep it waiting.
  if (damaged_ || !file_ || compression_.empty()) return;
  for (size_t i = 0; i < kBlocks && !read().empty(); ++i) continue;
}

void ByteStream::refuse_damaged(std::string_view cause) {
  damaged_ = true;
  if (failure_) std::rethrow_exception(failure_);
  WG_REQUIRE(
      cause.find("too much memory") == cause.npos,
      "{}: was packed with a window of more than 128 MiB, the limit; unpack it with `zstd -d --long=31`, or "
      "pipe that to `widegrad tokenize -`",
      name_);
  refuse("{}: cannot be unpacked ({}); it is most likely damaged or cut short, so copy or download it again",
         name_, cause);
}

// libarchive does not check gzip's checksums, so through it a damaged file would give other text in silence.
ByteStream::Source ByteStream::through_zlib() {
  compression_ = "gzip";
  const std::shared_ptr<z_stream> zlib(new z_stream{}, [](z_stream* stream) {
    inflateEnd(stream);
    delete stream;
  });
  WG_ENSURE(inflateInit2(zlib.get(), 16 + MAX_WBITS) == Z_OK, "no memory to unpack {}", name_);
  const auto offer = [this, zlib] {
    zlib->next_in = reinterpret_cast<Bytef*>(stored_.data());
    zlib->avail_in = stored_.size();
  };
  offer();
  return [this, zlib, offer, member_ended = false](char* out, size_t size) mutable {
    zlib->next_out = reinterpret_cast<Bytef*>(out);
    zlib->avail_out = size;
    while (zlib->avail_out == size) {
      if (zlib->avail_in == 0) {
        read_stored();
        offer();
      }
      if (member_ended && zlib->avail_in == 0) break;
      if (member_ended) inflateReset(zlib.get());
      const int status = inflate(zlib.get(), Z_NO_FLUSH);
      member_ended = status == Z_STREAM_END;
      if (status != Z_OK && !member_ended)
        refuse_damaged(fmt::format("gzip: {}", zlib->msg != nullptr ? zlib->msg : "truncated input"));
    }
    return size - zlib->avail_out;
  };
}

/// Bytes that are not compressed pass through it as they are.
ByteStream::Source ByteStream::through_libarchive() {
  struct State {
    ByteStream& stream;
    bool offered = false;
    std::unique_ptr<archive, decltype(&archive_read_free)> reader{archive_read_new(), archive_read_free};
  };
  const auto state = std::make_shared<State>(State{*this});
  archive* reader = state->reader.get();
  for (const auto support :
       {archive_read_support_filter_zstd, archive_read_support_filter_xz, archive_read_support_filter_bzip2,
        archive_read_support_format_raw, archive_read_support_format_empty}) {
    WG_ENSURE(support(reader) == ARCHIVE_OK, "libarchive was built without Zstandard, xz or bzip2");
  }
  const auto supply = [](archive* /*reader*/, void* data, const void** block) -> la_ssize_t {
    State& self = *static_cast<State*>(data);
    try {
      if (std::exchange(self.offered, true)) self.stream.read_stored();
    } catch (...) {
      self.stream.failure_ = std::current_exception();
      return ARCHIVE_FATAL;
    }
    *block = self.stream.stored_.data();
    return std::ssize(self.stream.stored_);
  };
  const auto checked = [this, reader](la_ssize_t result) {
    if (result < 0) refuse_damaged(archive_error_string(reader) ? archive_error_string(reader) : "bad data");
    return result;
  };
  checked(archive_read_open(reader, state.get(), nullptr, supply, nullptr));
  archive_entry* entry = nullptr;
  const bool empty = checked(archive_read_next_header(reader, &entry)) == ARCHIVE_EOF;
  if (archive_filter_code(reader, 0) == ARCHIVE_FILTER_ZSTD) {
    compression_ = "Zstandard";
  } else if (archive_filter_code(reader, 0) != ARCHIVE_FILTER_NONE) {
    compression_ = archive_filter_name(reader, 0);
  }
  return [this, state, reader, checked, ended = empty](char* out, size_t size) mutable -> size_t {
    const la_ssize_t got = ended ? 0 : checked(archive_read_data(reader, out, size));
    ended = got == 0;
    // It stops without a word at whatever follows a member and does not start another.
    if (ended) read_stored();
    if (ended && archive_filter_bytes(reader, -1) != position_)
      refuse_damaged(compression_ + ": stray bytes follow the data");
    return got;
  };
}

}  // namespace wg::data
