// The state that all processes of one fake machine share. layout.py mirrors these structures.
#pragma once

#include <atomic>
#include <cstdint>
#include <string>

#include "entry.h"

namespace standin {

constexpr int max_devices = 16;
constexpr int max_rules = 1024;

struct Card {
  CUuuid uuid;
  uint64_t capacity;
  uint64_t booked;  // at least what is in use; see physical.cpp
  uint64_t linked;  // the cards that are linked are each other's peers
  uint64_t exclusive;  // its compute mode is EXCLUSIVE_PROCESS
};

// A test's request to fail or to stall the calls of one function.
struct Rule {
  char function[64];
  int64_t pid;   // 0 for any process
  int64_t code;  // 0 to stall
  int64_t skip;
  int64_t times;
  std::atomic<int64_t> calls;
  std::atomic<int64_t> active;
};

struct Machine {
  uint64_t poison;  // the byte that new memory is full of
  uint64_t context_bytes;
  uint64_t last_serial;
  uint64_t card_count;
  std::atomic<uint64_t> rule_count;
  Card cards[max_devices];
  Rule rules[max_rules];
};

// Null where the environment names no machine.
Machine* machine();

std::string machine_path(const std::string& name);

// Waits out any stall on this function, then returns the error to inject, if any.
CUresult obey_rules(const char* function);

// Reports misuse whose outcome a real driver leaves undefined.
void complain(const char* format, ...) __attribute__((format(printf, 1, 2)));

}  // namespace standin
