#include "block.hpp"

#include <structmember.h>

#include <cstddef>
#include <stdexcept>
#include <utility>

namespace memlease {
namespace {

struct Block {
  PyObject ob_base;
  PyObject* owner;
  PyObject* weakrefs;
  ProcessHeap* heap;
  Chunk* chunk;  // Null if the memory does not come from a heap, or has been returned to the heap.
  unsigned long long address;
  unsigned long long size;
  unsigned long long stream;
  bool on_host;
  bool readonly;
  bool exported;
  bool freed;
  bool expects_copies;
};

Block* as_block(PyObject* object) { return reinterpret_cast<Block*>(object); }

void return_to_heap(Block* block) {
  Chunk* chunk = std::exchange(block->chunk, nullptr);
  if (chunk && !block->heap->inherited()) block->heap->free(chunk, block->stream);
}

bool check_not_freed(const Block* block) {
  if (block->freed) PyErr_SetString(PyExc_ValueError, "this block has been freed");
  return !block->freed;
}

// Records that the program now knows the block's address. If the block is pinned, the program can
// queue a copy of it on any stream.
void reveal_address(Block* block) {
  if (block->expects_copies) block->stream = kMany;
}

PyObject* block_over(PyObject* type, PyObject* args) {
  PyObject* owner;
  unsigned long long address, size;
  int on_host, readonly;
  if (!PyArg_ParseTuple(args, "OKKpp", &owner, &address, &size, &on_host, &readonly)) {
    return nullptr;
  }
  return wrap_memory(reinterpret_cast<PyTypeObject*>(type), owner, address, size, on_host,
                     readonly);
}

void block_dealloc(PyObject* self) {
  Block* block = as_block(self);
  if (block->weakrefs) PyObject_ClearWeakRefs(self);
  return_to_heap(block);
  Py_CLEAR(block->owner);
  PyTypeObject* type = Py_TYPE(self);
  type->tp_free(self);
  Py_DECREF(type);
}

// Marks the block as freed, and returns whether its memory went back to the heap at once. NumPy and
// PyTorch can keep a pointer after releasing an export, but they also keep the Block object. The
// memory of an exported block therefore goes back only when the object is collected.
PyObject* block_free(PyObject* self, PyObject*) {
  Block* block = as_block(self);
  const bool now = block->chunk && !block->exported;
  block->freed = true;
  if (now) return_to_heap(block);
  return PyBool_FromLong(now);
}

PyObject* block_ptr(PyObject* self, void*) {
  if (!check_not_freed(as_block(self))) return nullptr;
  reveal_address(as_block(self));
  return PyLong_FromUnsignedLongLong(as_block(self)->address);
}

PyObject* block_export(PyObject* self, PyObject*) {
  PyObject* address = block_ptr(self, nullptr);
  if (address) as_block(self)->exported = true;
  return address;
}

int block_get_buffer(PyObject* self, Py_buffer* view, int flags) {
  Block* block = as_block(self);
  view->obj = nullptr;
  if (!check_not_freed(block)) return -1;
  if (!block->on_host) {
    PyErr_SetString(PyExc_BufferError,
                    "this memory is on a GPU: use cupy.asarray() or torch.from_dlpack()");
    return -1;
  }
  block->exported = true;
  reveal_address(block);
  static char nothing;  // Consumers treat a null pointer as a failure, even for an empty buffer.
  void* data = block->size ? reinterpret_cast<void*>(block->address) : &nothing;
  return PyBuffer_FillInfo(view, self, data, static_cast<Py_ssize_t>(block->size),
                           block->readonly, flags);
}

PyMethodDef methods[] = {
    {"_over", block_over, METH_VARARGS | METH_CLASS, nullptr},
    {"_free", block_free, METH_NOARGS, nullptr},
    {"_export", block_export, METH_NOARGS, nullptr},
    {},
};

PyMemberDef members[] = {
    {"size", T_ULONGLONG, offsetof(Block, size), READONLY, "The size in bytes, as requested."},
    {"_owner", T_OBJECT, offsetof(Block, owner), READONLY, nullptr},
    {"_address", T_ULONGLONG, offsetof(Block, address), READONLY, nullptr},
    {"_stream", T_ULONGLONG, offsetof(Block, stream), 0, nullptr},
    {"_readonly", T_BOOL, offsetof(Block, readonly), READONLY, nullptr},
    {"_freed", T_BOOL, offsetof(Block, freed), READONLY, nullptr},
    {"__weaklistoffset__", T_PYSSIZET, offsetof(Block, weakrefs), READONLY, nullptr},
    {},
};

PyGetSetDef properties[] = {
    {"ptr", block_ptr, nullptr, "The address. It does not keep the block alive.", nullptr},
    {},
};

PyType_Slot slots[] = {
    {Py_tp_dealloc, reinterpret_cast<void*>(block_dealloc)},
    {Py_tp_methods, methods},
    {Py_tp_members, members},
    {Py_tp_getset, properties},
    {Py_bf_getbuffer, reinterpret_cast<void*>(block_get_buffer)},
    {},
};

PyType_Spec spec = {
    "memlease._internal.native.Block",
    sizeof(Block),
    0,
    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    slots,
};

}  // namespace

PyObject* make_block_type() { return PyType_FromSpec(&spec); }

void untrack_blocks(PyTypeObject* type) {
  if (type->tp_base->tp_dealloc != block_dealloc || type->tp_basicsize != sizeof(Block) ||
      type->tp_dictoffset) {
    throw std::invalid_argument("the type must be a direct subclass of Block that adds no fields");
  }
  type->tp_flags &= ~Py_TPFLAGS_HAVE_GC;
  type->tp_dealloc = block_dealloc;
  type->tp_free = PyObject_Free;
}

PyObject* wrap_chunk(PyTypeObject* type, PyObject* owner, ProcessHeap* heap, Chunk* chunk,
                     Size size, Stream stream, bool on_host) {
  PyObject* self = type->tp_alloc(type, 0);
  if (!self) {
    if (chunk) heap->free(chunk, stream);
    return nullptr;
  }
  Block* block = as_block(self);
  block->owner = Py_NewRef(owner);
  block->heap = heap;
  block->chunk = chunk;
  block->address = chunk ? chunk->address : 0;
  block->size = size;
  block->stream = stream;
  block->on_host = on_host;
  block->expects_copies = heap && heap->expects_copies;
  if (chunk) chunk->owner = self;
  return self;
}

PyObject* wrap_memory(PyTypeObject* type, PyObject* owner, Address address, Size size, bool on_host,
                      bool readonly) {
  PyObject* self = wrap_chunk(type, owner, nullptr, nullptr, size, kIdle, on_host);
  if (self) {
    as_block(self)->address = address;
    as_block(self)->readonly = readonly;
  }
  return self;
}

Address address_of_block(PyObject* block) { return as_block(block)->address; }

void expect_no_copies(PyObject* block) { as_block(block)->expects_copies = false; }

Allocation unwrap_chunk(PyObject* object) {
  Block* block = as_block(object);
  block->freed = true;
  block->chunk->owner = nullptr;
  return {block->heap, std::exchange(block->chunk, nullptr)};
}

}  // namespace memlease
