// Calls as text: a table for people, and a trace for Perfetto.
#pragma once

#include <array>
#include <charconv>
#include <string>
#include <vector>

#include "latentops/check.h"
#include "latentops/profile.h"

namespace latentops {

std::string table_of(const std::vector<ProfiledCall>& calls, int64_t dropped, bool each_call);
std::string trace_of(const std::vector<ProfiledCall>& calls, int64_t dropped);

// The same in every locale.
inline std::string fixed(double number, int decimals) {
  std::array<char, 400> digits{};
  return {
      digits.data(),
      std::to_chars(digits.begin(), digits.end(), number, std::chars_format::fixed, decimals).ptr};
}

inline std::string to_text(const ProfiledCall::Operand& tensor) {
  return text(tensor.dtype, tensor.shape);
}

inline std::string_view bound_of(const ProfiledCall& call) {
  return call.is_bound_by_memory() ? "bandwidth" : "peak";
}

}  // namespace latentops
