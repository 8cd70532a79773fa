// Opens a plug-in's file, or finds those that are compiled in.
#include <dlfcn.h>
#include <elf.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <filesystem>
#include <memory>

#include "core/files.h"
#include "latentops/check.h"
#include "plugins/adapt.h"

// The build defines this as ENTRY(name) for each plug-in that it compiles in.
#ifndef LATENTOPS_BUILT_IN_PLUGINS
#define LATENTOPS_BUILT_IN_PLUGINS
#endif
#define ENTRY(name) extern "C" const latentops_plugin_info* name();
LATENTOPS_BUILT_IN_PLUGINS
#undef ENTRY

namespace latentops {
namespace {

constexpr size_t kLargestFile = size_t{2} << 30;
constexpr char kEntry[] = "latentops_plugin";

// The loader would crash on a file that is cut short, and would run any other library's
// constructors.
void check_contents(const std::string& bytes) {
  const auto expect = [](bool holds, std::string_view got) {
    require(holds, "the file", "a plug-in", got);
  };
  Elf64_Ehdr header{};
  bytes.copy(reinterpret_cast<char*>(&header), sizeof header);
  expect(bytes.starts_with(ELFMAG) && header.e_ident[EI_CLASS] == ELFCLASS64,
         "something that is no 64-bit shared library");
  const auto holds = [&](uint64_t first, uint64_t count) {
    return first <= bytes.size() && count <= bytes.size() - first;
  };
  bool is_whole =
      holds(0, sizeof header) && holds(header.e_phoff, header.e_phnum * sizeof(Elf64_Phdr));
  for (size_t i = 0; is_whole && i < header.e_phnum; ++i) {
    Elf64_Phdr segment{};
    std::memcpy(&segment, &bytes[header.e_phoff + i * sizeof segment], sizeof segment);
    is_whole = holds(segment.p_offset, segment.p_filesz);
  }
  expect(is_whole, "a library that is cut short");
  expect(bytes.find(kEntry, 0, sizeof kEntry) != std::string::npos,
         "a library without latentops_plugin()");
}

// The loader gives the library that it already has for a path that it has seen, so each is new.
void* open_under_a_new_name(const std::filesystem::path& path) {
  static std::atomic<uint64_t> count = 1;
  std::string spelling = path.parent_path();
  for (uint64_t bits = count++; bits > 0; bits /= 2) spelling += bits % 2 == 0 ? "//." : "/.";
  return dlopen((spelling + "/" + path.filename().string()).c_str(), RTLD_NOW | RTLD_LOCAL);
}

// A copy in memory is safe from a build that overwrites the file. It fails where the plug-in finds
// libraries beside itself, or where such memory may not run; then the file itself is opened.
void* open_library(const std::string& path, const std::string& bytes, const Descriptor& copy) {
  void* library = copy.write(bytes)
                      ? open_under_a_new_name(text("/proc/", getpid(), "/fd/", copy.number()))
                      : nullptr;
  if (library == nullptr) library = open_under_a_new_name(std::filesystem::absolute(path));
  if (library == nullptr)
    refuse(ErrorKind::value, "the file", "a plug-in that loads here", dlerror());
  return library;
}

}  // namespace

std::vector<Plugin> builtin_plugins() {
#define ENTRY(name) adapt(name()),
  return {LATENTOPS_BUILT_IN_PLUGINS};
#undef ENTRY
}

// A library is never closed: its code may be running, or may have left threads or handlers behind.
std::vector<std::string> load_plugin(const std::string& path, bool replace) {
  const std::string bytes = read_file("[load_plugin] path", path, kLargestFile);
  try {
    check_contents(bytes);
    Descriptor copy(memfd_create("latentops-plugin", MFD_CLOEXEC));
    const auto entry = reinterpret_cast<decltype(&latentops_plugin)>(
        dlsym(open_library(path, bytes, copy), kEntry));
    require(entry != nullptr, "the file", "a plug-in", "a library without latentops_plugin()");
    Plugin plugin = adapt(entry());
    plugin.build = std::hash<std::string>{}(bytes);
    std::vector<std::string> names = register_plugin(std::move(plugin), replace);
    copy.leave_open();  // A debugger reads the symbols from it.
    return names;
  } catch (const Error& error) {
    throw Error(error.kind(),
                text("[load_plugin] path ", in_quotes(path, 4096), ": ", error.what()));
  }
}

}  // namespace latentops
