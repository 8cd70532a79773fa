#include "core/tuning_file.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <fstream>
#include <sstream>

#include "latentops/check.h"
#include "latentops/tiling.h"

namespace latentops {
namespace {

constexpr std::string_view kHeading = "latentops tuning 1";

// Without a comment, and with one space between words.
std::string tidied(const std::string& line) {
  std::istringstream words(line.substr(0, line.find('#')));
  std::string joined;
  for (std::string word; words >> word;) joined.append(joined.empty() ? "" : " ") += word;
  return joined;
}

// The kind of CPU, as Linux names it on x86-64 or on aarch64.
std::string machine() {
  std::map<std::string, std::string> facts;
  std::ifstream cpus("/proc/cpuinfo");
  for (std::string line; std::getline(cpus, line) && !line.empty();) {
    const size_t colon = line.find(':');
    facts[tidied(line.substr(0, colon))] = tidied(line.substr(colon + 1));
  }
  std::string described;
  for (const char* key : {"model name", "cpu family", "model", "CPU implementer", "CPU part"})
    described += facts[key].empty() ? "" : (described.empty() ? " " : ", ") + facts[key];
  return "machine" + described;
}

void add_entry(const std::string& line, TileSizes& sizes) {
  const size_t space = line.find(' ');
  const char* const end = line.data() + line.size();
  int64_t size = 0;
  const bool is_fit = space != std::string::npos && line.find('.') < space &&
                      std::from_chars(&line[space + 1], end, size).ptr == end && size > 0;
  require(is_fit, "a line", "an operator, a dot, a tile and its size", in_quotes(line));
  require(sizes.emplace(line.substr(0, space), size).second, "a tile", "one line",
          "another, " + in_quotes(line));
}

std::string variable(const char* name) {
  const char* const value = std::getenv(name);
  return value == nullptr ? "" : value;
}

}  // namespace

TileSizes parse_tuning(std::string_view contents) {
  constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
  if (contents.starts_with(kByteOrderMark)) contents.remove_prefix(kByteOrderMark.size());
  std::string plain(contents);
  std::ranges::replace(plain, '\r', '\n');
  std::istringstream lines(plain);
  const auto next = [&] {
    for (std::string line; std::getline(lines, line);) {
      if (line = tidied(line); !line.empty()) return line;
    }
    return std::string();
  };
  const std::string heading = next();
  require(heading == kHeading, "its first line", in_quotes(kHeading), in_quotes(heading));
  const std::string maker = next();
  require(maker == machine(), "its machine", in_quotes(machine(), 200), in_quotes(maker, 200));
  TileSizes sizes;
  for (std::string line = next(); !line.empty(); line = next()) add_entry(line, sizes);
  return sizes;
}

std::string format_tuning(const TileSizes& sizes) {
  std::string contents = text(kHeading, "\n", machine(), "\n");
  for (const auto& [tile, size] : sizes) contents += text(tile, " ", size, "\n");
  return contents;
}

std::string tuning_path() {
  if (const char* const named = std::getenv("LATENTOPS_TUNING")) return named;
  std::string folder = variable("XDG_CACHE_HOME");
  if (folder.empty() && !variable("HOME").empty()) folder = variable("HOME") + "/.cache";
  if (folder.empty()) return "";
  // Machines that share a home folder each get a file, named by the FNV-1a hash of their kind.
  uint32_t hash = 2166136261;
  for (const char letter : machine()) hash = (hash ^ static_cast<uint8_t>(letter)) * 16777619;
  return text(folder, "/latentops/tuning-", hash, ".txt");
}

}  // namespace latentops
