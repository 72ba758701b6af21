use std::process::ExitCode;
use std::thread;
use std::time::Duration;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const PURGE_INTERVAL: Duration = Duration::from_millis(250);

fn main() -> ExitCode {
    // Without it the member only holds more memory.
    _ = thread::Builder::new().name("allocator".into()).spawn(return_unused_memory);
    retcd_server::cli::main()
}

/// mimalloc gives back what has lain unused for a second, but looks only when more is freed. So a quiet
/// member would keep for good what its start, or a burst of work, has needed.
#[expect(unsafe_code)]
fn return_unused_memory() {
    loop {
        thread::sleep(PURGE_INTERVAL);
        // The call below does nothing on a thread that has never allocated.
        drop(std::hint::black_box(Box::new(0u8)));
        // SAFETY: any thread may call it at any time, and it touches only free memory.
        unsafe { libmimalloc_sys::mi_collect(false) };
    }
}
