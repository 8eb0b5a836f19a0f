#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#include "float_mode.h"

#define HUGE_PAGE ((size_t)2 << 20)
#define SCRATCH_KEPT_PER_THREAD ((size_t)8 << 20)
#define WORKER_STACK ((size_t)1 << 20)
/* Long enough to bridge the Python between two layers, and short enough to be no load at rest. */
#define SPIN_NS_OF_ONE_THREAD 1000000
#define SPIN_NS_OF_ALL_THREADS 8000000
#define CANCEL_CHECK_NS 50000000

typedef struct {
    void *memory;
    size_t bytes;
} scratch;

enum { IDLE, POSTED, RUNNING };

typedef struct {
    _Alignas(128) _Atomic int64_t next; /* this thread's run of tasks, which any thread may take */
    int64_t end;
    _Alignas(128) atomic_int state;
    atomic_int asleep;
    pthread_mutex_t lock;
    pthread_cond_t wake;
    scratch scratch;
} seat;

static struct {
    atomic_int taken;
    atomic_int stop;
    atomic_int callers_core;
    int started; /* seats with a thread; seat 0 is the caller's */
    int threads; /* seats in this job */
    const fc_job *job;
    seat seats[FC_MAX_THREADS];
} pool = {.started = 1};

static pthread_once_t once = PTHREAD_ONCE_INIT;
static pthread_key_t caller_scratch;

void *fc_allocate(size_t bytes)
{
    void *memory;
    if (posix_memalign(&memory, bytes >= HUGE_PAGE ? HUGE_PAGE : 64, bytes ? bytes : 1))
        return NULL;
#ifdef MADV_HUGEPAGE
    if (bytes >= HUGE_PAGE)
        madvise(memory, bytes, MADV_HUGEPAGE);
#endif
    return memory;
}

