nanobind_add_module(finalisers finalisers.cpp)
target_compile_options(finalisers PRIVATE -Wall -Wextra)
install(TARGETS finalisers LIBRARY DESTINATION memlease_common)

nanobind_add_module(futex NOMINSIZE LTO futex_module.cpp page.cpp)
target_compile_options(futex PRIVATE -Wall -Wextra)
target_link_libraries(futex PRIVATE Threads::Threads)
install(TARGETS futex LIBRARY DESTINATION memlease_common/groups)

nanobind_add_module(table NOMINSIZE LTO table_module.cpp directory.cpp slab.cpp)
target_compile_options(table PRIVATE -Wall -Wextra)
install(TARGETS table LIBRARY DESTINATION memlease_common)
