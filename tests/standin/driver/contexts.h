// Primary contexts, the only kind there is here.
#pragma once

#include <memory>
#include <set>

#include "entry.h"
#include "physical.h"

namespace standin {

struct Context {
  CUdevice device = 0;
  int references = 0;
  std::shared_ptr<Physical> overhead;
  std::set<CUdevice> open_to;  // the peers that may address its legacy memory
  int exclusive_lock = -1;
};

// Both throw unless the context is alive.
Context& current_context();
Context& context_of(CUcontext handle);

inline CUcontext handle_of(Context* context) { return reinterpret_cast<CUcontext>(context); }

}  // namespace standin
