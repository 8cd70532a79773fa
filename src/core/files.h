// Whole files. Failures are std::system_error, whose text starts with `subject`.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

namespace latentops {

// Of a regular file with at most `limit` bytes.
std::string read_file(std::string_view subject, const std::string& path, size_t limit);

// A reader finds the old contents or the new, never a part.
void write_file(std::string_view subject, const std::string& path, std::string_view contents);

// An open file, closed with this.
class Descriptor {
 public:
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor();

  int number() const { return number_; }
  void leave_open() { number_ = -1; }
  // False on a failure, with errno set.
  bool write(std::string_view contents) const;

 private:
  int number_;
};

// Held from reading a file to writing it back, so that no process loses another's change. The lock
// is on a file beside it, since write_file() replaces the file itself.
class FileLock {
 public:
  FileLock(std::string_view subject, const std::string& path);
  FileLock(const FileLock&) = delete;
  FileLock& operator=(const FileLock&) = delete;
  ~FileLock();

 private:
  std::string path_;
  std::optional<Descriptor> file_;
};

[[noreturn]] void fail_on_file(std::string_view subject, const std::string& path, int error);

}  // namespace latentops
