// What every entry point of the stand-in driver goes through.
//
// One lock guards all of a process's driver state. Bodies report errors by throwing a CUresult.
// Global containers are leaked on purpose, because finalisers call the driver during exit.
#pragma once

#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include <cstddef>
#include <functional>

namespace standin {

constexpr size_t granularity = 2 << 20;

// Each level includes the ones before it.
enum class Needs {
  nothing,
  init,     // cuInit has succeeded, in this very process
  health,   // there has been no sticky error
  context,  // the calling thread has a live context
};

CUresult enter(const char* function, Needs needs, const std::function<void()>& body);

// Fails this call with a sticky error, which also fails every later call that checks `health`.
[[noreturn]] void raise_sticky(CUresult error);

inline void require(bool condition, CUresult otherwise = CUDA_ERROR_INVALID_VALUE) {
  if (!condition) throw otherwise;
}

// The value that a map holds under a key which came from the caller.
template <class Map, class Key>
auto& lookup(Map& map, const Key& key, CUresult otherwise) {
  auto found = map.find(key);
  require(found != map.end(), otherwise);
  return found->second;
}

template <class T, class Value>
void store(T* out, Value value) {
  require(out != nullptr);
  *out = value;
}

// Handles are never reused, so that a stale one is always an error.
template <class Handle>
Handle new_handle() {
  static uintptr_t last = 0x1000;
  return (Handle)(last += 0x10);
}

constexpr size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

}  // namespace standin
