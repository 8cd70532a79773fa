// What this machine can do at best. Each is measured when it is first asked for.
#pragma once

namespace latentops::cpu {

// Bytes read and written a second, by a copy that touches about `bytes`, and so may stay in cache.
double bandwidth(int threads, double bytes);

// Operations a second of multiply-adds in registers: in fp32, or in bf16 if that is allowed and
// faster.
double peak(int threads, bool in_bf16);

}  // namespace latentops::cpu
