"""The reference method for the peak memory of a step on a CPU, as docs/benchmarks.md gives it."""

from tf_memsave._measuring import host

# In a process started with these, every freed tensor goes back to the system at once, so that
# resident memory follows live memory. They slow a step down.
EAGER_RELEASE_ENVIRONMENT = {
    "MALLOC_MMAP_THRESHOLD_": "16384",
    "MALLOC_MMAP_MAX_": "1000000",
    # With oneDNN on, large tensors otherwise come from a pool that never shrinks.
    "TF_ONEDNN_USE_SYSTEM_ALLOCATOR": "1",
}


def resident_growth(step):
    """The bytes by which resident memory rises during one run of a warmed-up `step`.

    It needs Linux, and a process that was started with `EAGER_RELEASE_ENVIRONMENT`.
    """
    host.release_freed_memory()
    if not host.reset_peak_resident():
        raise OSError("This system keeps no resettable record of peak memory; that needs Linux.")
    resting = host.resident_bytes()
    step()
    return max(host.peak_resident_bytes() - resting, 0)
