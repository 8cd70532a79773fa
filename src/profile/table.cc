#include <algorithm>
#include <map>
#include <tuple>

#include "profile/report.h"

namespace latentops {
namespace {

// Calls that differ only in their times and their data, with all of their amounts added up.
struct Line {
  void add(const ProfiledCall& call) {
    if (count++ == 0) {
      total = call;
      return;
    }
    const double seconds = total.seconds + call.seconds;
    if (seconds > 0)
      total.instructions_per_cycle +=
          (call.instructions_per_cycle - total.instructions_per_cycle) * call.seconds / seconds;
    // The bandwidth depends on a call's size.
    const double memory_seconds = total.memory_seconds() + call.memory_seconds();
    total.seconds = seconds;
    total.idle_before += call.idle_before;
    total.bytes += call.bytes;
    total.operations += call.operations;
    if (memory_seconds > 0) total.bandwidth = total.bytes / memory_seconds;
  }

  ProfiledCall total{};
  int64_t count = 0;
};

std::string tensors_of(const ProfiledCall& call) {
  std::string joined;
  for (const auto& tensor : call.tensors)
    joined += text(joined.empty() ? "" : "  ", tensor.name, " ", to_text(tensor));
  return joined;
}

std::vector<Line> lines_of(const std::vector<ProfiledCall>& calls, bool each_call) {
  std::vector<Line> lines;
  std::map<std::string, size_t> places;
  for (const ProfiledCall& call : calls) {
    const std::string kind =
        text(call.op, " ", call.kernel, " ", call.device, " ", call.threads, " ", tensors_of(call));
    const size_t place =
        each_call ? lines.size() : places.try_emplace(kind, lines.size()).first->second;
    lines.resize(std::max(lines.size(), place + 1));
    lines[place].add(call);
  }
  if (!each_call)
    std::ranges::stable_sort(lines, std::greater{},
                             [](const Line& line) { return line.total.seconds; });
  return lines;
}

using Cells = std::vector<std::string>;

// Amounts are means for a call.
Cells cells_of(const Line& line, bool has_counters) {
  const ProfiledCall& total = line.total;
  const auto mean = [&](double amount, int decimals) {
    return fixed(amount / static_cast<double>(line.count), decimals);
  };
  Cells cells = {std::string(total.op),
                 text(line.count),
                 fixed(total.seconds * 1e3, 3),
                 mean(total.seconds * 1e6, 1),
                 mean(total.idle_before * 1e6, 1),
                 mean(total.bytes / 1e6, 3),
                 mean(total.operations / 1e6, 3),
                 text(fixed(100 * total.share(), 0), "% of ", bound_of(total)),
                 total.device.type == DeviceType::cpu ? text(total.threads) : text(total.device)};
  if (has_counters) cells.push_back(fixed(total.instructions_per_cycle, 2));
  cells.insert(cells.end(), {total.kernel, tensors_of(total)});
  return cells;
}

// Text to the left and numbers to the right. The last column is not padded.
std::string aligned(const std::vector<Cells>& rows) {
  const size_t last = rows[0].size() - 1;
  std::vector<size_t> widths(last);
  for (const Cells& row : rows) {
    for (size_t c = 0; c < last; ++c) widths[c] = std::max(widths[c], row[c].size());
  }
  std::string table;
  for (const Cells& row : rows) {
    for (size_t c = 0; c < last; ++c) {
      const std::string padding(widths[c] - row[c].size(), ' ');
      table += c == 0 || c == last - 1 ? text(row[c], padding, "  ") : text(padding, row[c], "  ");
    }
    table += row[last] + "\n";
  }
  return table;
}

}  // namespace

std::string table_of(const std::vector<ProfiledCall>& calls, int64_t dropped, bool each_call) {
  if (calls.empty()) return "No operator was called.\n";
  const bool has_counters = std::ranges::any_of(
      calls, [](const ProfiledCall& call) { return call.instructions_per_cycle > 0; });
  std::vector<Cells> rows = {{"operator", "calls", "total ms", "us", "idle us", "MB", "MFLOP",
                              "reached", "threads", "kernel", "tensors"}};
  if (has_counters) rows[0].insert(rows[0].end() - 2, "IPC");
  double busy = 0;
  double idle = 0;
  for (const Line& line : lines_of(calls, each_call)) {
    rows.push_back(cells_of(line, has_counters));
    busy += line.total.seconds;
    idle += line.total.idle_before;
  }
  return aligned(rows) +
         text(calls.size(), calls.size() == 1 ? " call: " : " calls: ", fixed(busy * 1e3, 3),
              " ms in kernels, and ", fixed(idle * 1e3, 3), " ms idle between them.\n") +
         (dropped > 0
              ? text("max_calls was reached. Later calls that were not kept: ", dropped, ".\n")
              : "");
}

}  // namespace latentops
