// A hash table keyed by address. It replaces std::unordered_map, whose division per lookup and
// malloc per entry are too slow for an allocator hook.
#pragma once

#include <cstddef>
#include <utility>
#include <vector>

#include "chunk.hpp"

namespace memlease {

// Uses open addressing with linear probing. A key of zero marks an empty entry.
template <class Value>
class AddressMap {
 public:
  // Returns the key's value, or null. The pointer is valid until the next insert or extract.
  Value* find(Address key) {
    Entry& entry = entries_[place_of(key)];
    return entry.key ? &entry.value : nullptr;
  }

  // Adds an entry. The key must not be in the table yet.
  void insert(Address key, Value value) {
    if (2 * (count_ + 1) > entries_.size()) grow();
    entries_[place_of(key)] = {key, std::move(value)};
    ++count_;
  }

  // Removes a key, which must be in the table, and returns its value. Later entries of the probe
  // sequence shift back into the gap, so the table needs no tombstones.
  Value extract(Address key) {
    std::size_t gap = place_of(key);
    Value value = std::move(entries_[gap].value);
    for (std::size_t at = wrap(gap + 1); entries_[at].key; at = wrap(at + 1)) {
      if (wrap(at - home_of(entries_[at].key)) < wrap(at - gap)) continue;
      entries_[std::exchange(gap, at)] = std::move(entries_[at]);
    }
    entries_[gap].key = 0;
    --count_;
    return value;
  }

 private:
  struct Entry {
    Address key = 0;
    Value value;
  };

  std::size_t wrap(std::size_t place) const { return place & ((std::size_t{1} << bits_) - 1); }
  std::size_t home_of(Address key) const { return key * 0x9E3779B97F4A7C15 >> (64 - bits_); }

  std::size_t place_of(Address key) const {
    std::size_t place = home_of(key);
    while (entries_[place].key && entries_[place].key != key) place = wrap(place + 1);
    return place;
  }

  void grow() {
    std::vector<Entry> old = std::exchange(entries_, std::vector<Entry>(2 * entries_.size()));
    ++bits_;
    for (Entry& entry : old) {
      if (entry.key) entries_[place_of(entry.key)] = std::move(entry);
    }
  }

  int bits_ = 8;
  std::vector<Entry> entries_ = std::vector<Entry>(std::size_t{1} << bits_);
  std::size_t count_ = 0;
};

}  // namespace memlease
