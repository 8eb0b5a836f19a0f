"""What every CPU kernel shares: the thread pool and the choice of instruction set."""

cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals

from fastconv.runtime.options import current_options
from fastconv.specs.activation import encode_activation

cnp.import_array()


cdef extern from "pool.h" nogil:
    enum:
        FC_MAX_THREADS
        FC_SCRATCH_OF_ALL_THREADS
        FC_NO_MEMORY
        FC_CANCELLED

    ctypedef struct fc_job:
        fc_task task
        void *context
        int64_t count
        size_t scratch_bytes
        int threads
        int flush_subnormals
        int (*cancelled)() noexcept nogil

    int fc_run(const fc_job *job)


cdef extern from "isa.h":
    int fc_isa_supported(int isa)


cdef extern from *:
    """
    /* threadpoolctl tells this library from others of the same name by this symbol. */
    __attribute__((visibility("default"))) const char fastconv_thread_pool = 1;

    /* Leaves a handler's exception set, for `run` to pass on. */
    static int fc_signal_raised(void)
    {
        PyGILState_STATE state = PyGILState_Ensure();
        int raised = PyErr_CheckSignals() < 0;
        PyGILState_Release(state);
        return raised;
    }
    """
    int fc_signal_raised() noexcept nogil


ISA_NAMES = ("generic", "avx2", "avx512", "neon")
MAX_THREADS = FC_MAX_THREADS
SCRATCH_OF_ALL_THREADS = FC_SCRATCH_OF_ALL_THREADS

cdef int chosen_isa = 0
cdef int pool_threads = 1


def supported_isas():
    """The instruction sets that this CPU runs, the fastest last."""
    return [name for number, name in enumerate(ISA_NAMES) if fc_isa_supported(number)]


def get_isa():
    return ISA_NAMES[chosen_isa]


def set_isa(name):
    global chosen_isa
    if name not in supported_isas():
        raise ValueError(f"FASTCONV_ISA must be one of {supported_isas()} here, got {name!r}")
    chosen_isa = ISA_NAMES.index(name)


def get_default_threads():
    return pool_threads


def set_default_threads(threads):
    """Set the thread count of calls whose options name none."""
    global pool_threads
    pool_threads = max(1, min(threads, MAX_THREADS))


cdef int active_isa() noexcept:
    return chosen_isa


cdef int thread_count() except -1:
    threads = current_options().threads
    return pool_threads if threads is None else min(threads, MAX_THREADS)


cdef int run_on_threads(
    fc_task task, void *context, int64_t count, size_t scratch_bytes, int flags, int threads
) except -1 nogil:
    cdef fc_job job
    job.task, job.context, job.count, job.scratch_bytes = task, context, count, scratch_bytes
    job.threads = 1 if flags & SERIAL else threads
    job.flush_subnormals = flags & FLUSH_SUBNORMALS
    job.cancelled = fc_signal_raised
    cdef int status = fc_run(&job)
    if status == FC_NO_MEMORY:
        with gil:
            raise MemoryError(f"cannot allocate {scratch_bytes} bytes of scratch")
    return -1 if status == FC_CANCELLED else 0


cdef int run(
    fc_task task, void *context, int64_t count, size_t scratch_bytes, int flags
) except -1:
    cdef int threads = 1 if count < 2 or flags & SERIAL else thread_count()
    with nogil:
        run_on_threads(task, context, count, scratch_bytes, flags, threads)
    return PyErr_CheckSignals()


cdef char *address(object array) noexcept:
    return NULL if array is None else cnp.PyArray_BYTES(<cnp.ndarray>array)


cdef fc_activation native_activation(object activation) except *:
    cdef fc_activation native
    native.kind, native.alpha, native.beta = encode_activation(activation)
    return native
