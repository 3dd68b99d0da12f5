// The Python type `Block`: a range of bytes that comes from a heap or belongs to another object.
//
// The type uses the C API directly, because creating and destroying a block is the hot path, and a
// nanobind class would register each instance in a hash table.
#pragma once

#include <Python.h>

#include "heap.hpp"

namespace memlease {

// A heap that knows whether this process created it or inherited it through a fork. A forked child
// must not use an inherited heap, because the memory and the counters belong to the parent.
class ProcessHeap : public Heap {
 public:
  using Heap::Heap;
  ~ProcessHeap() {
    if (!inherited()) remove_from_usage();
  }
  bool inherited() const { return forks_at_creation_ != forks; }

  // True if the blocks are pinned, so that a GPU may still be copying a block after it is freed.
  bool expects_copies = false;

  // The number of forks between the process that loaded this module and the current process.
  static inline unsigned forks = 0;

 private:
  const unsigned forks_at_creation_ = forks;
};

// Returns a new reference to the type, or null with an exception set.
PyObject* make_block_type();

// Stops the cycle collector from tracking a Python subclass of Block, which a `class` statement
// enables by default. The subclass must add no fields and must have no instances yet.
void untrack_blocks(PyTypeObject* type);

// Wraps `chunk` in a new instance of `type`. The instance keeps `owner` alive, and `owner` must
// keep `heap` alive.
PyObject* wrap_chunk(PyTypeObject* type, PyObject* owner, ProcessHeap* heap, Chunk* chunk,
                     Size size, Stream stream, bool on_host);

// Wraps memory that `owner` keeps alive in a new instance of `type`.
PyObject* wrap_memory(PyTypeObject* type, PyObject* owner, Address address, Size size, bool on_host,
                      bool readonly);

Address address_of_block(PyObject* block);

// Lets a pinned block be reused as soon as it is freed, without waiting for any stream. The caller
// must keep the block alive until its copies have finished.
void expect_no_copies(PyObject* block);

// A live chunk, and the heap that it came from.
struct Allocation {
  ProcessHeap* heap = nullptr;
  Chunk* chunk = nullptr;
};

// Takes ownership of a block's chunk, and marks the block as freed. No other code may have a
// reference to the block.
Allocation unwrap_chunk(PyObject* block);

}  // namespace memlease
