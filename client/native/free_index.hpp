// An index of a heap's free chunks, which finds the exact best fit.
//
// Each power of two of size is divided into 32 bins, and two bit scans find the next non-empty bin.
// A bin is a treap ordered by stream, size and address. Most bins hold one chunk, and a crowded bin
// still takes logarithmic time. The tree's links are stored in the chunks, so freeing a block
// allocates nothing and cannot fail.
#pragma once

#include <tuple>
#include <vector>

#include "chunk.hpp"

namespace memlease {

class FreeIndex {
 public:
  // Adds a chunk. Its stream, size and address must not change until it is erased.
  void insert(Chunk* chunk) {
    const int bin = bin_of(chunk->size);
    rows_ |= std::uint64_t{1} << bin / kColumns;
    columns_[bin / kColumns] |= 1u << bin % kColumns;

    Chunk** link = &roots_[bin];
    while (*link && rank(*link) > rank(chunk)) link = &(*link)->children[before(*link, chunk)];
    // Split the displaced subtree into the chunk's left and right children.
    Chunk** ends[2] = {&chunk->children[0], &chunk->children[1]};
    Chunk* rest = *link;
    attach(chunk, link);
    while (rest) {
      const bool side = before(chunk, rest);
      attach(rest, ends[side]);
      ends[side] = &rest->children[!side];
      rest = *ends[side];
    }
    *ends[0] = *ends[1] = nullptr;
  }

  void erase(Chunk* chunk) {
    Chunk** link = chunk->link;
    Chunk* sides[2] = {chunk->children[0], chunk->children[1]};
    while (sides[0] && sides[1]) {
      const bool side = rank(sides[1]) > rank(sides[0]);
      attach(sides[side], link);
      link = &sides[side]->children[!side];
      sides[side] = *link;
    }
    attach(sides[0] ? sides[0] : sides[1], link);

    const int bin = bin_of(chunk->size);
    if (roots_[bin]) return;
    if (!(columns_[bin / kColumns] &= ~(1u << bin % kColumns))) {
      rows_ &= ~(std::uint64_t{1} << bin / kColumns);
    }
  }

  // Returns the smallest chunk that fits and is idle or tagged with `stream`, or null. A tie goes
  // to the stream's own chunk, and then to the lowest address.
  Chunk* best_fit(Size size, Stream stream) const {
    for (int bin = first_from(bin_of(size)); bin < kBins; bin = first_from(bin + 1)) {
      Chunk* own = least_in(bin, size, stream);
      Chunk* idle = stream == kIdle ? nullptr : least_in(bin, size, kIdle);
      if (own || idle) return idle && (!own || idle->size < own->size) ? idle : own;
    }
    return nullptr;
  }

  // Returns the chunks whose stream tag is between `low` and `high`, inclusive.
  std::vector<Chunk*> on_streams(Stream low, Stream high) const {
    std::vector<Chunk*> found;
    for (int bin = first_from(0); bin < kBins; bin = first_from(bin + 1)) {
      collect(roots_[bin], low, high, found);
    }
    return found;
  }

  bool contains(const Chunk* chunk) const {
    const Chunk* at = roots_[bin_of(chunk->size)];
    while (at && at != chunk) at = at->children[before(at, chunk)];
    return at && *at->link == at;
  }

 private:
  static constexpr int kColumnBits = 5, kColumns = 1 << kColumnBits, kBins = 60 * kColumns;

  // Returns the bin of a size: the size written as a floating-point number with a 5-bit mantissa.
  static int bin_of(Size size) {
    const int shift = 63 - __builtin_clzll(size | kColumns) - kColumnBits;
    return shift * kColumns + (size >> shift);
  }

  static bool before(const Chunk* a, const Chunk* b) {
    return std::tie(a->stream, a->size, a->address) < std::tie(b->stream, b->size, b->address);
  }

  static void attach(Chunk* chunk, Chunk** link) {
    if ((*link = chunk)) chunk->link = link;
  }

  // Returns the chunk's treap priority, which is a hash of its address and need not be stored. A
  // parent has a higher rank than its children.
  static std::uint64_t rank(const Chunk* chunk) {
    const std::uint64_t mixed = chunk->address * 0x9E3779B97F4A7C15;
    return (mixed ^ mixed >> 32) * 0xD6E8FEB86659FD93;
  }

  // Returns the first non-empty bin at or after `bin`, or `kBins` if there is none.
  int first_from(int bin) const {
    int row = bin / kColumns;
    std::uint32_t columns = columns_[row] & ~0u << bin % kColumns;
    if (!columns) {
      const std::uint64_t rows = rows_ & ~std::uint64_t{1} << row;
      if (!rows) return kBins;
      columns = columns_[row = __builtin_ctzll(rows)];
    }
    return row * kColumns + __builtin_ctz(columns);
  }

  Chunk* least_in(int bin, Size size, Stream stream) const {
    Chunk* least = nullptr;
    for (Chunk* at = roots_[bin]; at;) {
      const bool too_low = std::tie(at->stream, at->size) < std::tie(stream, size);
      if (!too_low) least = at;
      at = at->children[too_low];
    }
    return least && least->stream == stream ? least : nullptr;
  }

  static void collect(Chunk* at, Stream low, Stream high, std::vector<Chunk*>& found) {
    if (!at) return;
    if (at->stream >= low) collect(at->children[0], low, high, found);
    if (at->stream >= low && at->stream <= high) found.push_back(at);
    if (at->stream <= high) collect(at->children[1], low, high, found);
  }

  std::uint64_t rows_ = 0;
  std::uint32_t columns_[kBins / kColumns + 1] = {};  // One extra row for `first_from(kBins)`.
  Chunk* roots_[kBins] = {};
};

}  // namespace memlease
