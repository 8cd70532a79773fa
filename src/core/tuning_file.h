// The text of a tuning file:
//
//   latentops tuning 1
//   machine AMD EPYC, 26, 2
//   attention.keys 144
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

namespace latentops {

// By "operator.tile".
using TileSizes = std::map<std::string, int64_t>;

// Throws Error, with the reason, unless it is whole and this machine's.
TileSizes parse_tuning(std::string_view contents);
std::string format_tuning(const TileSizes& sizes);

}  // namespace latentops
