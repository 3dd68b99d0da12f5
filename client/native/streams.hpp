// Which CUDA stream the calling thread is on, in the frameworks that are loaded.
#pragma once

#include "calls.hpp"
#include "heap.hpp"

namespace memlease {

inline constexpr std::uint64_t kLegacyHandle = 1, kPerThreadHandle = 2;

// The number by which heaps know the stream with this handle.
Stream tag_of(std::uint64_t handle);

struct CurrentStream {
  std::uint64_t handle = kLegacyHandle;
  nb::object owner;  // CuPy's object for it, if it is one of CuPy's.
};

// These need the GIL. The second gives CuPy's stream or, if that is the default, PyTorch's.
CurrentStream stream_in_cupy(nb::handle ordinal);
CurrentStream stream_in_either(nb::handle ordinal);

void bind_streams(nb::module_& module);

}  // namespace memlease
