// Redirecting the calls that one loaded library makes to another's functions.
//
// It does for a single library, at any time, what LD_PRELOAD does for all of them at the start.
#pragma once

#include <string>

namespace memlease {

// From now on the library's calls of `name` go to `replacement`. The first time, `*original` is
// set to the function that they reached before. False if the library does not import that name.
bool redirect_import(const std::string& library, const char* name, void* replacement,
                     void** original);

template <class Result, class... Arguments>
bool redirect(const std::string& library, const char* name, Result (*replacement)(Arguments...),
              Result (*&original)(Arguments...)) {
  return redirect_import(library, name, reinterpret_cast<void*>(replacement),
                         reinterpret_cast<void**>(&original));
}

// The function that the library would reach under this name, or null.
void* resolve_import(const std::string& library, const char* name);

// The path of the library that has this code. Empty if it was generated at run time.
std::string library_at(const void* code);

}  // namespace memlease
