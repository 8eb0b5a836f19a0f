/* A small thread pool. It starts lazily, spins briefly before it sleeps, and resets after fork. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define FC_MAX_THREADS 256
#define FC_SCRATCH_OF_ALL_THREADS (46 << 20) /* a job that needs more runs on fewer threads */

/* `scratch` belongs to the running thread, is 64-byte aligned, and holds whatever that thread's
 * previous task left. Its first 64 bytes start each job as zero, for notes on what it holds. */
typedef void (*fc_task)(void *context, int64_t index, void *scratch);

typedef struct {
    fc_task task;
    void *context;
    int64_t count;
    size_t scratch_bytes;
    int threads;           /* at most this many, the caller included */
    int flush_subnormals;  /* during tasks only; the caller's float mode is put back */
    int (*cancelled)(void); /* may be NULL; the caller asks it between tasks, now and then */
} fc_job;

enum { FC_DONE, FC_NO_MEMORY, FC_CANCELLED };

/* Runs every task. Each thread starts on its own run of consecutive indices, so similar jobs find
 * their data in that core's cache, and then helps the others. While another caller has the pool,
 * the tasks all run on the calling thread. */
int fc_run(const fc_job *job);

/* 64-byte aligned memory, on huge pages where that pays. Release it with free(). */
void *fc_allocate(size_t bytes);
