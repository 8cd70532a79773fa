// ASan's interface, whose header clang-tidy's package lacks.
#pragma once

#include <cstddef>

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" {
void __sanitizer_start_switch_fiber(void** fake_stack, const void* stack, size_t size);
void __sanitizer_finish_switch_fiber(void* fake_stack, const void** stack, size_t* size);
void __asan_poison_memory_region(const volatile void* begin, size_t size);
void __asan_unpoison_memory_region(const volatile void* begin, size_t size);
void* __asan_region_is_poisoned(void* begin, size_t size);
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)
