// A hash table by address. The standard one costs a division and a malloc, which a hook would feel.
#pragma once

#include <cstddef>
#include <utility>
#include <vector>

#include "chunk.hpp"

namespace memlease {

// Open addressing with linear probing. Zero is never a key.
template <class Value>
class AddressMap {
 public:
  // Null if it is absent. The pointer is good until the next change.
  Value* find(Address key) {
    Entry& entry = entries_[place_of(key)];
    return entry.key ? &entry.value : nullptr;
  }

  // The key is absent.
  void insert(Address key, Value value) {
    if (2 * (count_ + 1) > entries_.size()) grow();
    entries_[place_of(key)] = {key, std::move(value)};
    ++count_;
  }

  // The key is present. Later entries of its run move back, so no marker is left behind.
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
