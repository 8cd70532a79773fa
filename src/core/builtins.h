// What the registry is handed by the layers below it, and how a typed function finds its operator.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "latentops/registry.h"
#include "latentops/schema.h"

namespace latentops {

// For an option that names the type of a result.
inline constexpr std::array<Choice, 3> kFloatChoices = {{
    {"fp32", static_cast<int32_t>(DType::fp32)},
    {"fp16", static_cast<int32_t>(DType::fp16)},
    {"bf16", static_cast<int32_t>(DType::bf16)},
}};

struct Plugin {
  std::string name;
  std::vector<Declaration> operators;
  size_t build = 0;  // a hash of its file
};

std::vector<Declaration> builtin_operators();
// Those that the build has compiled into the library.
std::vector<Plugin> builtin_plugins();

// All or none. Returns their names, the backward operators' too.
std::vector<std::string> register_plugin(Plugin plugin, bool replace);

template <class Args>
void run_builtin(const Args& args, const Context& context) {
  static const Operator& op = find_operator(Args::kName);
  op.run(&args, context);
}

}  // namespace latentops
