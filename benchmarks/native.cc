// The floor, and the fused write through the C++ API, as loops that Python times through ctypes.
#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "latentops/ops.h"

namespace {

using latentops::DType;
using latentops::Tensor;

constexpr int64_t kLatent = 512;
constexpr int64_t kRotary = 64;
constexpr int64_t kPageSize = 128;
constexpr int64_t kLatentBytes = 2 * kLatent;
constexpr int64_t kRowBytes = 2 * (kLatent + kRotary);
constexpr int64_t kLine = 64;
constexpr int64_t kChunk = 32;

using TorchParallelFor = int32_t (*)(int64_t, int64_t, int64_t, void (*)(int64_t, int64_t, void*),
                                     void*);

// The same fields as Job in native.py.
struct Job {
  const std::byte* kv;
  const void* gamma;
  const void* cos;
  const void* sin;
  const float* scale;
  const int64_t* slots;  // every slot, twice over, so that a call's slots never wrap
  std::byte* k_cache;
  std::byte* c_kv_cache;
  TorchParallelFor parallel_for;
  int64_t tokens;
  int64_t pages;
  DType kv_type;
  DType cache_type;
  int32_t nz;
  int32_t threads;

  const int64_t* slots_of(int64_t call) const {
    return slots + call * tokens % (pages * kPageSize);
  }
};

template <class Body>
void split(const Job& job, int64_t count, int64_t parts, Body body) {
  if (parts == 1) return body(0, count);
  const auto erased = [](int64_t begin, int64_t end, void* state) {
    (*static_cast<Body*>(state))(begin, end);
  };
  job.parallel_for(0, count, (count + parts - 1) / parts, erased, &body);
}

template <int64_t kBytes>
void stream(std::byte* to, const std::byte* from) {
#if defined(__AVX512F__)
  if constexpr (kBytes == kLine) {
    return _mm512_stream_si512(reinterpret_cast<__m512i*>(to), _mm512_loadu_si512(from));
  }
#endif
  for (int64_t at = 0; at < kBytes; at += kChunk) {
#if defined(__AVX__)
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to + at),
                        _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from + at)));
#elif defined(__aarch64__)
    asm volatile("ldp q0, q1, [%1]; stnp q0, q1, [%0]" ::"r"(to + at), "r"(from + at)
                 : "v0", "v1", "memory");
#else
    std::memcpy(to + at, from + at, kChunk);
#endif
  }
}

enum Stores { kPlain, kPrefetching, kStreaming };

// Moves each token's bytes to where the fused write would put them, and computes nothing.
// The source is prefetched to cache level kReadAheadTo, or not at all for 0.
template <Stores kStores, bool kNz, int kReadAheadTo>
void scatter(const Job job, const int64_t* slots, int64_t begin, int64_t end) {
  constexpr int64_t kPiece = kNz ? kChunk : kLine;
  constexpr int64_t kPieceStride = kNz ? kPageSize * kChunk : kLine;
  const auto copy = [&](int64_t token, std::byte* cache, int64_t first, int64_t bytes) {
    const auto row = [&](int64_t slot) {
      return cache + (kNz ? slot / kPageSize * kPageSize * bytes + slot % kPageSize * kChunk
                          : slot * bytes);
    };
    const std::byte* from = job.kv + token * kRowBytes + first;
    std::byte* to = row(slots[token]);
    const std::byte* later = row(slots[std::min(token + (kNz ? 1 : 4), end - 1)]);
    for (int64_t piece = 0; piece < bytes / kPiece; ++piece, from += kPiece) {
      if (kReadAheadTo == 1) __builtin_prefetch(from + 8 * kRowBytes);
      if (kReadAheadTo == 2) __builtin_prefetch(from + 24 * kRowBytes, 0, 2);
      if (kStores == kPrefetching) __builtin_prefetch(later + piece * kPieceStride, 1);
      if (kStores == kStreaming) {
        stream<kPiece>(to + piece * kPieceStride, from);
      } else {
        std::memcpy(to + piece * kPieceStride, from, kPiece);
      }
    }
  };
  for (int64_t token = begin; token < end; ++token) {
    copy(token, job.c_kv_cache, 0, kLatentBytes);
    copy(token, job.k_cache, kLatentBytes, kRowBytes - kLatentBytes);
  }
#if defined(__x86_64__)
  if (kStores == kStreaming) _mm_sfence();
#endif
}

template <bool kNz>
auto scatter_for(int strategy) {
  constexpr std::array kAll = {scatter<kPlain, kNz, 0>, scatter<kPrefetching, kNz, 1>,
                               scatter<kStreaming, kNz, 0>, scatter<kStreaming, kNz, 1>,
                               scatter<kStreaming, kNz, 2>};
  return kAll.at(strategy);
}

}  // namespace

extern "C" void run_floor(const Job* job, int strategy, int threads, int64_t first, int64_t calls) {
  const auto run = job->nz != 0 ? scatter_for<true>(strategy) : scatter_for<false>(strategy);
  for (int64_t call = first; call < first + calls; ++call) {
    split(*job, job->tokens, threads,
          [&](int64_t begin, int64_t end) { run(*job, job->slots_of(call), begin, end); });
  }
}

// With `read_back`, each call's latent rows are then read, as attention would. Returns their sum.
extern "C" uint64_t run_latentops(const Job* job, int read_back, int64_t first, int64_t calls) {
  const auto rows = [&](const void* data, int64_t width) {
    return Tensor(data, job->kv_type, {job->tokens, 1, 1, width});
  };
  const auto cache = [&](void* data, int64_t width) {
    return Tensor(data, job->cache_type, {job->pages, kPageSize, 1, width});
  };
  const auto scale = [&](int64_t width) {
    return job->scale == nullptr ? Tensor() : Tensor(job->scale, DType::fp32, {width});
  };
  latentops::KvRmsNormRopeCacheArgs args{
      .kv = rows(job->kv, kLatent + kRotary),
      .gamma = Tensor(job->gamma, job->kv_type, {kLatent}),
      .cos = rows(job->cos, kRotary),
      .sin = rows(job->sin, kRotary),
      .k_cache = cache(job->k_cache, kRotary),
      .c_kv_cache = cache(job->c_kv_cache, kLatent),
      .k_rope_scale = scale(kRotary),
      .c_kv_scale = scale(kLatent),
      .cache_mode = job->nz != 0 ? latentops::CacheMode::pa_nz : latentops::CacheMode::pa_bnsd};
  // Every contestant runs on torch's threads.
  const auto on_torch = [](void* pool, int workers, void (*work)(void*, int), void* state) {
    split(*static_cast<const Job*>(pool), workers, workers, [&](int64_t begin, int64_t end) {
      for (int64_t worker = begin; worker < end; ++worker) work(state, static_cast<int>(worker));
    });
  };
  uint64_t sum = 0;
  for (int64_t call = first; call < first + calls; ++call) {
    const int64_t* slots = job->slots_of(call);
    args.index = Tensor(slots, DType::int64, {job->tokens});
    latentops::kv_rmsnorm_rope_cache(
        args, {.threads = job->threads, .parallel_for = on_torch, .pool = const_cast<Job*>(job)});
    for (int64_t token = 0; read_back != 0 && token < job->tokens; ++token) {
      const auto* row = reinterpret_cast<uint64_t*>(job->c_kv_cache + slots[token] * kLatentBytes);
      for (int64_t word = 0; word < kLatentBytes / 8; ++word) sum += row[word];
    }
  }
  return sum;
}
