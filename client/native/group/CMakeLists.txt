find_package(Threads REQUIRED)

nanobind_add_module(_futex NOMINSIZE LTO module.cpp page.cpp)
target_compile_options(_futex PRIVATE -Wall -Wextra)
target_link_libraries(_futex PRIVATE Threads::Threads)
install(TARGETS _futex LIBRARY DESTINATION memlease)
