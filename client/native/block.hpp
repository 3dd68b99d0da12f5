// A run of bytes as a Python object: a block of a heap, or memory that some other object owns.
//
// It is written against the C API because making and dropping one is the hot path, and a
// nanobind class would enter each instance in a hash table.
#pragma once

#include <Python.h>

#include "heap.hpp"

namespace memlease {

// A heap that knows whether this process made it. A forked child must not use its parent's
// heaps: their memory and their counters are the parent's.
class ProcessHeap : public Heap {
 public:
  using Heap::Heap;
  ~ProcessHeap() {
    if (!inherited()) leave_usage();
  }
  bool inherited() const { return forks_at_birth_ != forks; }

  // Its blocks are pinned, so a GPU may go on copying one after it has been freed.
  bool expects_copies = false;

  // How many forks lie between the process that loaded this module and this one.
  static inline unsigned forks = 0;

 private:
  const unsigned forks_at_birth_ = forks;
};

// Returns a new reference to the type, or null with an exception set.
PyObject* make_block_type();

// Takes a subclass out of the collector's sight, where `class` puts it. It must add no fields, and
// have no instance yet.
void untrack_blocks(PyTypeObject* type);

// Wraps `chunk` in an instance of `type`, which keeps `owner` alive, and `heap` through it.
PyObject* wrap_chunk(PyTypeObject* type, PyObject* owner, ProcessHeap* heap, Chunk* chunk,
                     Size size, Stream stream, bool on_host);

Address address_of_block(PyObject* block);

// For a pinned block whose user keeps it until its copies are done. It is reused with no wait.
void expect_no_copies(PyObject* block);

// A chunk, and the heap that it must be given back to.
struct Held {
  ProcessHeap* heap = nullptr;
  Chunk* chunk = nullptr;
};

// Takes the chunk out of a block that nobody else has seen.
Held unwrap_chunk(PyObject* block);

}  // namespace memlease
