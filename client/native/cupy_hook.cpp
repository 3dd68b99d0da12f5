// CuPy's device allocator and pinned allocator. CuPy calls them as Python functions, so they run
// with the GIL and can raise exceptions.
#include "driver.hpp"
#include "hooks.hpp"
#include "routes.hpp"

namespace memlease {
namespace {

// The Python objects that memlease/cupy.py supplies. The references are never released, so that the
// hooks keep working while Python exits.
struct {
  nb::handle serve, serve_graph, current_device, memory, pointer, pinned_pointer, zero;
} cupy;

// Allocates a block from this thread's heap, or through Python if that heap cannot serve it.
// `stream` is a stream tag or a CurrentStream.
template <class StreamOrTag>
nb::object take(Slot slot, Size size, const StreamOrTag& stream, std::uint64_t handle) {
  PythonHeap* heap = slot < kSlots ? this_thread.to(slot) : nullptr;
  if (heap && size && size < Size{1} << 63) {
    nb::object block = checked(heap->take(heap->object, size, stream));
    if (!block.is_none()) return block;
  }
  return checked(serve_and_route(cupy.serve.ptr(), slot, size, handle));
}

nb::object take_on_gpu(nb::handle device, Size size) {
  const Slot slot = kFirstGpu + nb::cast<int>(device);
  const CurrentStream stream = stream_in_cupy(device);
  const auto handle = reinterpret_cast<driver::StreamHandle>(stream.handle);
  if (stream.handle != kLegacyHandle && driver::is_capturing(handle)) {
    return call(cupy.serve_graph, nb::int_(slot), nb::int_(size), nb::int_(stream.handle));
  }
  return take(slot, size, stream, stream.handle);
}

nb::object allocate(nb::handle bytes) {
  const auto size = nb::cast<Size>(bytes);
  const nb::object device = call(cupy.current_device);
  const nb::object block = size ? take_on_gpu(device, size) : nb::none();
  const nb::int_ address(size ? address_of_block(block.ptr()) : 0);
  return call(cupy.pointer, call(cupy.memory, address, bytes, block, device), cupy.zero);
}

nb::object allocate_pinned(Size size) {
  const nb::object block = take(kPinned, size, kIdle, 0);
  expect_no_copies(block.ptr());  // CuPy keeps the block until its copies have finished.
  return call(cupy.pinned_pointer, block, cupy.zero);
}

void prepare(nb::object serve, nb::object serve_graph, nb::handle cuda) {
  const auto keep = [](nb::object object) { return object.release(); };
  cupy = {keep(std::move(serve)),           keep(std::move(serve_graph)),
          keep(cuda.attr("get_device_id")), keep(cuda.attr("UnownedMemory")),
          keep(cuda.attr("MemoryPointer")), keep(cuda.attr("PinnedMemoryPointer")),
          keep(nb::int_(0))};
}

// Sets an attribute on a compiled class, which `setattr` refuses to do.
void set_attribute(nb::type_object type, const char* name, nb::handle value) {
  auto* raw = reinterpret_cast<PyTypeObject*>(type.ptr());
  nb::borrow(raw->tp_dict)[name] = value;
  PyType_Modified(raw);
}

}  // namespace

void bind_cupy_hook(nb::module_& module) {
  module.def("prepare_cupy", prepare);
  module.def("set_attribute", set_attribute);
  module.def("cupy_allocate", allocate);
  module.def("cupy_allocate_pinned", allocate_pinned);
}

}  // namespace memlease
