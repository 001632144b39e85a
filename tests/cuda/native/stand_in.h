// What the stand-in's libraries share: one process's view of its cards.
#pragma once
#include <stdbool.h>
#include <stddef.h>

#define MAX_CARDS 64
#define CARD_BYTES (80UL << 30)
#define KERNEL_REGISTERS 32
#define CUDA_RELEASE 13000
#define OLD_CUDA_RELEASE 12040
// Larger buffers hold only what kernels would compute, so their pages are never touched.
#define MAX_COPIED_BYTES (1UL << 20)

// `Counts` in card.py has the same fields, and says what each means.
struct counts {
  long launches, matmuls, triton_launches, syncs, pageable_copies, pageable_reads;
  long device_allocations, pinned_allocations, pinned_bytes, communicators, nccl_calls;
};
extern struct counts stand_in_counts;
#define COUNT(field, amount) __sync_fetch_and_add(&stand_in_counts.field, amount)

// card.c
extern __thread int current_device;
int setting(const char* name, int fallback);
int installed_cards(void);
int card_of(int device);
int visible_cards(void);
bool driver_is_old(void);
bool start_cuda(void);  // False in a process that was forked after CUDA had started.
void open_context(void);
bool has_context(int device);
int device_attribute(int attribute);
void* new_handle(void);
void count_launch(void);
void trace(const char* call, const char* fields, ...) __attribute__((format(printf, 2, 3)));

// queue.c
long enqueue(void);  // Gives the work's place in the card's queue.
bool has_finished(long place);
void wait_for(long place);
void enter_collective(void);

// memory.c
enum memory_kind { PAGEABLE, PINNED, DEVICE };
enum memory_kind memory_kind(const void* address);
