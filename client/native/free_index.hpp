// A heap's free chunks, for an exact best fit.
//
// Each doubling of size has 32 bins, and two bit scans find the next that is not empty. A bin is a
// treap by stream, size and address. Most hold one chunk, and a full one is still logarithmic.
// The links are in the chunks, so a free allocates nothing and cannot fail.
#pragma once

#include <tuple>
#include <vector>

#include "chunk.hpp"

namespace memlease {

class FreeIndex {
 public:
  // Until it is erased, the chunk's stream, size and address must not change.
  void insert(Chunk* chunk) {
    const int bin = bin_of(chunk->size);
    rows_ |= std::uint64_t{1} << bin / kColumns;
    columns_[bin / kColumns] |= 1u << bin % kColumns;

    Chunk** link = &roots_[bin];
    while (*link && rank(*link) > rank(chunk)) link = &(*link)->children[before(*link, chunk)];
    // What hung there is divided between the chunk's two sides.
    Chunk** ends[2] = {&chunk->children[0], &chunk->children[1]};
    Chunk* rest = *link;
    hang(chunk, link);
    while (rest) {
      const bool side = before(chunk, rest);
      hang(rest, ends[side]);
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
      hang(sides[side], link);
      link = &sides[side]->children[!side];
      sides[side] = *link;
    }
    hang(sides[0] ? sides[0] : sides[1], link);

    const int bin = bin_of(chunk->size);
    if (roots_[bin]) return;
    if (!(columns_[bin / kColumns] &= ~(1u << bin % kColumns))) {
      rows_ &= ~(std::uint64_t{1} << bin / kColumns);
    }
  }

  // The smallest that fits and is idle or the stream's. Of equals, the stream's, and the lowest.
  Chunk* best_fit(Size size, Stream stream) const {
    for (int bin = first_from(bin_of(size)); bin < kBins; bin = first_from(bin + 1)) {
      Chunk* own = least_in(bin, size, stream);
      Chunk* idle = stream == kIdle ? nullptr : least_in(bin, size, kIdle);
      if (own || idle) return idle && (!own || idle->size < own->size) ? idle : own;
    }
    return nullptr;
  }

  // Those whose stream is from `low` to `high`.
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

  // A size as a small floating-point number.
  static int bin_of(Size size) {
    const int shift = 63 - __builtin_clzll(size | kColumns) - kColumnBits;
    return shift * kColumns + (size >> shift);
  }

  static bool before(const Chunk* a, const Chunk* b) {
    return std::tie(a->stream, a->size, a->address) < std::tie(b->stream, b->size, b->address);
  }

  static void hang(Chunk* chunk, Chunk** link) {
    if ((*link = chunk)) chunk->link = link;
  }

  // As good as random, and not stored. A parent outranks its children.
  static std::uint64_t rank(const Chunk* chunk) {
    const std::uint64_t mixed = chunk->address * 0x9E3779B97F4A7C15;
    return (mixed ^ mixed >> 32) * 0xD6E8FEB86659FD93;
  }

  // `kBins` if all from there on are empty.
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
  std::uint32_t columns_[kBins / kColumns + 1] = {};  // The last is for `first_from(kBins)`.
  Chunk* roots_[kBins] = {};
};

}  // namespace memlease
