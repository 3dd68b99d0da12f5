nanobind_add_module(native NOMINSIZE LTO
  module.cpp block.cpp heap.cpp heap_backing.cpp growth.cpp usage.cpp streams.cpp driver.cpp
  holds.cpp lease.cpp lease_module.cpp budget.cpp imports.cpp routes.cpp faults.cpp step_heap.cpp
  pagemap.cpp table.cpp termination.cpp
  ../../common/native/directory.cpp ../../common/native/slab.cpp
  copying.cpp cupy_hook.cpp numpy_hook.cpp torch_cuda_hook.cpp torch_host_hook.cpp
  torch_lock.cpp torch_memory.cpp torch_pluggable.cpp)
target_include_directories(native PRIVATE ${PROJECT_SOURCE_DIR}/common/native)
target_link_libraries(native PRIVATE ${CMAKE_DL_LIBS})
target_compile_options(native PRIVATE -Wall -Wextra -fno-plt)
install(TARGETS native LIBRARY DESTINATION memlease/_internal)
