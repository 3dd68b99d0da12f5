// A stress test that uses one heap from several threads, to run under the sanitizers. The addresses
// are real memory here, so overlapping blocks show up both as wrong bytes and as a data race.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <thread>

#include "address_map.hpp"
#include "heap.hpp"

using namespace memlease;

namespace {

constexpr Size kGranule = 4096;
constexpr Size kSpan = 64 << 20;
constexpr int kThreads = 4;
constexpr int kSteps = 20000;

struct MarkedBlock {
  Chunk* chunk;
  Size size;
  Stream stream;
  unsigned char mark;

  unsigned char* bytes() const { return reinterpret_cast<unsigned char*>(chunk->address); }
};

void require(bool holds, const char* fault) {
  if (holds) return;
  std::fprintf(stderr, "%s\n", fault);
  std::abort();
}

Chunk* allocate(Heap& heap, ReleaseUnit unit, Size size, Stream stream) {
  Chunk* chunk = heap.allocate(size, stream);
  for (bool extend = true; !chunk; extend = false) {
    const auto claim = heap.claim(size, 4 * kGranule, stream, extend);
    require(claim.has_value(), "the address range is used up");
    const Size piece = unit == ReleaseUnit::Segments ? kGranule : claim->claimed;
    std::vector<Segment> segments;
    for (Size offset = 0; offset < claim->claimed; offset += piece) {
      segments.push_back({claim->address + offset, piece, 1});
    }
    chunk = heap.commit(segments, size, stream);
    require(chunk || extend, "growth of the block's own size did not make room");
  }
  return chunk;
}

void check_and_free(Heap& heap, const MarkedBlock& block) {
  const auto intact = [&](unsigned char byte) { return byte == block.mark; };
  require(std::all_of(block.bytes(), block.bytes() + block.size, intact),
          "a block was overwritten");
  heap.free(block.chunk, block.stream);
}

void trim(Heap& heap, Size wanted) {
  for (const Segment& segment : heap.take_idle(wanted, std::nullopt)) {
    std::memset(reinterpret_cast<void*>(segment.address), 0xEE, segment.size);
    heap.mark_unbacked(segment.address);
  }
}

void work(Heap& heap, ReleaseUnit unit, unsigned seed) {
  std::mt19937 random(seed);
  std::vector<MarkedBlock> live;
  for (int step = 0; step < kSteps; ++step) {
    const unsigned choice = random() % 100;
    if (choice < 48 && live.size() < 200) {
      const Size size = 1 + random() % (choice < 4 ? 40000 : 1500);
      const Stream stream = unit == ReleaseUnit::Segments ? 1 + random() % 3 : kIdle;
      const auto mark = static_cast<unsigned char>(random());
      live.push_back({allocate(heap, unit, size, stream), size, stream, mark});
      std::memset(live.back().bytes(), mark, size);
    } else if (choice < 96 && !live.empty()) {
      std::swap(live[random() % live.size()], live.back());
      check_and_free(heap, live.back());
      live.pop_back();
    } else if (choice == 97) {
      trim(heap, 1 + random() % (32 * kGranule));
    } else if (choice == 98) {
      heap.mark_idle(1 + random() % 3, heap.clock());
    } else if (choice == 99) {
      heap.validate();
    }
  }
  for (const MarkedBlock& block : live) check_and_free(heap, block);
}

// Compares AddressMap with std::map. Few keys and many steps produce long probe sequences, some of
// which wrap around the end of the table.
void check_address_map() {
  std::mt19937 random(0);
  AddressMap<std::vector<int>> table;
  std::map<Address, int> model;
  for (int step = 0; step < 10 * kSteps; ++step) {
    const Address key = 64 * (1 + random() % (200 + step / 100));
    const auto known = model.extract(key);
    require(!known == !table.find(key), "the table has a missing or extra key");
    if (known) {
      require(table.extract(key) == std::vector{known.mapped()}, "the table has a wrong value");
    } else {
      table.insert(key, {model[key] = step});
    }
  }
}

}  // namespace

int main() {
  check_address_map();
  for (ReleaseUnit unit :
       {ReleaseUnit::Pages, ReleaseUnit::Segments, ReleaseUnit::SeparateSegments}) {
    void* memory = std::aligned_alloc(kGranule, kSpan);
    std::atomic<std::int64_t> live_bytes{0};
    Heap heap(unit, 64, kGranule, &live_bytes);
    heap.add_range({reinterpret_cast<Address>(memory), kSpan});

    std::vector<std::thread> threads;
    for (int seed = 0; seed < kThreads; ++seed) {
      threads.emplace_back(work, std::ref(heap), unit, seed);
    }
    for (std::thread& thread : threads) thread.join();

    const Stream stream = unit == ReleaseUnit::Segments ? 1 : kIdle;
    const MarkedBlock last{allocate(heap, unit, 1, stream), 0, stream, 0};
    const Heap::Contents contents = heap.suspend(kGranule);
    require(contents.live.size() == 1 && live_bytes == 0, "a sleeping heap is miscounted");
    check_and_free(heap, last);
    heap.resume(std::vector<std::int64_t>(contents.segments.size(), 2));

    trim(heap, kSpan);
    heap.validate();
    require(live_bytes == 0 && heap.backed_bytes() == 0, "memory was lost");
    require(heap.claim(kSpan, 0, kIdle, false).has_value(), "the range is not whole again");
    std::free(memory);
  }
  std::puts("the heap survived");
}
