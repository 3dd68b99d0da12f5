// Finds the calling thread's current CUDA stream in CuPy or PyTorch, if they are loaded.
#pragma once

#include "calls.hpp"
#include "heap.hpp"

namespace memlease {

inline constexpr std::uint64_t kLegacyHandle = 1, kPerThreadHandle = 2;

// Returns the tag by which heaps identify the stream with this handle.
Stream tag_of(std::uint64_t handle);

struct CurrentStream {
  std::uint64_t handle = kLegacyHandle;
  nb::object owner;  // CuPy's stream object, if the stream comes from CuPy.
};

// Both functions return the current stream, and need the GIL. `stream_in_either` returns CuPy's
// stream, or PyTorch's if CuPy is on the default stream.
CurrentStream stream_in_cupy(nb::handle ordinal);
CurrentStream stream_in_either(nb::handle ordinal);

void bind_streams(nb::module_& module);

}  // namespace memlease
