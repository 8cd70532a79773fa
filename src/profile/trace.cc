// Chrome's trace format: a complete event for each call, in microseconds.
#include <unistd.h>

#include <cerrno>
#include <cmath>
#include <map>
#include <tuple>

#include "profile/report.h"

namespace latentops {
namespace {

// The length of the UTF-8 sequence that starts `words`, or 0 if it is malformed.
size_t sequence_length(std::string_view words) {
  const auto byte = [&](size_t i) { return i < words.size() ? static_cast<uint8_t>(words[i]) : 0; };
  const int lead = byte(0);
  if (lead < 0x80) return 1;
  const size_t length = lead < 0xc2 || lead > 0xf4 ? 0 : lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4;
  const int least = lead == 0xe0 ? 0xa0 : lead == 0xf0 ? 0x90 : 0x80;
  const int most = lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : 0xbf;
  bool is_fit = byte(1) >= least && byte(1) <= most;
  for (size_t i = 2; i < length; ++i) is_fit &= (byte(i) & 0xc0) == 0x80;
  return is_fit ? length : 0;
}

std::string json(std::string_view words) {
  constexpr std::string_view kHex = "0123456789abcdef";
  std::string escaped = "\"";
  while (!words.empty()) {
    const auto code = static_cast<uint8_t>(words[0]);
    const size_t length = sequence_length(words);
    if (length == 0 || code < ' ' || code == '"' || code == '\\') {
      escaped += {'\\', 'u', '0', '0', kHex[code / 16], kHex[code % 16]};
    } else {
      escaped += words.substr(0, length);
    }
    words.remove_prefix(std::max<size_t>(length, 1));
  }
  return escaped + '"';
}

std::string details_of(const ProfiledCall& call) {
  std::string tensors;
  for (const auto& tensor : call.tensors)
    tensors += text(tensors.empty() ? "" : ",", json(tensor.name), ":", json(to_text(tensor)));
  const double ipc = call.instructions_per_cycle;
  return text(R"({"tensors":{)", tensors, R"(},"kernel":)", json(call.kernel), R"(,"threads":)",
              call.threads, R"(,"bytes":)", fixed(call.bytes, 0), R"(,"operations":)",
              fixed(call.operations, 0), R"(,"share":)", fixed(std::fmin(call.share(), 1e9), 4),
              R"(,"share_of":)", json(bound_of(call)), R"(,"idle_before_us":)",
              fixed(call.idle_before * 1e6, 3),
              ipc > 0 ? R"(,"instructions_per_cycle":)" + fixed(ipc, 3) : "", "}");
}

}  // namespace

std::string trace_of(const std::vector<ProfiledCall>& calls, int64_t dropped) {
  const std::string process = text(R"("pid":)", getpid());
  std::string events = text(R"({"name":"process_name","ph":"M",)", process, R"(,"args":{"name":)",
                            json(program_invocation_short_name), "}}");
  // Streams get numbers above those of Linux's threads.
  constexpr int64_t kFirstStream = 1 << 23;
  std::map<std::tuple<DeviceType, int, int64_t>, int64_t> tracks;
  for (const ProfiledCall& call : calls) {
    const bool on_cpu = call.device.type == DeviceType::cpu;
    const auto [track, is_new] =
        tracks.try_emplace({call.device.type, call.device.index, call.lane},
                           on_cpu ? call.lane : kFirstStream + std::ssize(tracks));
    const std::string place = text(process, R"(,"tid":)", track->second);
    if (is_new) {
      events += text(",\n", R"({"name":"thread_name","ph":"M",)", place, R"(,"args":{"name":)",
                     json(text(call.device, on_cpu ? " thread " : " stream ", call.lane)), "}}");
    }
    // Both ends are rounded, so that neighbours do not come to overlap.
    const double start = std::round(call.start * 1e9);
    const double end = std::round((call.start + call.seconds) * 1e9);
    events += text(",\n", R"({"name":)", json(call.op), R"(,"cat":"latentops","ph":"X",)", place,
                   R"(,"ts":)", fixed(start / 1e3, 3), R"(,"dur":)", fixed((end - start) / 1e3, 3),
                   R"(,"args":)", details_of(call), "}");
  }
  return text(R"({"displayTimeUnit":"ns","otherData":{"dropped_calls":)", dropped,
              R"(},"traceEvents":[)", "\n", events, "\n]}\n");
}

}  // namespace latentops
