#include "growth.hpp"

#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <utility>

#include "calls.hpp"
#include "driver.hpp"

namespace memlease {
namespace {

// A heap grows by at least 1/32 of its size, which needs few requests and wastes at most 3%.
constexpr Size kGrowthDivisor = 32, kMaxSpare = 256 << 20;
constexpr Size kLeastMove = 64 << 10, kMaxMoves = 4096;
// Compaction ignores small idle ranges until more than 1/64 of the heap is idle.
constexpr Size kIdleDivisor = 64;
constexpr Size kLeastSpan = 1 << 30, kMaxSpan = Size{1} << 42;

Address map_pages(Address address, Size size, int protection) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (address ? MAP_FIXED : 0);
  void* pages = mmap(reinterpret_cast<void*>(address), size, protection, flags, -1, 0);
  if (pages == MAP_FAILED) return 0;
  if (protection) madvise(pages, size, MADV_HUGEPAGE);  // This is only advice, so it may fail.
  return reinterpret_cast<Address>(pages);
}

// Moves pages to a new address. The old range stays mapped, because another thread's mmap could
// otherwise take it.
bool move_pages(Address from, Size size, Address to) {
  constexpr int kDontUnmap = 4;  // From Linux 5.7.
  const int flags = MREMAP_MAYMOVE | MREMAP_FIXED | kDontUnmap;
  return mremap(reinterpret_cast<void*>(from), size, size, flags, to) != MAP_FAILED;
}

AllocationError mapping_error() {
  return {
      "the kernel refused a mapping: check `ulimit -v`, vm.max_map_count and "
      "vm.overcommit_memory"};
}

}  // namespace

// A GPU's main heap reserves twice the device's capacity at once. Every other heap reserves
// addresses in proportion to its size, because thousands of regions would otherwise exhaust the
// address space, which a program may also limit.
bool GrowingHeap::reserve(Size size) {
  const Size least = round_up(size, granule());
  Size span = std::min(2 * source.capacity, kMaxSpan);
  if (is_region || gpu() < 0) {
    span = std::min(span, std::max(8 * (backed_bytes() + least), kLeastSpan));
  }
  if (rlimit limit; getrlimit(RLIMIT_AS, &limit) == 0)
    span = std::min(span, limit.rlim_cur / kGrowthDivisor);
  for (;; span /= 8) {
    span = std::max(round_up(span, granule()), least);
    // The extra granule leaves a gap, so that no block spans two reservations.
    const Size total = span + granule();
    const Address address =
        gpu() < 0 ? map_pages(0, total, PROT_NONE) : driver::reserve(gpu(), total, granule());
    if (address) {
      record(additions_.reserved, {address, total});
      add_range({round_up(address, granule()), span});
      return true;
    }
    if (span == least) return false;
  }
}

Size GrowingHeap::growth_step() const {
  return std::min(backed_bytes() / kGrowthDivisor, kMaxSpare);
}

Chunk* GrowingHeap::allocate_or_grow(Size size) {
  const std::lock_guard lock(growth_mutex_);
  if (is_suspended()) throw AllocationError{"the region is asleep: wake it first"};
  Chunk* chunk = allocate(size, kIdle);
  if (!chunk && in_step && gpu() < 0) chunk = compact(size);
  // Another thread may take the free space that the first growth counted on.
  for (bool extend = true; !chunk; extend = false) chunk = grow(size, extend);
  return chunk;
}

void GrowingHeap::unmap_idle() {
  for (const Segment& segment : take_idle(backed_bytes(), std::nullopt)) {
    map_pages(segment.address, segment.size, PROT_NONE);
    mark_unbacked(segment.address);
  }
}

Heap::Claim GrowingHeap::claim_or_reserve(Size size, Size preferred, bool extend) {
  for (;;) {
    if (const auto claimed = claim(size, preferred, kIdle, extend)) return *claimed;
    if (!reserve(footprint(size))) throw mapping_error();
  }
}

Size GrowingHeap::move_unit() const {
  Size unit = kLeastMove;
  while (unit < kHugePage && unit * kMaxMoves < backed_bytes()) unit *= 2;
  return unit;
}

