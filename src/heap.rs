//! The difference between the bytes that a store asks for and those that the system counts.

/// What an allocation of `bytes` takes of the heap. glibc adds a word and rounds up to two, and
/// other allocators about as much. That is up to a quarter of a small one, and nothing to a large one.
#[inline]
pub(crate) const fn footprint(bytes: usize) -> usize {
    match bytes {
        1..1_024 => (bytes + 8).next_multiple_of(16),
        _ => bytes,
    }
}

/// Has the allocator return its free pages to the system.
///
/// glibc by itself returns only the end of each heap, so one live allocation can keep all that a
/// flood has left.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
pub(crate) fn release_free_pages() {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    // SAFETY: this is the signature in glibc's `malloc.h`. The function takes no pointer, accepts any
    // number, locks each heap while it works on it, and touches only memory that is free.
    #[expect(unsafe_code)]
    unsafe extern "C" {
        safe fn malloc_trim(bytes_to_keep: usize) -> std::ffi::c_int;
    }
    /// The calls that are not served yet. The first starts a thread, which serves them all.
    static WANTED: AtomicUsize = AtomicUsize::new(0);

    let serve = || {
        while let wanted @ 1.. = WANTED.load(Relaxed) {
            malloc_trim(0);
            if WANTED.fetch_sub(wanted, Relaxed) == wanted {
                break;
            }
        }
    };
    // It can take tens of milliseconds, so the request that happens to be here does not do it.
    if WANTED.fetch_add(1, Relaxed) == 0
        && std::thread::Builder::new().name("sliding-window".into()).spawn(serve).is_err()
    {
        WANTED.store(0, Relaxed);
    }
}

/// Other allocators return pages by themselves.
#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
pub(crate) fn release_free_pages() {}
