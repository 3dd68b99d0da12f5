#include "usage.hpp"

#include <chrono>

namespace memlease {

[[gnu::noinline]] void Log::add(Kind kind, Slot slot, Address address, Size requested,
                                Size actual) noexcept {
  if (entries.size() >= capacity) {
    ++dropped;
    return;
  }
  const std::chrono::nanoseconds now = std::chrono::steady_clock::now().time_since_epoch();
  entries.push_back({kind, slot, address, requested, actual, now.count(), scope});
}

}  // namespace memlease
