#include "core/tiling.h"

#include <pthread.h>

#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <functional>
#include <mutex>

#include "core/files.h"
#include "core/tuning_file.h"
#include "latentops/check.h"
#include "latentops/tiling.h"

namespace latentops {
namespace {

constexpr size_t kLargestFile = 1 << 20;

// Calls read each operator's own copy of its sizes, with no lock.
struct Choices {
  std::mutex mutex;
  TileSizes set;
  TileSizes tuned;
  std::atomic<bool> has_read_file = false;
};

Choices& choices() {
  static Choices& instance = *new Choices;
  // A forked child must not inherit the lock from a thread that it lacks.
  constexpr auto kUnlock = [] { instance.mutex.unlock(); };
  [[maybe_unused]] static const int kWatching =
      pthread_atfork([] { instance.mutex.lock(); }, kUnlock, kUnlock);
  return instance;
}

std::string key_of(const Operator& op, const Tile& tile) { return op.name + "." + tile.name; }

bool allows(const Tile& tile, int64_t size) {
  return std::ranges::count(tile.candidates, size) > 0;
}

void check_size(std::string_view argument, const Tile& tile, int64_t size) {
  if (!allows(tile, size))
    refuse(ErrorKind::value, argument, one_of(tile.candidates, std::identity{}), text(size));
}

// These two need the lock. A rebuilt plug-in may have dropped a size that was chosen.
TileSetting setting_of(const Operator& op, const Tile& tile) {
  for (const auto& [sizes, source] :
       {std::pair(&choices().set, "set"), std::pair(&choices().tuned, "tuned")}) {
    const auto found = sizes->find(key_of(op, tile));
    if (found != sizes->end() && allows(tile, found->second)) return {tile, found->second, source};
  }
  return {tile, tile.standard, "standard"};
}

void refresh(const Operator& op) {
  for (size_t i = 0; i < op.tiles.size(); ++i)
    op.tile_settings[i] = setting_of(op, op.tiles[i]).size;
}

// Throws if it has to be ignored.
TileSizes read_tuning(const std::string& path) {
  std::error_code unused;
  if (!std::filesystem::exists(path, unused)) return {};
  return parse_tuning(read_file("reading", path, kLargestFile));
}

// Lines whose operators are loaded, but have no such tile or size. They cost only themselves.
std::string stale_lines(const TileSizes& sizes) {
  std::string stale;
  for (const Operator* op : list_operators()) {
    for (const auto& [key, size] : sizes) {
      if (!key.starts_with(op->name + ".")) continue;
      const auto tile = std::ranges::find(op->tiles, key.substr(op->name.size() + 1), &Tile::name);
      if (tile == op->tiles.end() || !allows(*tile, size))
        stale += text(" ", in_quotes(text(key, " ", size)));
    }
  }
  return stale;
}

void read_file_once() {
  if (choices().has_read_file) return;
  static const bool kHasWarned = [] {
    const std::string warning = load_tuning();
    return !warning.empty() && std::fprintf(stderr, "%s\n", warning.c_str()) > 0;
  }();
  static_cast<void>(kHasWarned);
}

}  // namespace

void adopt_tiles(const Operator& op) {
  const std::scoped_lock lock(choices().mutex);
  refresh(op);
}

void complete_tiles(const Operator& op, std::array<int64_t, kMaxTiles>& sizes) {
  read_file_once();
  for (size_t i = 0; i < op.tiles.size(); ++i) {
    if (sizes[i] != 0) check_size(op.tiles[i].name, op.tiles[i], sizes[i]);
    if (sizes[i] == 0) sizes[i] = op.tile_settings[i];
  }
}

std::vector<TileSetting> tiling(std::string_view op) {
  const Operator& found = find_operator(op);
  read_file_once();
  const std::scoped_lock lock(choices().mutex);
  std::vector<TileSetting> settings;
  settings.reserve(found.tiles.size());
  for (const Tile& tile : found.tiles) settings.push_back(setting_of(found, tile));
  return settings;
}

void set_tile(std::string_view op, std::string_view tile, int64_t size) {
  const Operator& found = find_operator(op);
  const auto named = std::ranges::find(found.tiles, tile, &Tile::name);
  if (named == found.tiles.end()) {
    const std::string known = one_of(found.tiles, [](const Tile& each) { return each.name; });
    refuse(ErrorKind::value, text("[", op, "] tile"),
           known.empty() ? "none, as it has none" : known, in_quotes(tile));
  }
  if (size != 0) check_size(text("[", op, "] ", tile), *named, size);
  const std::scoped_lock lock(choices().mutex);
  choices().set[key_of(found, *named)] = size;
  refresh(found);
}

std::string load_tuning() {
  const std::string path = tuning_path();
  TileSizes sizes;
  std::string warning;
  try {
    sizes = read_tuning(path);
    if (const std::string stale = stale_lines(sizes); !stale.empty())
      warning = text("[latentops] lines of the tuning file ", in_quotes(path, 4096),
                     " name no candidate, and are ignored:", stale);
  } catch (const std::runtime_error& error) {
    warning =
        text("[latentops] the tuning file ", in_quotes(path, 4096), " is ignored; ", error.what());
  }
  const std::vector<const Operator*> all = list_operators();
  const std::scoped_lock lock(choices().mutex);
  choices().tuned = std::move(sizes);
  for (const Operator* op : all) refresh(*op);
  choices().has_read_file = true;
  return warning;
}

void save_tuning(std::string_view op) {
  const std::string path = tuning_path();
  require(!path.empty(), "[save_tuning] LATENTOPS_TUNING", "a path", "none");
  std::filesystem::create_directories(std::filesystem::absolute(path).parent_path());
  const FileLock lock("[save_tuning] writing", path);
  TileSizes sizes;
  try {
    sizes = read_tuning(path);
  } catch (const std::runtime_error&) {
    std::filesystem::copy_file(path, path + ".ignored",
                               std::filesystem::copy_options::overwrite_existing);
  }
  std::erase_if(sizes, [&](const auto& line) { return line.first.starts_with(text(op, ".")); });
  for (const TileSetting& tile : tiling(op)) sizes[text(op, ".", tile.name)] = tile.size;
  write_file("[save_tuning] writing", path, format_tuning(sizes));
  load_tuning();
}

}  // namespace latentops
