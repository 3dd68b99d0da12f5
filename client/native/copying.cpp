// Copies host memory on several threads, since one core cannot use all of the memory's bandwidth.
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <sched.h>

#include <algorithm>
#include <cstring>
#include <system_error>
#include <thread>

#include "calls.hpp"
#include "hooks.hpp"

namespace memlease {
namespace {

constexpr std::size_t kMaxThreads = 4;
constexpr std::size_t kLeastPerThread = 16 << 20;

using Piece = std::tuple<std::uintptr_t, std::uintptr_t, std::size_t>;  // target, source, size

// Copies the bytes from `start` to `end` of the pieces, taken end to end.
void copy_share(const std::vector<Piece>& pieces, std::size_t start, std::size_t end) {
  std::size_t at = 0;
  for (const auto& [target, source, size] : pieces) {
    const std::size_t low = std::max(start, at), high = std::min(end, at + size);
    if (low < high) {
      std::memcpy(reinterpret_cast<char*>(target) + (low - at),
                  reinterpret_cast<const char*>(source) + (low - at), high - low);
    }
    at += size;
  }
}

std::size_t threads_for(std::size_t total) {
  cpu_set_t allowed;
  if (total < 2 * kLeastPerThread || sched_getaffinity(0, sizeof allowed, &allowed)) return 1;
  return std::min<std::size_t>(
      {total / kLeastPerThread, kMaxThreads, std::size_t(CPU_COUNT(&allowed))});
}

void copy_all(const std::vector<Piece>& pieces) {
  std::size_t total = 0;
  for (const Piece& piece : pieces) total += std::get<2>(piece);
  const std::size_t count = threads_for(total);
  std::vector<std::thread> helpers;
  helpers.reserve(count);
  std::size_t start = 0;
  try {
    for (; helpers.size() + 1 < count; start += total / count) {
      helpers.emplace_back(copy_share, std::cref(pieces), start, start + total / count);
    }
  } catch (const std::system_error&) {  // No more threads can start, so this one copies the rest.
  }
  copy_share(pieces, start, total);
  for (std::thread& helper : helpers) helper.join();
}

}  // namespace

void bind_copying(nb::module_& module) {
  module.def("copy_all", [](const std::vector<Piece>& pieces) {
    without_gil([&] { return copy_all(pieces), 0; });
  });
}

}  // namespace memlease
