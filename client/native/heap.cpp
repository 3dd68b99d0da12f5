#include "heap.hpp"

#include <algorithm>
#include <stdexcept>
#include <string>
#include <utility>

namespace memlease {

namespace {

void expect(bool holds, const char* what) {
  if (!holds) throw std::logic_error(std::string("heap invariant broken: ") + what);
}

// Adds `change` to a counter that the daemon reads. The writers already exclude each other, so a
// load and a store are enough, without an atomic addition.
void publish(std::atomic<std::int64_t>* counter, std::int64_t change) {
  counter->store(counter->load(std::memory_order_relaxed) + change, std::memory_order_relaxed);
}

}  // namespace

Size Rounding::apply(Size size) const {
  const auto multiple = [](Size of, Size least) { return (least + of - 1) / of * of; };
  if (!doubles) size = multiple(page, size);
  if (size > large) return multiple(large, size);
  if (!doubles) return size;
  Size power = page;
  while (power < size) power *= 2;
  return power;
}

Heap::Heap(ReleaseUnit release, Size alignment, Size granule,
           std::atomic<std::int64_t>* live_counter, std::optional<Slot> slot, Rounding rounding)
    : release_unit_(release),
      alignment_(alignment),
      granule_(granule),
      live_counter_(live_counter),
      slot_(slot),
      rounding_(rounding) {
  if (slot && (*slot < 0 || *slot >= kSlots)) {
    throw std::invalid_argument("a process can use at most 64 GPUs: set CUDA_VISIBLE_DEVICES");
  }
  if (!is_power_of_two(alignment) || !is_power_of_two(granule) || alignment > granule) {
    throw std::invalid_argument(
        "alignment and granule must be powers of two, and alignment must not exceed granule");
  }
}

Heap::~Heap() {
  while (spares_) delete std::exchange(spares_, spares_->prev);
  while (last_) delete std::exchange(last_, last_->prev);
}

// Locks `heaps_mutex` if this heap needs it. The GIL alone guards a host heap, unless the
// profiler's log is open or threads without the GIL use host heaps.
std::unique_lock<std::mutex> Heap::guard() const {
  if (slot_ && *slot_ < kFirstGpu && !(allocation_log.open | host_heaps_need_lock)) return {};
  return std::unique_lock(heaps_mutex);
}

// Blocks

Chunk* Heap::allocate(Size size, Stream stream) {
  const auto lock = guard();
  return allocate_locked(size, stream, Log::Reused);
}

Chunk* Heap::allocate_locked(Size size, Stream stream, Log::Kind kind) {
  const Size aligned = footprint(size);
  Chunk* chunk = free_.best_fit(aligned, stream);
  if (!chunk || suspended_) return nullptr;

  free_.erase(chunk);
  if (chunk->size > aligned) free_.insert(split(chunk, aligned));
  chunk->state = State::Live;
  chunk->stream = stream;
  chunk->requested = 0;
  chunk->owner = nullptr;
  count_live(chunk, size, kind);
  return chunk;
}

void Heap::free(Chunk* chunk, Stream stream) noexcept {
  const auto lock = guard();
  count_live(chunk, 0);
  chunk->stream = stream;
  chunk->freed_at = ++clock_;
  make_free(chunk);
}

bool Heap::resize(Chunk* chunk, Size size) {
  const auto lock = guard();
  const Size aligned = footprint(size);
  const Chunk* next = chunk->next;
  const bool touches = next && next->address == chunk->end() && !next->starts_segment;
  if (suspended_ || aligned > chunk->size + (touches ? usable_beside(next, kIdle) : 0)) {
    return false;
  }

  count_live(chunk, 0);
  if (aligned > chunk->size) {
    free_.erase(chunk->next);
    absorb_next(chunk);
  }
  if (chunk->size > aligned) {
    Chunk* rest = split(chunk, aligned);
    rest->freed_at = ++clock_;
    make_free(rest);
  }
  count_live(chunk, size);
  return true;
}

void Heap::recount(Chunk* chunk, Size size) noexcept {
  const auto lock = guard();
  count_live(chunk, size);
}

Size Heap::footprint(Size size) const {
  return round_up(rounding_.page ? rounding_.apply(size) : size, alignment_);
}

std::vector<void*> Heap::owners() const {
  const auto lock = guard();
  std::vector<void*> found;
  for (const Chunk* chunk = last_; chunk; chunk = chunk->prev) {
    if (chunk->state == State::Live && chunk->owner) found.push_back(chunk->owner);
  }
  return found;
}

// Returns the size of `neighbour` if it is free and `stream` may reuse it, and otherwise zero.
Size Heap::usable_beside(const Chunk* neighbour, Stream stream) const {
  const bool ours = neighbour->stream == stream || neighbour->stream == kIdle;
  return neighbour->state == State::Free && ours ? neighbour->size : 0;
}

// Streams

std::uint64_t Heap::clock() const {
  const auto lock = guard();
  return clock_;
}

void Heap::mark_idle(std::optional<Stream> stream, std::uint64_t clock) {
  const auto lock = guard();
  auto done = free_.on_streams(std::max(stream.value_or(kIdle), kIdle + 1), stream.value_or(kMany));
  const auto is_later = [clock](const Chunk* chunk) { return chunk->freed_at > clock; };
  done.erase(std::remove_if(done.begin(), done.end(), is_later), done.end());
  // Take all the chunks out of the index first. Otherwise an idle chunk could merge with a chunk
  // that is not yet settled, and inherit its stream.
  for (Chunk* chunk : done) {
    free_.erase(chunk);
    chunk->state = State::Busy;
    chunk->stream = kIdle;
  }
  for (Chunk* chunk : done) make_free(chunk);
}

std::map<Stream, Size> Heap::streams() const {
  const auto lock = guard();
  std::map<Stream, Size> free_bytes;
  for (const Chunk* chunk = last_; chunk; chunk = chunk->prev) {
    if (chunk->state == State::Free) free_bytes[chunk->stream] += chunk->size;
    if (chunk->state == State::Live) free_bytes[chunk->stream] += 0;
  }
  free_bytes.erase(kIdle);
  return free_bytes;
}

// Changes of state

bool Heap::may_join(const Chunk* left, const Chunk* right) const {
  if (!left || !right || left->state != right->state) return false;
  if (left->end() != right->address || right->starts_segment) return false;
  const auto [low, high] = std::minmax(left->stream, right->stream);
  return low == high || low == kIdle;
}

void Heap::make_free(Chunk* chunk) {
  chunk->state = State::Free;
  // When an idle chunk merges with a stream's chunk, the result belongs to that stream.
  const auto join = [this](Chunk* left) {
    left->stream = std::max(left->stream, left->next->stream);
    left->freed_at = std::max(left->freed_at, left->next->freed_at);
    absorb_next(left);
  };
  while (may_join(chunk, chunk->next)) {
    free_.erase(chunk->next);
    join(chunk);
  }
  while (may_join(chunk->prev, chunk)) {
    chunk = chunk->prev;
    free_.erase(chunk);
    join(chunk);
  }
  free_.insert(chunk);
}

// The list of chunks

// Leaves `size` bytes in `chunk`, and returns the rest as a new chunk in the same state.
Chunk* Heap::split(Chunk* chunk, Size size) {
  Chunk* rest = spares_ ? std::exchange(spares_, spares_->prev) : new Chunk{};
  *rest = *chunk;
  rest->address += size;
  rest->size -= size;
  rest->starts_segment = false;
  rest->prev = chunk;
  (chunk->next ? chunk->next->prev : last_) = rest;
  chunk->next = rest;
  chunk->size = size;
  return rest;
}

void Heap::absorb_next(Chunk* chunk) {
  Chunk* next = chunk->next;
  chunk->size += next->size;
  chunk->next = next->next;
  (next->next ? next->next->prev : last_) = chunk;
  next->prev = std::exchange(spares_, next);
}

// Totals

// Sets a chunk's requested size, and updates the counters and the log. Either the old size or the
// new size must be zero.
void Heap::count_live(Chunk* chunk, Size requested, Log::Kind kind) {
  const Size before = std::exchange(chunk->requested, requested);
  const auto bytes = static_cast<std::int64_t>(requested - before);
  live_ += requested - before;
  if (!suspended_) publish(live_counter_, bytes);
  if (!slot_ || !bytes) return;
  if (!suspended_) usage_by_slot[*slot_].live_bytes.move(bytes);
  if (allocation_log.open) {
    allocation_log.add(requested ? kind : Log::Freed, *slot_, chunk->address, requested + before,
                       chunk->size);
  }
}

void Heap::count_backed(Range range, Log::Kind kind) {
  const std::int64_t bytes = kind == Log::Backed ? range.size : -range.size;
  backed_ += bytes;
  if (!slot_) return;
  if (!suspended_) usage_by_slot[*slot_].backed_bytes.move(bytes);
  if (allocation_log.open) allocation_log.add(kind, *slot_, range.address, 0, range.size);
}

// Adds (+1) or subtracts (-1) all of the heap's bytes in the counters, on resume or suspend.
void Heap::count_all_bytes(int sign) {
  publish(live_counter_, sign * static_cast<std::int64_t>(live_));
  if (!slot_) return;
  usage_by_slot[*slot_].live_bytes.move(sign * static_cast<std::int64_t>(live_));
  usage_by_slot[*slot_].backed_bytes.move(sign * static_cast<std::int64_t>(backed_));
}

void Heap::remove_from_usage() {
  const auto lock = guard();
  if (!slot_ || suspended_) return;
  usage_by_slot[*slot_].backed_bytes.move(-static_cast<std::int64_t>(backed_));
}

Size Heap::backed_bytes() const {
  const auto lock = guard();
  return backed_;
}

bool Heap::is_suspended() const {
  const auto lock = guard();
  return suspended_;
}

Size Heap::live_bytes() const {
  const auto lock = guard();
  return live_;
}

void Heap::validate() const {
  const auto lock = guard();
  std::map<State, std::size_t> count;
  Size backed = 0, live = 0, in_segments = 0;
  for (const Chunk* chunk = last_; chunk; chunk = chunk->prev) {
    ++count[chunk->state];
    expect(chunk->size > 0 && chunk->address % alignment_ == 0, "an empty or misaligned chunk");
    expect((chunk->next ? chunk->next->prev : last_) == chunk, "the links disagree");
    if (chunk->state == State::Free) expect(free_.contains(chunk), "a free chunk is not indexed");
    if (chunk->state == State::Free || chunk->state == State::Unbacked) {
      expect(!may_join(chunk, chunk->next), "neighbours were not joined");
    }
    if (chunk->state == State::Free || chunk->state == State::Live) backed += chunk->size;
    if (chunk->state == State::Live) live += chunk->requested;
  }
  for (const auto& entry : segments_) in_segments += entry.second.size;
  expect(count[State::Free] == free_.on_streams(kIdle, kMany).size(),
         "the free index has extra chunks");
  expect(count[State::Unbacked] == holes_.size(), "the holes are miscounted");
  expect(count[State::Busy] == busy_.size(), "the claims are miscounted");
  expect(backed == backed_ && in_segments == backed_, "backed bytes are miscounted");
  expect(live == live_, "live bytes are miscounted");
}

}  // namespace memlease
