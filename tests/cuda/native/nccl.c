// NCCL. Every call is traced. Only small integer collectives carry data, through files: ranks send
// each other pickled objects that way, and no kernel has had to compute those.

// nccl.h includes these two, which need headers that only CUDA's compiler ships.
#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
#include <limits.h>
#include <nccl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "stand_in.h"

#define POLL_MICROSECONDS 2000
#define NO_PEER -1

struct ncclComm {
  ncclUniqueId id;
  int size, rank;
  long exchanges;
};

static const struct {
  const char* name;
  size_t bytes;
} TYPES[ncclNumTypes] = {
    [ncclInt8] = {"int8", 1},
    [ncclUint8] = {"uint8", 1},
    [ncclInt32] = {"int32", 4},
    [ncclUint32] = {"uint32", 4},
    [ncclInt64] = {"int64", 8},
    [ncclUint64] = {"uint64", 8},
    [ncclFloat16] = {"float16", 2},
    [ncclFloat32] = {"float32", 4},
    [ncclFloat64] = {"float64", 8},
    [ncclBfloat16] = {"bfloat16", 2},
    [ncclFloat8e4m3] = {"float8_e4m3fn", 1},
    [ncclFloat8e5m2] = {"float8_e5m2", 1},
};

static __thread int group_depth;
static __thread long batch;  // The calls between one ncclGroupStart and its end share a number.
static __thread const char* last_error = "";

static void next_batch(void) {
  static long batches;
  if (!group_depth) batch = __sync_add_and_fetch(&batches, 1);
}

static void launch(const char* call, ncclComm_t comm, size_t count, ncclDataType_t type, int peer,
                   cudaStream_t stream) {
  COUNT(nccl_calls, 1);
  next_batch();
  enter_collective();
  trace(call,
        "\"comm\": \"%s\", \"rank\": %d, \"size\": %d, \"count\": %zu, \"dtype\": \"%s\", "
        "\"peer\": %d, \"stream\": %ld, \"batch\": %ld",
        comm->id.internal, comm->rank, comm->size, count, TYPES[type].name, peer, (long)stream,
        batch);
}

static ncclResult_t refuse(const char* why) {
  last_error = why;
  return ncclInvalidUsage;
}

static bool carries_data(size_t count, ncclDataType_t type) {
  return type <= ncclUint64 && count * TYPES[type].bytes <= MAX_COPIED_BYTES &&
         has_finished(enqueue());
}

static void name_message(char* path, ncclComm_t comm, int rank, const char* suffix) {
  snprintf(path, PATH_MAX, "%s/%s.%ld.%d%s", getenv("STAND_IN_FOLDER"), comm->id.internal,
           comm->exchanges, rank, suffix);
}

// Every member's bytes, in rank order, for the caller to free. Unlike NCCL, it makes the host wait.
static void* exchange(ncclComm_t comm, const void* own, size_t bytes) {
  char *all = malloc(bytes * comm->size), partial[PATH_MAX], path[PATH_MAX];
  comm->exchanges++;
  name_message(partial, comm, comm->rank, ".partial");
  name_message(path, comm, comm->rank, "");
  FILE* file = fopen(partial, "w");
  fwrite(own, 1, bytes, file);
  fclose(file);
  rename(partial, path);
  for (int rank = 0; rank < comm->size; rank++) {
    name_message(path, comm, rank, "");
    while (!(file = fopen(path, "r"))) usleep(POLL_MICROSECONDS);
    if (fread(all + rank * bytes, 1, bytes, file) != bytes) {
      fprintf(stderr, "stand-in: ranks %d and %d gave a collective unequal sizes\n", comm->rank, rank);
      abort();
    }
    fclose(file);
  }
  return all;
}

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t error) { return "invalid usage"; }
const char* ncclGetLastError(ncclComm_t comm) { return last_error; }

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error) {
  return *error = ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = (ncclUniqueId){};
  snprintf(id->internal, sizeof id->internal, "%d-%lx", getpid(), (long)new_handle());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  *comm = malloc(sizeof **comm);
  **comm = (struct ncclComm){.id = id, .size = size, .rank = rank};
  COUNT(communicators, 1);
  char limit[16] = "null";
  if (config && config->maxCTAs != NCCL_CONFIG_UNDEF_INT) sprintf(limit, "%d", config->maxCTAs);
  trace("communicator", "\"comm\": \"%s\", \"rank\": %d, \"size\": %d, \"max_ctas\": %s",
        id.internal, rank, size, limit);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  return ncclCommInitRankConfig(comm, size, id, rank, NULL);
}

