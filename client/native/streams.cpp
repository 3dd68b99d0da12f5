#include "streams.hpp"

#include <nanobind/stl/pair.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "python_heap.hpp"

namespace memlease {
namespace {

// `finders` is a list from client/memlease/_internal/streams.py. For each framework it has a
// function that takes a GPU's ordinal and returns the current stream. These references are never
// released.
nb::handle finders, modules, cupy_name, torch_name, ptr_name;
constexpr int kCupy = 0, kTorch = 1;

nb::object call_finder(int framework, nb::handle ordinal) {
  return call(nb::borrow(PyList_GET_ITEM(finders.ptr(), framework)), ordinal);
}

bool is_loaded(nb::handle name) { return PyDict_Contains(modules.ptr(), name.ptr()) > 0; }

CurrentStream stream_in_torch(nb::handle ordinal) {
  if (!is_loaded(torch_name)) return {};
  return {std::max(nb::cast<std::uint64_t>(call_finder(kTorch, ordinal)), kLegacyHandle), {}};
}

CurrentStream stream_in_loaded_cupy(nb::handle ordinal) {
  return is_loaded(cupy_name) ? stream_in_cupy(ordinal) : CurrentStream{};
}

template <CurrentStream find(nb::handle)>
std::pair<std::uint64_t, nb::object> as_pair(nb::handle ordinal) {
  const CurrentStream stream = find(ordinal);
  return {stream.handle, stream.owner ? stream.owner : nb::none()};
}

}  // namespace

Stream tag_of(std::uint64_t handle) {
  if (handle != kPerThreadHandle) return handle ? handle : kLegacyHandle;
  thread_local const Stream own = kPerThread + syscall(SYS_gettid);
  return own;
}

CurrentStream stream_in_cupy(nb::handle ordinal) {
  nb::object stream = call_finder(kCupy, ordinal);
  if (stream.is_none()) return {};
  const auto handle = nb::cast<std::uint64_t>(nb::getattr(stream, ptr_name));
  return handle ? CurrentStream{handle, std::move(stream)} : CurrentStream{};
}

CurrentStream stream_in_either(nb::handle ordinal) {
  CurrentStream stream = stream_in_loaded_cupy(ordinal);
  return stream.owner ? stream : stream_in_torch(ordinal);
}

void bind_streams(nb::module_& module) {
  modules = Py_NewRef(PyImport_GetModuleDict());
  cupy_name = PyUnicode_InternFromString("cupy");
  torch_name = PyUnicode_InternFromString("torch");
  ptr_name = PyUnicode_InternFromString("ptr");
  module.def("find_streams_with", [](nb::list functions) { finders = functions.release(); });
  module.def("stream_in_cupy", as_pair<stream_in_loaded_cupy>);
  module.def("stream_in_torch", as_pair<stream_in_torch>);
  module.def("stream_in_either", as_pair<stream_in_either>);
  module.def("tag_of", tag_of);
  module.def("expect_copies", [](PythonHeap& heap) { heap.expects_copies = true; });
}

}  // namespace memlease
