// Streams and events. All streams share one queue, whose work ends at once unless the card hangs.
#include <cuda_runtime_api.h>
#include <limits.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "stand_in.h"

static long queued;
static volatile long stuck_from = LONG_MAX;
static volatile bool peer_is_missing;

long enqueue(void) { return __sync_add_and_fetch(&queued, 1); }
bool has_finished(long place) { return place < stuck_from; }

void wait_for(long place) {
  while (!has_finished(place)) sleep(1);
}

void stand_in_hang_in_compute(void) {
  if (stuck_from == LONG_MAX) stuck_from = enqueue();
}

void stand_in_hang_in_next_collective(void) { peer_is_missing = true; }

void enter_collective(void) {
  if (peer_is_missing) stand_in_hang_in_compute();
}

static cudaError_t synchronize(long place) {
  COUNT(syncs, 1);
  wait_for(place);
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize(void) {
  open_context();
  return synchronize(enqueue());
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  *stream = new_handle();
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreate(stream);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority) {
  return cudaStreamCreate(stream);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return synchronize(enqueue()); }

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return has_finished(enqueue()) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t** nodes, const cudaGraphEdgeData** edges,
                                     size_t* count) {
  return cudaStreamIsCapturing(stream, status);
}

struct CUevent_st {
  long place;
  double milliseconds;  // By the host's clock: there is no other.
};

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  *event = calloc(1, sizeof **event);
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return cudaEventCreate(event);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  free(event);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  *event = (struct CUevent_st){enqueue(), now.tv_sec * 1e3 + now.tv_nsec / 1e6};
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return has_finished(event->place) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) { return synchronize(event->place); }

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  *milliseconds = end->milliseconds - start->milliseconds;
  return cudaEventQuery(end);
}
