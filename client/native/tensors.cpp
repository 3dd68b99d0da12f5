#include "tensors.hpp"

#include <algorithm>

namespace memlease {
namespace {

constexpr Size kAlignment = 512;
constexpr Size kLeastPiece = 2 << 20;
constexpr std::size_t kMaxFences = 1 << 16;  // Beyond these, a block waits for the whole device.

template <class Container, class Predicate>
void erase_if(Container& container, Predicate predicate) {
  container.erase(std::remove_if(container.begin(), container.end(), predicate), container.end());
}

}  // namespace

// Blocks

Address Tensors::allocate(Heap& heap, const Request& request) {
  while (!fences_.empty() && try_to_lower(fences_.front())) fences_.pop_front();
  if (const auto arena = arena_for(heap, request)) {
    if (Chunk* chunk = arena->heap.allocate(request.size, request.stream)) {
      return note(arena->heap, chunk, request, arena);
    }
    Chunk* piece = heap.allocate(size_to_ask_for(request), request.stream);
    return piece ? adopt(heap, piece, request) : 0;
  }
  Chunk* chunk = heap.allocate(request.size, request.stream);
  if (!chunk && fences_.size() > 1) {  // One slow stream may be holding up the line.
    erase_if(fences_, [this](Fence& fence) { return try_to_lower(fence); });
    chunk = heap.allocate(request.size, request.stream);
  }
  return chunk ? note(heap, chunk, request, nullptr) : 0;
}

Size Tensors::size_to_ask_for(const Request& request) {
  return pool_for(request) ? std::max(request.size, kLeastPiece) : request.size;
}

Address Tensors::adopt(Heap& heap, Chunk* chunk, const Request& request) {
  const auto arena = arena_for(heap, request);
  if (!arena) return note(heap, chunk, request, nullptr);

  const Address address = chunk->address;
  const Size size = arena->heap.footprint(chunk->requested);
  arena->pieces[address] = chunk;
  arena->heap.add_range({address, size});
  arena->heap.claim(size, size, request.stream, false);
  Chunk* part = arena->heap.commit({{address, size, 0}}, request.size, request.stream);
  return note(arena->heap, part, request, arena);
}

Address Tensors::note(Heap& heap, Chunk* chunk, const Request& request,
                      std::shared_ptr<Arena> arena) {
  blocks_.insert(chunk->address, Block{&heap, chunk, request, std::move(arena), {}});
  count(request, +1);
  return chunk->address;
}

void Tensors::count(const Request& request, int sign) {
  const auto size = static_cast<std::int64_t>(request.size);
  Usage& used = usage[request.device];
  used.blocks.move(sign);
  used.requested_bytes.move(sign * size);
  used.allocated_bytes.move(sign * ((size + kAlignment - 1) / kAlignment * kAlignment));
}

void Tensors::free(Address address) {
  if (!blocks_.find(address)) return;
  Block block = blocks_.extract(address);
  count(block.request, -1);
  Arena* arena = block.arena.get();
  if (arena && !arena->released && !block.users.empty()) {
    arena->shelved.push_back(block.chunk);
    return;
  }
  const bool fenced = !arena && !block.users.empty();
  block.heap->free(block.chunk, fenced ? raise_fence(block) : block.request.stream);
  if (arena && arena->released) give_back_idle_pieces(*arena);
}

// Fences

void Tensors::record_stream(Address address, driver::StreamHandle handle, Stream stream) {
  Block* block = blocks_.find(address);
  if (!block || block->request.stream == stream) return;
  auto& users = block->users;
  if (std::find(users.begin(), users.end(), handle) == users.end()) users.push_back(handle);
}

// Gives the number to free the block under.
Stream Tensors::raise_fence(Block& block) {
  const int device = block.request.device;
  // An event would become part of the graph that is being captured.
  if (is_capturing(device) || fences_.size() >= kMaxFences) return kMany;

  Fence fence{block.heap, next_fence_++, device, {}};
  block.users.push_back(block.request.handle);
  for (driver::StreamHandle user : block.users) {
    // Only its own thread can name a per-thread stream, and the driver refuses another GPU's.
    const bool per_thread = user == reinterpret_cast<driver::StreamHandle>(2);
    const driver::Event event = per_thread ? nullptr : driver::record_event(device, user);
    if (!event) {
      for (driver::Event each : fence.events) driver::destroy_event(device, each);
      return kMany;
    }
    fence.events.push_back(event);
  }
  fences_.push_back(std::move(fence));
  return fences_.back().number;
}

bool Tensors::try_to_lower(Fence& fence) {
  for (; !fence.events.empty(); fence.events.pop_back()) {
    if (!driver::has_happened(fence.device, fence.events.back())) return false;
    driver::destroy_event(fence.device, fence.events.back());
  }
  if (fence.heap) fence.heap->settle(fence.number, ~std::uint64_t{0});
  return true;
}

void Tensors::drop_fences(const Heap& heap) {
  for (Fence& fence : fences_) {
    if (fence.heap == &heap) fence.heap = nullptr;
  }
}

// Pools

Tensors::Arena::Arena(Heap& parent)
    : parent(parent), heap(Backing::Islands, kAlignment, kAlignment, &live_bytes) {}

void Tensors::begin_capture(int device, PoolId id, Filter filter) {
  ++pools_[{device, id}].uses;
  captures_.push_back({device, id, std::move(filter)});
}

void Tensors::end_capture(int device, PoolId id) {
  erase_if(captures_, [&](const Capture& each) { return each.device == device && each.id == id; });
}

bool Tensors::is_capturing(int device) const {
  return std::any_of(captures_.begin(), captures_.end(),
                     [device](const Capture& each) { return each.device == device; });
}

Tensors::Pool* Tensors::pool_for(const Request& request) {
  for (auto capture = captures_.rbegin(); capture != captures_.rend(); ++capture) {
    if (capture->device == request.device && capture->filter(request.handle)) {
      return &pools_.at({capture->device, capture->id});
    }
  }
  return nullptr;
}

std::shared_ptr<Tensors::Arena> Tensors::arena_for(Heap& heap, const Request& request) {
  Pool* pool = pool_for(request);
  if (!pool) return nullptr;
  auto& arena = pool->arenas[&heap];
  if (!arena) arena = std::make_shared<Arena>(heap);
  return arena;
}

void Tensors::release_pool(int device, PoolId id) {
  const auto found = pools_.find({device, id});
  if (found == pools_.end() || --found->second.uses > 0) return;
  end_capture(device, id);  // One that failed may never have been ended.
  for (const auto& entry : found->second.arenas) {
    Arena& arena = *entry.second;
    arena.released = true;
    for (Chunk* chunk : arena.shelved) arena.heap.free(chunk, kMany);
    give_back_idle_pieces(arena);
  }
  pools_.erase(found);
}

// The last replay may still be running, on any stream.
void Tensors::give_back_idle_pieces(Arena& arena) {
  for (const Segment& piece : arena.heap.take_idle(~Size{0}, std::nullopt)) {
    arena.parent.free(arena.pieces.extract(piece.address).mapped(), kMany);
  }
}

}  // namespace memlease
