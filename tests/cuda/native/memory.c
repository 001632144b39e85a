// Device and pinned memory, both of which are host memory that is mapped and mostly never touched.
#include <cuda_runtime_api.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "stand_in.h"

struct block {
  char* start;
  size_t bytes;
  enum memory_kind kind;
  int device;
  struct block* next;
};

static struct block* blocks;
static size_t device_bytes;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void remember(void* start, size_t bytes, enum memory_kind kind) {
  struct block* block = malloc(sizeof *block);
  pthread_mutex_lock(&lock);
  *block = (struct block){start, bytes, kind, current_device, blocks};
  blocks = block;
  if (kind == DEVICE) device_bytes += bytes;
  pthread_mutex_unlock(&lock);
}

// The block around an address, or an empty pageable one.
static struct block find(const char* address, bool forget) {
  struct block found = {.kind = PAGEABLE};
  pthread_mutex_lock(&lock);
  for (struct block **link = &blocks, *block; (block = *link); link = &block->next) {
    if (address < block->start || address >= block->start + block->bytes) continue;
    found = *block;
    if (forget) {
      *link = block->next;
      if (block->kind == DEVICE) device_bytes -= block->bytes;
      free(block);
    }
    break;
  }
  pthread_mutex_unlock(&lock);
  return found;
}

enum memory_kind memory_kind(const void* address) { return find(address, false).kind; }

static cudaError_t allocate(void** start, size_t bytes, enum memory_kind kind) {
  open_context();
  *start = NULL;
  if (!bytes) return cudaSuccess;
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  *start = mmap(NULL, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (*start == MAP_FAILED) return cudaErrorMemoryAllocation;
  remember(*start, bytes, kind);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* available, size_t* total) {
  open_context();
  *total = CARD_BYTES;
  *available = ((size_t)setting("STAND_IN_GIB", 79) << 30) - device_bytes;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** start, size_t bytes) {
  size_t available, total;
  cudaMemGetInfo(&available, &total);
  COUNT(device_allocations, 1);
  return bytes > available ? cudaErrorMemoryAllocation : allocate(start, bytes, DEVICE);
}

cudaError_t cudaHostAlloc(void** start, size_t bytes, unsigned flags) {
  COUNT(pinned_allocations, 1);
  COUNT(pinned_bytes, bytes);
  return allocate(start, bytes, PINNED);
}

cudaError_t cudaFree(void* start) {
  struct block block = find(start, true);
  if (block.start) munmap(block.start, block.bytes);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* start) { return cudaFree(start); }

cudaError_t cudaHostRegister(void* start, size_t bytes, unsigned flags) {
  COUNT(pinned_allocations, 1);
  COUNT(pinned_bytes, bytes);
  remember(start, bytes, PINNED);
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* start) {
  return find(start, true).start ? cudaSuccess : cudaErrorHostMemoryNotRegistered;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes* result, const void* address) {
  static const enum cudaMemoryType types[] = {
      [PAGEABLE] = cudaMemoryTypeUnregistered,
      [PINNED] = cudaMemoryTypeHost,
      [DEVICE] = cudaMemoryTypeDevice,
  };
  struct block block = find(address, false);
  *result = (struct cudaPointerAttributes){
      .type = types[block.kind], .device = block.device, .devicePointer = (void*)address};
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
  open_context();
  if (kind == cudaMemcpyHostToDevice && memory_kind(from) == PAGEABLE) COUNT(pageable_copies, 1);
  if (kind == cudaMemcpyDeviceToHost && memory_kind(to) == PAGEABLE) {
    COUNT(pageable_reads, 1);
    wait_for(enqueue());  // CUDA returns only when such a copy is done.
  }
  if (bytes <= MAX_COPIED_BYTES) memmove(to, from, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, enum cudaMemcpyKind kind) {
  cudaMemcpyAsync(to, from, bytes, kind, NULL);
  return cudaStreamSynchronize(NULL);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  count_launch();
  if (bytes <= MAX_COPIED_BYTES) memset(to, value, bytes);
  return cudaSuccess;
}