ncclResult_t ncclCommInitRankScalable(ncclComm_t* comm, int size, int rank, int id_count,
                                      ncclUniqueId* ids, ncclConfig_t* config) {
  return ncclCommInitRankConfig(comm, size, ids[0], rank, config);
}

ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t* comm,
                           ncclConfig_t* config) {
  struct member {
    int color, key;
    ncclUniqueId id;
  } own = {color, key}, *members, *first = NULL;
  ncclGetUniqueId(&own.id);
  members = exchange(parent, &own, sizeof own);
  int size = 0, rank = 0;
  for (int other = 0; other < parent->size; other++) {
    if (members[other].color != color) continue;
    first = first ?: &members[other];
    size++;
    rank += members[other].key < key || (members[other].key == key && other < parent->rank);
  }
  *comm = NULL;
  if (color != NCCL_SPLIT_NOCOLOR) ncclCommInitRankConfig(comm, size, first->id, rank, config);
  free(members);
  return ncclSuccess;
}

ncclResult_t ncclCommCount(const ncclComm_t comm, int* size) {
  *size = comm->size;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank) {
  *rank = comm->rank;
  return ncclSuccess;
}

ncclResult_t ncclGroupStart(void) {
  next_batch();
  group_depth++;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd(void) {
  group_depth--;
  return ncclSuccess;
}

#define REDUCE(type)                                                               \
  for (size_t i = 0; i < count; i++) {                                             \
    type result = ((type*)all)[i];                                                 \
    for (int rank = 1; rank < comm->size; rank++) {                                \
      type value = ((type*)all)[rank * count + i];                                 \
      if (op == ncclSum) result += value;                                          \
      if (op == ncclMax ? value > result : op == ncclMin && value < result) result = value; \
    }                                                                              \
    ((type*)to)[i] = result;                                                       \
  }

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  launch("all_reduce", comm, count, type, NO_PEER, stream);
  if (!carries_data(count, type)) return ncclSuccess;
  void* all = exchange(comm, from, count * TYPES[type].bytes);
  if (type == ncclUint8) REDUCE(uint8_t)
  if (type == ncclInt32) REDUCE(int32_t)
  if (type == ncclInt64) REDUCE(int64_t)
  free(all);
  return ncclSuccess;
}

// NCCL allows a part inside the whole only at this rank's own place.
static bool overlaps_wrongly(const char* part, const char* whole, size_t bytes, ncclComm_t comm) {
  bool overlaps = part + bytes > whole && part < whole + bytes * comm->size;
  return overlaps && part != whole + bytes * comm->rank;
}

ncclResult_t ncclAllGather(const void* part, void* whole, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  size_t bytes = count * TYPES[type].bytes;
  if (overlaps_wrongly(part, whole, bytes, comm)) return refuse("the all-gather's buffers overlap");
  launch("all_gather", comm, count, type, NO_PEER, stream);
  if (!carries_data(count, type)) return ncclSuccess;
  void* all = exchange(comm, part, bytes);
  memcpy(whole, all, bytes * comm->size);
  free(all);
  return ncclSuccess;
}

ncclResult_t ncclReduceScatter(const void* whole, void* part, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  if (overlaps_wrongly(part, whole, count * TYPES[type].bytes, comm))
    return refuse("the reduce-scatter's buffers overlap");
  launch("reduce_scatter", comm, count, type, NO_PEER, stream);
  return ncclSuccess;
}

ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  launch("broadcast", comm, count, type, root, stream);
  if (!carries_data(count, type)) return ncclSuccess;
  size_t bytes = count * TYPES[type].bytes;
  char* all = exchange(comm, comm->rank == root ? from : to, bytes);
  memcpy(to, all + root * bytes, bytes);
  free(all);
  return ncclSuccess;
}

ncclResult_t ncclBcast(void* buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

ncclResult_t ncclAlltoAll(const void* from, void* to, size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream) {
  launch("all_to_all", comm, count, type, NO_PEER, stream);
  // Ranks exchange the split sizes of an uneven all-to-all in an equal one.
  if (!count || !carries_data(count * comm->size, type)) return ncclSuccess;
  size_t bytes = count * TYPES[type].bytes;
  char* all = exchange(comm, from, bytes * comm->size);
  for (int rank = 0; rank < comm->size; rank++)
    memcpy((char*)to + rank * bytes, all + (rank * comm->size + comm->rank) * bytes, bytes);
  free(all);
  return ncclSuccess;
}

ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  launch("send", comm, count, type, peer, stream);
  return ncclSuccess;
}

ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  launch("receive", comm, count, type, peer, stream);
  return ncclSuccess;
}
