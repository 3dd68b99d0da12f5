#include "growth.hpp"

#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <utility>

#include "calls.hpp"
#include "driver.hpp"

namespace memlease {
namespace {

// A heap grows by at least this share of itself: few messages, and 3% of slack at the most.
constexpr Size kGrowth = 32, kMaxSpare = 256 << 20;
constexpr Size kLeastMove = 64 << 10, kMaxMoves = 4096;
constexpr Size kTolerated = 64;  // This share of a heap may lie idle in small runs.
constexpr Size kLeastSpan = 1 << 30, kMaxSpan = Size{1} << 42;

Address map_pages(Address address, Size size, int protection) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (address ? MAP_FIXED : 0);
  void* pages = mmap(reinterpret_cast<void*>(address), size, protection, flags, -1, 0);
  if (pages == MAP_FAILED) return 0;
  if (protection) madvise(pages, size, MADV_HUGEPAGE);  // Only advice, so it may be refused.
  return reinterpret_cast<Address>(pages);
}

// The old addresses stay mapped, or another thread's mmap could take them.
bool move_pages(Address from, Size size, Address to) {
  constexpr int kDontUnmap = 4;  // From Linux 5.7.
  const int flags = MREMAP_MAYMOVE | MREMAP_FIXED | kDontUnmap;
  return mremap(reinterpret_cast<void*>(from), size, size, flags, to) != MAP_FAILED;
}

Refusal no_addresses() {
  return {
      "the kernel refused a mapping: check `ulimit -v`, vm.max_map_count and "
      "vm.overcommit_memory"};
}

}  // namespace

// A GPU's own heap takes twice the capacity at once. Thousands of regions would use up the address
// space, and a program may limit it, so every other heap takes addresses in step with its size.
bool GrowingHeap::reserve(Size size) {
  const Size least = round_up(size, granule());
  Size span = std::min(2 * source.capacity, kMaxSpan);
  if (is_region || gpu() < 0) {
    span = std::min(span, std::max(8 * (backed_bytes() + least), kLeastSpan));
  }
  if (rlimit limit; getrlimit(RLIMIT_AS, &limit) == 0)
    span = std::min(span, limit.rlim_cur / kGrowth);
  for (;; span /= 8) {
    span = std::max(round_up(span, granule()), least);
    const Size total = span + granule();  // With a gap, so that no block spans two reservations.
    const Address address =
        gpu() < 0 ? map_pages(0, total, PROT_NONE) : driver::reserve(gpu(), total, granule());
    if (address) {
      note(additions_.reserved, {address, total});
      add_range({round_up(address, granule()), span});
      return true;
    }
    if (span == least) return false;
  }
}

Size GrowingHeap::step() const { return std::min(backed_bytes() / kGrowth, kMaxSpare); }

Chunk* GrowingHeap::allocate_or_grow(Size size) {
  const std::lock_guard lock(growth_mutex_);
  if (is_suspended()) throw Refusal{"the region is asleep: wake it first"};
  Chunk* chunk = allocate(size, kIdle);
  if (!chunk && in_step && gpu() < 0) chunk = compact(size);
  // Another thread may take the free space that the first growth counted on.
  for (bool extend = true; !chunk; extend = false) chunk = grow(size, extend);
  return chunk;
}

void GrowingHeap::unmap_idle() {
  for (const Segment& segment : take_idle(backed_bytes(), std::nullopt)) {
    map_pages(segment.address, segment.size, PROT_NONE);
    forget(segment.address);
  }
}

Heap::Claim GrowingHeap::claim_or_reserve(Size size, Size preferred, bool extend) {
  for (;;) {
    if (const auto claimed = claim(size, preferred, kIdle, extend)) return *claimed;
    if (!reserve(footprint(size))) throw no_addresses();
  }
}

Size GrowingHeap::move_unit() const {
  Size unit = kLeastMove;
  while (unit < kHugePage && unit * kMaxMoves < backed_bytes()) unit *= 2;
  return unit;
}

