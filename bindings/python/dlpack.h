// The parts of the DLPack 1.x ABI that we read. A test compares them with the real header.
#pragma once

#include <cstdint>

namespace latentops::dlpack {

inline constexpr uint32_t kMajorVersion = 1;
inline constexpr uint32_t kMinorVersion = 3;

enum DeviceCode : int32_t { kCpu = 1, kCuda = 2, kPinnedHost = 3, kCudaManaged = 13 };
enum Flags : uint8_t { kReadOnly = 1, kIsCopy = 2 };

struct Version {
  uint32_t major;
  uint32_t minor;
};

struct Tensor {
  void* data;
  int32_t device_type;
  int32_t device_id;
  int32_t ndim;
  uint8_t code;
  uint8_t bits;
  uint16_t lanes;
  int64_t* shape;
  int64_t* strides;
  uint64_t byte_offset;
};

// What a "dltensor_versioned" capsule holds. A "dltensor" capsule's struct starts with its Tensor.
struct VersionedTensor {
  Version version;
  void* owner;
  void (*deleter)(VersionedTensor*);
  uint64_t flags;
  Tensor tensor;
};

// What a type's __dlpack_c_exchange_api__ capsule holds.
struct ExchangeTable {
  Version version;
  const ExchangeTable* older;
  void* allocate;
  void* export_owned;
  void* import_owned;
  // Borrows a view without any allocation. Nonzero, with a Python error set, if it fails.
  int (*view)(void* object, Tensor* out);
  void* current_stream;
};

}  // namespace latentops::dlpack
