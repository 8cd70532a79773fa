#include "core/files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <filesystem>
#include <system_error>

#include "core/thread_id.h"
#include "latentops/check.h"

namespace latentops {
namespace {

void check_path(std::string_view subject, const std::string& path) {
  if (path.find('\0') != std::string::npos) fail_on_file(subject, path, EINVAL);
}

}  // namespace

void fail_on_file(std::string_view subject, const std::string& path, int error) {
  throw std::system_error(error, std::generic_category(),
                          text(subject, " ", in_quotes(path, 4096)));
}

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

bool Descriptor::write(std::string_view contents) const {
  while (number_ >= 0 && !contents.empty()) {
    const ssize_t done = ::write(number_, contents.data(), contents.size());
    if (done < 0 && errno != EINTR) return false;
    contents.remove_prefix(done < 0 ? 0 : done);
  }
  return number_ >= 0;
}

FileLock::FileLock(std::string_view subject, const std::string& path)
    : path_(std::filesystem::weakly_canonical(path).string() + ".lock") {
  // Each holder removes the file, so the one that was waited for may no longer be the lock.
  for (struct stat held{}, named{};;) {
    const int file =
        file_.emplace(open(path_.c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666))
            .number();
    if (file < 0) fail_on_file(subject, path, errno);
    if (flock(file, LOCK_EX) != 0 || fstat(file, &held) != 0) {
      // Some network file systems have no locks. To save unlocked is better than not to save.
      if (errno == ENOSYS || errno == ENOLCK || errno == EOPNOTSUPP) return;
      if (errno != EINTR) fail_on_file(subject, path, errno);
    } else if (stat(path_.c_str(), &named) == 0 && named.st_ino == held.st_ino) {
      return;
    }
  }
}

FileLock::~FileLock() {
  unlink(path_.c_str());
  // Closing would not unlock it if a child has been forked meanwhile.
  if (file_) flock(file_->number(), LOCK_UN);
}

std::string read_file(std::string_view subject, const std::string& path, size_t limit) {
  check_path(subject, path);
  // Without O_NONBLOCK, opening a pipe would wait for a writer.
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat facts{};
  if (file.number() < 0 || fstat(file.number(), &facts) != 0) fail_on_file(subject, path, errno);
  if (!S_ISREG(facts.st_mode))
    fail_on_file(subject, path, S_ISDIR(facts.st_mode) ? EISDIR : EINVAL);
  std::string contents;
  std::array<char, 16384> block;
  while (std::max<size_t>(contents.size(), facts.st_size) <= limit) {
    const ssize_t done = read(file.number(), block.data(), block.size());
    if (done == 0) return contents;
    if (done < 0 && errno != EINTR) fail_on_file(subject, path, errno);
    contents.append(block.data(), done < 0 ? 0 : done);
  }
  fail_on_file(subject, path, EFBIG);
}

void write_file(std::string_view subject, const std::string& path, std::string_view contents) {
  check_path(subject, path);
  struct stat facts{};
  const bool exists = stat(path.c_str(), &facts) == 0;
  if (exists && !S_ISREG(facts.st_mode)) {  // A pipe or a device must not be replaced.
    if (!Descriptor(open(path.c_str(), O_WRONLY | O_CLOEXEC)).write(contents))
      fail_on_file(subject, path, errno);
    return;
  }
  const std::filesystem::path target =
      exists ? std::filesystem::canonical(path) : std::filesystem::path(path);
  const std::string draft = target.parent_path() / text(".latentops-", getpid(), "-", thread_id());
  const Descriptor file(open(draft.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW | O_CLOEXEC,
                             exists ? facts.st_mode & 0777 : 0666));
  if (file.write(contents) && fsync(file.number()) == 0 &&
      rename(draft.c_str(), target.c_str()) == 0)
    return;
  const int error = errno;
  unlink(draft.c_str());
  fail_on_file(subject, path, error);
}

}  // namespace latentops
