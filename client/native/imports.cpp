#include "imports.hpp"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <memory>
#include <system_error>
#include <vector>

namespace memlease {
namespace {

using Handle = std::unique_ptr<void, int (*)(void*)>;

Handle open_loaded(const std::string& library) {
  return {dlopen(library.c_str(), RTLD_LAZY | RTLD_NOLOAD), dlclose};
}

// Returns the entries of the global offset table that the loader fills with this symbol's address.
std::vector<void**> entries_for(const link_map& object, const char* name) {
  ElfW(Addr) tags[DT_NUM] = {};
  for (const ElfW(Dyn)* entry = object.l_ld; entry->d_tag != DT_NULL; ++entry) {
    if (entry->d_tag < DT_NUM) tags[entry->d_tag] = entry->d_un.d_ptr;
  }
  // glibc has already added the load address to these values, but musl has not.
  const auto address = [&](int tag) {
    return tags[tag] + (tags[tag] < object.l_addr) * object.l_addr;
  };
  const auto* symbols = reinterpret_cast<const ElfW(Sym)*>(address(DT_SYMTAB));
  const auto* names = reinterpret_cast<const char*>(address(DT_STRTAB));

  std::vector<void**> entries;
  for (const auto& [table, size] : {std::pair(DT_JMPREL, DT_PLTRELSZ), {DT_RELA, DT_RELASZ}}) {
    const auto* first = reinterpret_cast<const ElfW(Rela)*>(address(table));
    for (const auto* each = first; each != first + tags[size] / sizeof *first; ++each) {
      const ElfW(Sym) & symbol = symbols[ELF64_R_SYM(each->r_info)];
      if (symbol.st_shndx == SHN_UNDEF && std::strcmp(names + symbol.st_name, name) == 0) {
        entries.push_back(reinterpret_cast<void**>(object.l_addr + each->r_offset));
      }
    }
  }
  return entries;
}

// Overwrites an entry of the table, which the loader may have made read-only. The page is left
// writable, because it may also contain data that must be writable.
void overwrite(void** entry, void* function) {
  const auto page = reinterpret_cast<ElfW(Addr)>(entry) & -static_cast<ElfW(Addr)>(getpagesize());
  if (mprotect(reinterpret_cast<void*>(page), 1, PROT_READ | PROT_WRITE) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot change a library's imports");
  }
  __atomic_store_n(entry, function, __ATOMIC_RELEASE);
}

}  // namespace

bool redirect_import(const std::string& library, const char* name, void* replacement,
                     void** original) {
  const Handle handle = open_loaded(library);
  link_map* object;
  if (!handle || dlinfo(handle.get(), RTLD_DI_LINKMAP, &object) != 0) return false;
  const std::vector<void**> entries = entries_for(*object, name);
  if (entries.empty()) return false;

  // With lazy binding, an entry that has never been called still points to the library's own stub.
  const bool is_bound = library_at(*entries[0]) != object->l_name;
  if (!*original) *original = is_bound ? *entries[0] : resolve_import(library, name);
  if (!*original) return false;
  for (void** entry : entries) overwrite(entry, replacement);
  return true;
}

void* resolve_import(const std::string& library, const char* name) {
  if (void* global = dlsym(RTLD_DEFAULT, name)) return global;
  const Handle handle = open_loaded(library);
  return handle ? dlsym(handle.get(), name) : nullptr;
}

unsigned long long libraries_loaded() {
  unsigned long long count = 0;
  const auto read = [](dl_phdr_info* first, std::size_t, void* result) {
    *static_cast<unsigned long long*>(result) = first->dlpi_adds;
    return 1;
  };
  dl_iterate_phdr(read, &count);
  return count;
}

std::string library_at(const void* code) {
  Dl_info info;
  return dladdr(code, &info) && info.dli_fname ? info.dli_fname : "";
}

}  // namespace memlease