static int64_t now_ns(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

/* Yields now and then, in case the thread that we wait for needs this core. */
static void relax(unsigned turn)
{
    if (turn % 256 == 0)
        sched_yield();
#if defined(__x86_64__)
    _mm_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static int reserve(scratch *held, size_t bytes)
{
    if (held->bytes < bytes) {
        free(held->memory);
        held->memory = fc_allocate(bytes);
        held->bytes = held->memory ? bytes : 0;
    }
    if (held->bytes)
        memset(held->memory, 0, held->bytes < 64 ? held->bytes : 64);
    return held->bytes >= bytes;
}

static void trim(scratch *held)
{
    if (held->bytes > SCRATCH_KEPT_PER_THREAD) {
        free(held->memory);
        *held = (scratch){0};
    }
}

static int64_t take_task(int own, int *tried)
{
    for (; *tried < pool.threads; ++*tried) {
        seat *from = &pool.seats[(own + *tried) % pool.threads];
        if (atomic_load_explicit(&pool.stop, memory_order_relaxed))
            break;
        if (atomic_load_explicit(&from->next, memory_order_relaxed) >= from->end)
            continue;
        int64_t index = atomic_fetch_add_explicit(&from->next, 1, memory_order_relaxed);
        if (index < from->end)
            return index;
    }
    return -1;
}

static uint64_t float_mode_of(const fc_job *job)
{
    return job->flush_subnormals ? FLOAT_MODE_FLUSH : FLOAT_MODE_EXACT;
}

static void await_job(seat *own, int64_t spin_ns)
{
    int64_t deadline = now_ns() + spin_ns;
    for (unsigned turn = 1; turn % 64 || now_ns() < deadline; turn++) {
        if (atomic_load(&own->state) == POSTED)
            return;
        relax(turn);
    }
    pthread_mutex_lock(&own->lock);
    atomic_store(&own->asleep, 1);
    if (atomic_load(&own->state) != POSTED)
        pthread_cond_wait(&own->wake, &own->lock);
    atomic_store(&own->asleep, 0);
    pthread_mutex_unlock(&own->lock);
}

static int current_core(void)
{
#ifdef __linux__
    return sched_getcpu();
#else
    return -1;
#endif
}

/* Linux often wakes a thread on its waker's core, and can leave the two there for many jobs. */
static void leave_callers_core(void)
{
#ifdef __linux__
    int core = atomic_load_explicit(&pool.callers_core, memory_order_relaxed);
    cpu_set_t allowed, others;
    if (core < 0 || core != current_core() || sched_getaffinity(0, sizeof allowed, &allowed))
        return;
    others = allowed;
    CPU_CLR(core, &others);
    if (CPU_COUNT(&others) && !sched_setaffinity(0, sizeof others, &others))
        sched_setaffinity(0, sizeof allowed, &allowed);
#endif
}

static void *serve(void *argument)
{
    seat *own = argument;
    int64_t spin_ns = 0;
    for (;;) {
        await_job(own, spin_ns);
        leave_callers_core();
        int expected = POSTED;
        if (!atomic_compare_exchange_strong(&own->state, &expected, RUNNING))
            continue;
        const fc_job *job = pool.job;
        set_float_mode(float_mode_of(job));
        /* Without scratch this thread sits the job out, and the others take its tasks. */
        if (reserve(&own->scratch, job->scratch_bytes)) {
            int tried = 0;
            for (int64_t index; (index = take_task((int)(own - pool.seats), &tried)) >= 0;)
                job->task(job->context, index, own->scratch.memory);
        }
        trim(&own->scratch);
        spin_ns = SPIN_NS_OF_ALL_THREADS / pool.threads;
        if (spin_ns > SPIN_NS_OF_ONE_THREAD)
            spin_ns = SPIN_NS_OF_ONE_THREAD;
        atomic_store(&own->state, IDLE);
    }
    return NULL;
}

static int start_worker(seat *own)
{
    /* After fork, these hold whatever a thread that no longer exists left in them. */
    atomic_store(&own->state, IDLE);
    atomic_store(&own->asleep, 0);
    own->scratch = (scratch){0};
    pthread_mutex_init(&own->lock, NULL);
    pthread_cond_init(&own->wake, NULL);

    sigset_t blocked, previous; /* signals belong to the program's own threads */
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    pthread_sigmask(SIG_SETMASK, &blocked, &previous);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    pthread_attr_setstacksize(&attributes, WORKER_STACK);
    pthread_t thread;
    int failed = pthread_create(&thread, &attributes, serve, own);
    pthread_attr_destroy(&attributes);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    return !failed;
}

static void post(const fc_job *job, int threads)
{
    while (pool.started < threads && start_worker(&pool.seats[pool.started]))
        pool.started++;
    pool.threads = threads = threads < pool.started ? threads : pool.started;
    pool.job = job;
    atomic_store_explicit(&pool.callers_core, current_core(), memory_order_relaxed);
    atomic_store_explicit(&pool.stop, 0, memory_order_relaxed);
    for (int i = 0; i < threads; i++) {
        atomic_store_explicit(&pool.seats[i].next, job->count * i / threads, memory_order_relaxed);
        pool.seats[i].end = job->count * (i + 1) / threads;
    }
    for (int i = 1; i < threads; i++) {
        seat *worker = &pool.seats[i];
        atomic_store(&worker->state, POSTED);
        if (atomic_load(&worker->asleep)) {
            pthread_mutex_lock(&worker->lock);
            pthread_cond_signal(&worker->wake);
            pthread_mutex_unlock(&worker->lock);
        }
    }
}

/* A worker that has not woken yet is dismissed, not waited for. */
static void dismiss(void)
{
    atomic_store_explicit(&pool.stop, 1, memory_order_relaxed);
    for (int i = 1; i < pool.threads; i++) {
        int expected = POSTED;
        if (!atomic_compare_exchange_strong(&pool.seats[i].state, &expected, IDLE))
            for (unsigned turn = 1; atomic_load(&pool.seats[i].state) != IDLE; turn++)
                relax(turn);
    }
    atomic_store(&pool.taken, 0);
}

static void forget_workers(void)
{
    pool.started = pool.threads = 1;
    atomic_store(&pool.taken, 0);
}

static void free_caller_scratch(void *held)
{
    free(((scratch *)held)->memory);
    free(held);
}

static void initialise(void)
{
    pthread_key_create(&caller_scratch, free_caller_scratch);
    pthread_atfork(NULL, NULL, forget_workers);
}

static int useful_threads(const fc_job *job)
{
    int64_t threads = job->threads < FC_MAX_THREADS ? job->threads : FC_MAX_THREADS;
    if (threads > job->count)
        threads = job->count;
    if (job->scratch_bytes && (size_t)threads > FC_SCRATCH_OF_ALL_THREADS / job->scratch_bytes)
        threads = (int64_t)(FC_SCRATCH_OF_ALL_THREADS / job->scratch_bytes);
    return (int)threads;
}

static int run_with(const fc_job *job, void *memory)
{
    int threads = useful_threads(job), status = FC_DONE, tried = 0;
    int shared = threads > 1 && !atomic_exchange(&pool.taken, 1);
    if (shared)
        post(job, threads);
    uint64_t callers_mode = get_float_mode();
    set_float_mode(float_mode_of(job));
    int watching = job->cancelled && job->count > 1;
    int64_t check_at = watching ? now_ns() + CANCEL_CHECK_NS : 0;
    for (int64_t turn = 0; status == FC_DONE; turn++) {
        int64_t index = shared ? take_task(0, &tried) : turn;
        if (index < 0 || index >= job->count)
            break;
        job->task(job->context, index, memory);
        if (watching && now_ns() > check_at) {
            set_float_mode(callers_mode);
            status = job->cancelled() ? FC_CANCELLED : FC_DONE;
            set_float_mode(float_mode_of(job));
            check_at = now_ns() + CANCEL_CHECK_NS;
        }
    }
    set_float_mode(callers_mode);
    if (shared)
        dismiss();
    return status;
}

int fc_run(const fc_job *job)
{
    pthread_once(&once, initialise);
    scratch *kept = pthread_getspecific(caller_scratch);
    if (!kept) {
        kept = calloc(1, sizeof *kept);
        if (!kept || pthread_setspecific(caller_scratch, kept)) {
            free(kept);
            return FC_NO_MEMORY;
        }
    }
    /* Taken out while in use, since `cancelled` may run a signal handler that calls us again. */
    scratch held = *kept;
    *kept = (scratch){0};
    int status = reserve(&held, job->scratch_bytes) ? run_with(job, held.memory) : FC_NO_MEMORY;
    trim(&held);
    free(kept->memory);
    *kept = held;
    return status;
}
