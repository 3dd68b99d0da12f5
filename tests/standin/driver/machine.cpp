#include "machine.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <string_view>

namespace standin {
namespace {

const char* machine_folder() {
  static const char* folder = getenv("CUDA_STANDIN_FOLDER");
  return folder;
}

Machine* attach_machine() {
  if (!machine_folder()) return nullptr;
  const int fd = open(machine_path("machine").c_str(), O_RDWR | O_CLOEXEC);
  if (fd < 0) return nullptr;
  void* shared = mmap(nullptr, sizeof(Machine), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  close(fd);
  return shared == MAP_FAILED ? nullptr : static_cast<Machine*>(shared);
}

bool applies(const Rule& rule, std::string_view function) {
  const std::string_view unversioned = function.substr(0, function.find('_'));
  return rule.active && unversioned == rule.function && (rule.pid == 0 || rule.pid == getpid());
}

}  // namespace

Machine* machine() {
  static Machine* attached = attach_machine();
  return attached;
}

std::string machine_path(const std::string& name) { return machine_folder() + ("/" + name); }

CUresult obey_rules(const char* function) {
  if (!machine()) return CUDA_SUCCESS;

  for (uint64_t index = 0; index < machine()->rule_count; ++index) {
    Rule& rule = machine()->rules[index];
    if (!applies(rule, function)) continue;

    const int64_t turn = rule.calls++ - rule.skip;
    if (turn < 0 || turn >= rule.times) continue;
    if (rule.code != 0) return static_cast<CUresult>(rule.code);
    while (rule.active) usleep(1000);
  }
  return CUDA_SUCCESS;
}

void complain(const char* format, ...) {
  char text[512];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);

  const int fd = open(machine_path("complaints").c_str(), O_WRONLY | O_APPEND | O_CLOEXEC);
  dprintf(fd < 0 ? STDERR_FILENO : fd, "pid %d: %s\n", getpid(), text);
  if (fd >= 0) close(fd);
}

}  // namespace standin