// Moves idle pages next to each other, and allocates the block from them. Returns null if there are
// too few idle pages. The moved pages then lie where the heap can grow to extend them.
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
        mark_unbacked(idle.address);
        moved.push_back({std::exchange(next, next + idle.size), idle.size, idle.hold});
      } else {
        commit({idle}, 0, kIdle);
      }
    }
  };
  gather(kHugePage);
  // Moving smaller ranges splits huge pages, so do it only if much of the heap is idle.
  if (next < address + wanted && backed_bytes() - live_bytes() > backed_bytes() / kIdleDivisor) {
    gather(move_unit());
  }
  if (!moved.empty()) return commit(moved, size, kIdle);
  mark_unbacked(address);
  return nullptr;
}

// Adds backing for a block, and allocates the block. With `extend`, the new backing may only
// complete a free neighbour, so the result is null if another thread takes that neighbour first.
Chunk* GrowingHeap::grow(Size size, bool extend) {
  if (!source.lease) {
    const auto [address, needed, room] =
        claim_or_reserve(size, footprint(size) + kHugePage, extend);
    const Size grown = std::min(round_up(address + needed, kHugePage) - address, room);
    if (map_pages(address, grown, PROT_READ | PROT_WRITE)) {
      return commit({{address, grown, 0}}, size, kIdle);
    }
    mark_unbacked(address);
    throw mapping_error();
  }
  Lease& lease = *source.lease;
  const bool on_host = gpu() < 0;
  const Size taken = footprint(size);
  // Let the daemon produce the error before any addresses are reserved. The request succeeds only
  // if the daemon has restarted with a larger capacity.
  if (taken > source.capacity) {
    for (const auto& grant : lease.allocate({source.device, taken, 0, size, true})) {
      lease.release(grant.hold, 0);
    }
  }
  const Size spare = in_step && on_host ? 0 : growth_step();
  const auto [address, needed, room] = claim_or_reserve(size, taken + spare + kHugePage, extend);
  // The kernel uses a huge page only if the whole aligned range is mapped.
  const Address end = round_up(address + std::max(needed, spare), kHugePage);

  std::vector<Lease::Grant> grants;
  std::vector<Segment> segments;
  std::optional<AllocationError> failure;
  try {
    grants = lease.allocate({source.device, needed, std::min(end - address, room), size, on_host});
    for (const Lease::Grant& grant : grants) {
      const Address next =
          segments.empty() ? address : segments.back().address + segments.back().size;
      map(next, grant);
      segments.push_back({next, grant.size, grant.hold});
    }
  } catch (const AllocationError& caught) {
    failure = caught;
  }
  for (std::size_t i = 0; i < grants.size(); ++i) {
    if (grants[i].fd >= 0) close(grants[i].fd);
    if (i >= segments.size()) lease.release(grants[i].hold, 0);
  }
  // Segments that were mapped before a failure stay in the heap as idle memory.
  Chunk* chunk = nullptr;
  if (segments.empty()) {
    mark_unbacked(address);
  } else {
    chunk = commit(segments, failure ? 0 : size, kIdle);
  }
  if (failure) throw *failure;
  return chunk;
}

void GrowingHeap::map(Address address, const Lease::Grant& grant) {
  if (gpu() < 0) {
    if (!map_pages(address, grant.size, PROT_READ | PROT_WRITE)) throw mapping_error();
    return;
  }
  if (grant.fd < 0) throw AllocationError{"this process has no descriptor left: raise `ulimit -n`"};
  if (const int status = driver::map(gpu(), source.peers, address, grant.size, grant.fd)) {
    throw AllocationError{"the driver could not map a segment: status " + std::to_string(status)};
  }
  record(additions_.mapped, {address, grant.size});
}

Heap::Contents GrowingHeap::suspend_after_growth(Size unit) {
  std::unique_lock lock(growth_mutex_, std::defer_lock);
  without_gil([&] { lock.lock(); });
  return suspend(unit);
}

void GrowingHeap::record(std::vector<Range>& list, Range range) {
  const std::lock_guard lock(heaps_mutex);
  list.push_back(range);
}

GrowingHeap::Additions GrowingHeap::take_additions() {
  const std::lock_guard lock(heaps_mutex);
  return std::exchange(additions_, {});
}

}  // namespace memlease
