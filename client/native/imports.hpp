// Redirects the calls that one loaded library makes to the functions of another.
//
// The effect is like LD_PRELOAD, but it applies to a single library and can start at any time.
#pragma once

#include <string>

namespace memlease {

// Redirects the library's calls of `name` to `replacement`. If `*original` is null, it is set to
// the function that the calls reached before. Returns false if the library does not import `name`.
bool redirect_import(const std::string& library, const char* name, void* replacement,
                     void** original);

template <class Result, class... Arguments>
bool redirect(const std::string& library, const char* name, Result (*replacement)(Arguments...),
              Result (*&original)(Arguments...)) {
  return redirect_import(library, name, reinterpret_cast<void*>(replacement),
                         reinterpret_cast<void**>(&original));
}

// Returns the function that `name` resolves to for this library, or null.
void* resolve_import(const std::string& library, const char* name);

// Returns the path of the library that contains `code`, or "" if the code was generated at run
// time.
std::string library_at(const void* code);

// Returns how many libraries the process has ever loaded.
unsigned long long libraries_loaded();

}  // namespace memlease