// Null if the idle pages are too few. They then lie together, where the heap can grow.
Chunk* GrowingHeap::compact(Size size) {
  const Size wanted = round_up(footprint(size), kLeastMove);
  if (wanted > source.capacity) return nullptr;
  const Size room = round_up(wanted, kHugePage) + 2 * kHugePage;
  const Address address = align_claim(claim_or_reserve(room, room, false).address, kHugePage);
  std::vector<Segment> moved;
  Address next = address;
  const auto gather = [&](Size unit) {
    const Size missing = round_up(address + wanted - next, unit);
    for (const Segment& idle : take_idle(missing, std::nullopt, false, unit)) {
      if (move_pages(idle.address, idle.size, next) ||
          map_pages(next, idle.size, PROT_READ | PROT_WRITE)) {
        map_pages(idle.address, idle.size, PROT_NONE);
        forget(idle.address);
        moved.push_back({std::exchange(next, next + idle.size), idle.size, idle.hold});
      } else {
        commit({idle}, 0, kIdle);
      }
    }
  };
  gather(kHugePage);
  // Smaller runs break huge pages up, so they move only if they add up to much.
  if (next < address + wanted && backed_bytes() - live_bytes() > backed_bytes() / kTolerated) {
    gather(move_unit());
  }
  if (!moved.empty()) return commit(moved, size, kIdle);
  forget(address);
  return nullptr;
}

Chunk* GrowingHeap::grow(Size size, bool extend) {
  if (!source.lease) {
    const auto [address, needed, room] =
        claim_or_reserve(size, footprint(size) + kHugePage, extend);
    const Size grown = std::min(round_up(address + needed, kHugePage) - address, room);
    if (map_pages(address, grown, PROT_READ | PROT_WRITE)) {
      return commit({{address, grown, 0}}, size, kIdle);
    }
    forget(address);
    throw no_addresses();
  }
  Lease& lease = *source.lease;
  const bool on_host = gpu() < 0;
  const Size taken = footprint(size);
  if (taken > source.capacity) {  // The daemon refuses, unless a restart has given it more.
    for (const auto& grant : lease.allocate({source.device, taken, 0, size, true})) {
      lease.release(grant.hold, 0);
    }
  }
  const Size spare = in_step && on_host ? 0 : step();
  const auto [address, needed, room] = claim_or_reserve(size, taken + spare + kHugePage, extend);
  // The kernel gives a huge page only where all of it is mapped.
  const Address end = round_up(address + std::max(needed, spare), kHugePage);

  std::vector<Lease::Grant> grants;
  std::vector<Segment> segments;
  std::optional<Refusal> refusal;
  try {
    grants = lease.allocate({source.device, needed, std::min(end - address, room), size, on_host});
    for (const Lease::Grant& grant : grants) {
      const Address next =
          segments.empty() ? address : segments.back().address + segments.back().size;
      map(next, grant);
      segments.push_back({next, grant.size, grant.hold});
    }
  } catch (const Refusal& caught) {
    refusal = caught;
  }
  for (std::size_t i = 0; i < grants.size(); ++i) {
    if (grants[i].fd >= 0) close(grants[i].fd);
    if (i >= segments.size()) lease.release(grants[i].hold, 0);
  }
  // What was mapped before a failure stays, as idle memory.
  Chunk* chunk = nullptr;
  if (segments.empty()) {
    forget(address);
  } else {
    chunk = commit(segments, refusal ? 0 : size, kIdle);
  }
  if (refusal) throw *refusal;
  return chunk;
}

void GrowingHeap::map(Address address, const Lease::Grant& grant) {
  if (gpu() < 0) {
    if (!map_pages(address, grant.size, PROT_READ | PROT_WRITE)) throw no_addresses();
    return;
  }
  if (grant.fd < 0) throw Refusal{"this process has no descriptor left: raise `ulimit -n`"};
  if (const int status = driver::map(gpu(), source.peers, address, grant.size, grant.fd)) {
    throw Refusal{"the driver could not map a segment: status " + std::to_string(status)};
  }
  note(additions_.mapped, {address, grant.size});
}

Heap::Snapshot GrowingHeap::fall_asleep(Size unit) {
  std::unique_lock lock(growth_mutex_, std::defer_lock);
  without_gil([&] { lock.lock(); });
  return suspend(unit);
}

void GrowingHeap::note(std::vector<Range>& list, Range range) {
  const std::lock_guard lock(heaps_mutex);
  list.push_back(range);
}

GrowingHeap::Additions GrowingHeap::take_additions() {
  const std::lock_guard lock(heaps_mutex);
  return std::exchange(additions_, {});
}

}  // namespace memlease
