// Listed here, and not self-registered, because a static link drops objects that nothing names.
#include "core/schema.h"
#include "ops/kv_rmsnorm_rope_cache/op.h"
#include "ops/norm_rope_reshape/op.h"
#include "ops/rms_norm/op.h"
#include "ops/rope/op.h"

namespace latentops {

std::vector<const Operator*> builtin_operators() {
  return {
      &ops::kv_rmsnorm_rope_cache::definition(),
      &ops::norm_rope_reshape::definition(),
      &ops::rms_norm::definition(),
      &ops::rope::definition(),
  };
}

}  // namespace latentops
