// A lease's hold table, with the descriptors that a restarted daemon needs to recover the memory.
//
// The table is in C++ because threads without the GIL also add and remove holds.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "chunk.hpp"

namespace memlease {

using HoldId = std::int64_t;

class Holds {
 public:
  ~Holds() { clear(); }

  // Adds a hold, unless it is already in the table. `size` is zero except for a heap's holds.
  void add(HoldId id, Size size);
  // Stores a duplicate of the hold's descriptor. If the process is short of descriptors, a hold
  // that is not `essential` may be left without one.
  void keep(HoldId id, int fd, bool essential);
  // Subtracts `size` bytes from a hold, and returns the bytes that remain. The hold is removed if
  // none remain, or if `size` is zero.
  Size remove(HoldId id, Size size);
  void clear();
  // Returns whether all leases together store at least 7/8 of the descriptors that they may store.
  static bool is_short_of_descriptors();

  std::optional<Size> size_of(HoldId id) const;
  // Returns a duplicate of the hold's descriptor, which the caller must close.
  std::optional<int> descriptor(HoldId id) const;
  std::vector<HoldId> ids() const;

 private:
  struct Hold {
    Size size = 0;
    int fd = -1;
  };
  static void close_descriptor(const Hold& hold);

  std::map<HoldId, Hold> holds_;  // Guarded by `heaps_mutex`, which is unlocked after a fork.
};

}  // namespace memlease
