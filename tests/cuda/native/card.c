// The machine's cards, the process's contexts on them, and the trace of what each was asked to do.
#include <driver_types.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "stand_in.h"

struct counts stand_in_counts;
__thread int current_device;
static bool contexts[MAX_CARDS];
static pid_t started_in;

int setting(const char* name, int fallback) {
  const char* value = getenv(name);
  return value ? atoi(value) : fallback;
}

int installed_cards(void) { return setting("STAND_IN_GPUS", 8); }
bool driver_is_old(void) { return setting("STAND_IN_OLD_DRIVER", 0); }

// The machine's number for this process's `device`, or -1. CUDA reads up to the first bad entry.
int card_of(int device) {
  const char* list = getenv("CUDA_VISIBLE_DEVICES");
  if (!list) return device < installed_cards() ? device : -1;
  for (;; device--) {
    char* end;
    long card = strtol(list, &end, 10);
    if (end == list || card < 0 || card >= installed_cards()) return -1;
    if (!device) return card;
    if (*end != ',') return -1;
    list = end + 1;
  }
}

int visible_cards(void) {
  int count = 0;
  while (card_of(count) >= 0) count++;
  return count;
}

bool start_cuda(void) {
  if (!started_in) started_in = getpid();
  return started_in == getpid();
}

void open_context(void) {
  if (!__sync_lock_test_and_set(&contexts[current_device], true))
    trace("context", "\"device\": %d", current_device);
}

bool has_context(int device) { return contexts[device]; }

// An H100's. The runtime and the driver number their attributes alike.
int device_attribute(int attribute) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return 9;
    case cudaDevAttrComputeCapabilityMinor: return 0;
    case cudaDevAttrMultiProcessorCount: return 132;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY: return 1024;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
    case cudaDevAttrMaxBlocksPerMultiprocessor: return 32;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return 227 << 10;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return 228 << 10;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 64 << 10;
    case cudaDevAttrMaxGridDimX: return INT_MAX;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrClockRate:
    case cudaDevAttrMemoryClockRate: return 1900000;
    case cudaDevAttrGlobalMemoryBusWidth: return 5120;
    case cudaDevAttrL2CacheSize: return 50 << 20;
    default: return 1;  // Most of the rest ask whether a feature is there.
  }
}

// For objects that callers only compare and hand back.
void* new_handle(void) {
  static long last = 0x1000;
  return (void*)__sync_add_and_fetch(&last, 16);
}

void count_launch(void) {
  open_context();
  COUNT(launches, 1);
}

// Appends a JSON object to the current card's file. One write, so that threads do not mix lines.
void trace(const char* call, const char* fields, ...) {
  const char* folder = getenv("STAND_IN_FOLDER");
  int card = card_of(current_device);
  if (!folder || card < 0) return;
  char path[PATH_MAX], details[2048];
  va_list values;
  va_start(values, fields);
  vsnprintf(details, sizeof details, fields, values);
  va_end(values);
  snprintf(path, sizeof path, "%s/card-%d.jsonl", folder, card);
  int file = open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600);
  dprintf(file, "{\"call\": \"%s\", \"pid\": %d, %s}\n", call, getpid(), details);
  close(file);
}

// For card.py.
void stand_in_trace(const char* call, const char* fields) { trace(call, "%s", fields); }
bool stand_in_started(void) { return started_in; }
