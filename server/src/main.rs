//! The `retcd` program. It sets up the allocator and leaves the rest to the `cli` module.

use std::process::ExitCode;
use std::thread;
use std::time::Duration;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const PURGE_INTERVAL: Duration = Duration::from_millis(250);

fn main() -> ExitCode {
    // If this thread cannot start, the member only holds more memory than it needs.
    _ = thread::Builder::new().name("allocator".into()).spawn(return_unused_memory);
    retcd_server::cli::main()
}

/// mimalloc returns memory to the system once it has been unused for a second, but only checks when more is
/// freed. Without this loop, an idle member would keep all that its start or a burst of work had needed.
#[expect(unsafe_code)]
fn return_unused_memory() {
    loop {
        thread::sleep(PURGE_INTERVAL);
        // The call below does nothing on a thread that has never allocated.
        drop(std::hint::black_box(Box::new(0u8)));
        let force = false;
        // SAFETY: any thread may call it at any time, and it touches only free memory.
        unsafe { libmimalloc_sys::mi_collect(force) };
    }
}
