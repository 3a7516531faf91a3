#include <csignal>
#include <fstream>

#include <dlfcn.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <widegrad/core/file.h>
#include <widegrad/core/safetensors.h>
#include <widegrad/core/text.h>

#include "tests/support/testing.h"

namespace {
thread_local int next_close_error = 0;
thread_local void (*after_next_read)(int descriptor) = nullptr;
}  // namespace

// These two stand in front of the C library's, so that a test can fail a call or act between two.
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" int close(int descriptor) {
  const int result = reinterpret_cast<decltype(&close)>(dlsym(RTLD_NEXT, "close"))(descriptor);
  if (next_close_error == 0) return result;
  errno = std::exchange(next_close_error, 0);
  return -1;
}

extern "C" ssize_t read(int descriptor, void* out, size_t count) {
  const ssize_t got = reinterpret_cast<decltype(&read)>(dlsym(RTLD_NEXT, "read"))(descriptor, out, count);
  if (const auto action = std::exchange(after_next_read, nullptr)) action(descriptor);
  return got;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

namespace wg::testing {
namespace {

int64_t entries_in(const ScratchDir& dir) {
  return std::distance(std::filesystem::directory_iterator(dir.path()), {});
}

TEST(File, ReadsWholeFilesAndNamesWhatItCannot) {
  const ScratchDir dir;
  EXPECT_EQ(read_file(dir.write("é b", "hello")), "hello");
  EXPECT_EQ(read_file(dir.write("empty", "")), "");
  EXPECT_TRUE(refuses([&] { read_file(dir / "é b", 4); }, {"é b", "5 bytes", "limit of 4"}));
  EXPECT_TRUE(refuses([&] { read_file(dir / "absent"); }, {"absent", "no such file"}));
  EXPECT_TRUE(refuses([&] { read_file(dir.path()); }, {"is a folder"}));
  std::filesystem::create_symlink("absent", dir / "link");
  EXPECT_TRUE(refuses([&] { read_file(dir / "link"); }, {"link to a file that does not exist"}));
  ASSERT_EQ(mkfifo((dir / "fifo").c_str(), 0600), 0);
  EXPECT_TRUE(refuses([&] { read_file(dir / "fifo"); }, {"is a pipe"}));
}

TEST(File, AMapOfAFileThatIsCutShortReadsZerosAndIsRefused) {
  const ScratchDir dir;
  const MappedFile file(dir.write("data", std::string(1 << 18, 'x')));
  const MappedFile other(dir.write("other", "y"));
  file.require_unchanged();
  std::filesystem::resize_file(dir / "data", 10);
  EXPECT_EQ(file.bytes().back(), std::byte{0});
  EXPECT_TRUE(refuses([&] { file.require_unchanged(); }, {"data", "from 262144 to 10 bytes"}));
  std::filesystem::remove(dir / "data");
  EXPECT_TRUE(refuses([&] { file.require_unchanged(); }, {"data", "cut short"}));
  EXPECT_EQ(as_text(other.bytes()), "y");
}

TEST(File, AMapNoticesAWriteButOutlivesReplacement) {
  const ScratchDir dir;
  const auto path = dir.write("data", "before");
  std::filesystem::last_write_time(path, last_write_time(path) - std::chrono::hours(1));
  const MappedFile file(path);
  std::fstream(path, std::ios::in | std::ios::out) << "B";
  EXPECT_TRUE(refuses([&] { file.require_unchanged(); }, {"data", "changed while in use"}));

  const MappedFile again(path);
  write_file(path, "something else");
  again.release(again.bytes());
  again.require_unchanged();
  EXPECT_EQ(as_text(again.bytes()), "Before");
}

TEST(File, AnAtomicFileAppearsOnlyAtCommit) {
  const ScratchDir dir;
  const auto path = dir.write("out", "old");
  AtomicFile(path).write("abandoned");
  EXPECT_EQ(entries_in(dir), 1);
  AtomicFile file(path);
  file.write("new ");
  file.write("text");
  file.overwrite(0, as_bytes("N"));
  EXPECT_EQ(read_file(path), "old");
  file.commit();
  EXPECT_EQ(read_file(path), "New text");
  EXPECT_EQ(entries_in(dir), 1);
}

TEST(File, AFailedWriteKeepsTheOldFile) {
  const ScratchDir dir;
  const auto path = dir.write("out", "old");
  rlimit before = {};
  getrlimit(RLIMIT_FSIZE, &before);
  const rlimit small = {100, before.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &small);
  EXPECT_THROW(write_file(path, std::string(1000, 'x')), Error);
  setrlimit(RLIMIT_FSIZE, &before);
  std::signal(SIGXFSZ, handler);
  EXPECT_EQ(read_file(path), "old");
  EXPECT_EQ(entries_in(dir), 1);
}

TEST(File, AnErrorThatOnlyCloseReportsKeepsTheOldFile) {
  const ScratchDir dir;
  const auto path = dir.write("out", "old");
  for (const auto finish : {&AtomicFile::close, &AtomicFile::commit}) {
    AtomicFile file(path);
    file.write("new");
    next_close_error = EDQUOT;
    EXPECT_THROW((file.*finish)(), Error);
  }
  EXPECT_EQ(read_file(path), "old");
  EXPECT_EQ(entries_in(dir), 1);
}

TEST(File, WriteErrorsNameTheirCause) {
  const ScratchDir dir;
  EXPECT_TRUE(refuses([&] { write_file(dir / "absent/out", ""); }, {"absent", "does not exist"}));
  EXPECT_TRUE(refuses([&] { write_file(dir.path(), ""); }, {"is a folder"}));
  EXPECT_TRUE(refuses([&] { make_folder(dir.write("file", "") / "below"); }, {"below", "another path"}));
  try {
    throw_write_error("out", ENOSPC);
  } catch (const Error& error) {
    EXPECT_TRUE(std::string_view(error.what()).starts_with("out: cannot be written: the disk is full"));
  }

  // Root may write anywhere, so the test steps down for a moment.
  const uid_t user = geteuid();
  if (user == 0 && seteuid(65534) != 0) GTEST_SKIP() << "there is no other user to be";
  if (user != 0) chmod(dir.path().c_str(), 0500);
  EXPECT_TRUE(refuses([&] { write_file(dir / "out", ""); }, {"out", "read-only"}));
  ASSERT_EQ(seteuid(user), 0);
  chmod(dir.path().c_str(), 0700);
}

TEST(File, AFolderHasOneLockAtATime) {
  const ScratchDir dir;
  {
    const FolderLock lock(dir.path());
    EXPECT_TRUE(refuses([&] { const FolderLock second(dir.path()); },
                        {fmt::format("in use by process {}", getpid())}));
  }
  EXPECT_NO_THROW(const FolderLock again(dir.path()));
}

TEST(File, ChecksumsAreXxh3InAnyPieces) {
  const ScratchDir dir;
  EXPECT_EQ(checksum({}), "2d06800538d394c2");
  EXPECT_EQ(checksum(as_bytes("abc")), "78af5f94892f3950");
  Checksum pieces;
  pieces.add(as_bytes("a"));
  pieces.add(as_bytes("bc"));
  EXPECT_EQ(pieces.hex(), "78af5f94892f3950");
  EXPECT_EQ(file_checksum(dir.write("abc", "abc")), "78af5f94892f3950");
}

TEST(File, AChecksumRefusesAFileThatChangesWhileItIsRead) {
  const ScratchDir dir;
  const auto path = dir.write("data", "before");
  after_next_read = [](int descriptor) {
    std::filesystem::resize_file(Descriptor::kPaths + std::to_string(descriptor), 2);
  };
  EXPECT_TRUE(refuses([&] { file_checksum(path); }, {"data", "changed while in use"}));
}

TEST(File, OnlyALiveMapTakesOverSigbus) {
  const auto handler = [] {
    struct sigaction action = {};
    sigaction(SIGBUS, nullptr, &action);
    return action.sa_handler;
  };
  const ScratchDir dir;
  const auto before = handler();
  read_text(dir.write("a.txt", "text"));
  file_checksum(dir / "a.txt");
  EXPECT_EQ(handler(), before);
  save_safetensors(dir / "weights", {{"a", Tensor::zeros({2})}});
  {
    const SafetensorsReader weights(dir / "weights");
    EXPECT_NE(handler(), before);
  }
  EXPECT_EQ(handler(), before);
}

TEST(File, AWriterRemovesWhatAKilledOneLeftAndNothingElse) {
  const ScratchDir dir;
  const pid_t child = fork();
  if (child == 0) {
    const AtomicFile first(dir / "out");
    AtomicFile second(dir / "out_1", first);
    second.close();
    raise(SIGKILL);
  }
  waitpid(child, nullptr, 0);
  ASSERT_EQ(entries_in(dir), 2);
  dir.write(".out.notes.tmp", "mine");

  AtomicFile first(dir / "out"), second(dir / "out_1", first);
  second.close();
  EXPECT_EQ(entries_in(dir), 3);
  write_file(dir / "out", "meanwhile");
  first.commit();
  second.commit();
  EXPECT_EQ(entries_in(dir), 3);
}

TEST(ReplacingAFile, KeepsItPrivate) {
  using std::filesystem::perms;
  const ScratchDir dir;
  const std::filesystem::path path = dir.write("private", "old");
  std::filesystem::permissions(path, perms::owner_read | perms::owner_write);
  write_file(path, "new");
  EXPECT_EQ(std::filesystem::status(path).permissions(), perms::owner_read | perms::owner_write);
}

TEST(ShareablePath, NeverSpellsTheWayFromTheRoot) {
  EXPECT_EQ(shareable_path("/no-such-folder/ann/models/base/"), "base");
}

}  // namespace
}  // namespace wg::testing
