// The text of Schema::fuses, taken apart.
#pragma once

#include <string>
#include <vector>

#include "latentops/declaration.h"

namespace latentops {

// results = name(arguments). An argument is a name, a number, or a choice in single quotes.
struct PatternStep {
  std::vector<std::string> results;
  std::string name;
  std::vector<std::string> arguments;
};

inline bool is_literal(const std::string& argument) { return argument[0] < 'A'; }

// Throws Error unless the steps are well formed, and give all of the operator's outputs.
std::vector<PatternStep> parse_pattern(const Declaration& op, const std::string& pattern);

}  // namespace latentops
