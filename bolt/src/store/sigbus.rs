//! Keeps a read error under a memory map from ending the process.
//!
//! Linux reports such an error with `SIGBUS`. If the address lies in a guarded map, the handler marks that
//! map and puts a page of zeros at the address. The access then goes on, and the page fails its checksum. Any
//! other `SIGBUS` goes to the handler that was there before.
//!
//! The handler takes no lock and allocates nothing. It reads atomics and cells that are already set, and
//! makes plain system calls. The list of maps that it reads only ever grows, and its slots are used again.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Once, OnceLock};
use std::{mem, ptr};

use memmap2::MmapRaw;

type InfoHandler = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);
type PlainHandler = extern "C" fn(c_int);

static FIRST_SLOT: MapSlot = MapSlot::new();
static HANDLER_SETUP: OnceLock<HandlerSetup> = OnceLock::new();

/// While this lives, a read error under its map gives zeros.
pub(super) struct MapGuard(&'static MapSlot);

/// One link in the list of guarded maps.
struct MapSlot {
    is_taken: AtomicBool,
    /// Counts up by one when the slot starts to describe a map, and again when it stops. So the addresses are
    /// valid while it is odd, and belong together if it is the same before and after they are read.
    generation: AtomicUsize,
    start: AtomicUsize,
    end: AtomicUsize,
    /// The offsets in the map between which all replaced pages lie.
    replaced_start: AtomicUsize,
    replaced_end: AtomicUsize,
    next: OnceLock<Box<MapSlot>>,
}

/// What the handler needs to know, which is set before it is installed.
struct HandlerSetup {
    previous: libc::sigaction,
    os_page_bytes: usize,
}

impl MapGuard {
    /// # Safety
    ///
    /// The guard must be dropped before the map, and the map's users must bear that a page turns into zeros.
    pub unsafe fn new(map: &MmapRaw) -> MapGuard {
        static INSTALL: Once = Once::new();
        INSTALL.call_once(install_handler);

        let mut slot = &FIRST_SLOT;
        while slot.is_taken.swap(true, SeqCst) {
            slot = slot.next.get_or_init(|| Box::new(MapSlot::new()));
        }
        slot.start.store(map.as_ptr().addr(), SeqCst);
        slot.end.store(map.as_ptr().addr() + map.len(), SeqCst);
        slot.replaced_start.store(usize::MAX, SeqCst);
        slot.replaced_end.store(0, SeqCst);
        slot.generation.fetch_add(1, SeqCst);
        MapGuard(slot)
    }

    /// The offsets from the first to the last byte that was replaced with zeros, if any was.
    pub fn replaced(&self) -> Option<Range<u64>> {
        let start = self.0.replaced_start.load(SeqCst) as u64;
        let end = self.0.replaced_end.load(SeqCst) as u64;
        (start < end).then_some(start..end)
    }
}

impl Drop for MapGuard {
    fn drop(&mut self) {
        self.0.generation.fetch_add(1, SeqCst);
        self.0.is_taken.store(false, SeqCst);
    }
}

impl MapSlot {
    const fn new() -> MapSlot {
        MapSlot {
            is_taken: AtomicBool::new(false),
            generation: AtomicUsize::new(0),
            start: AtomicUsize::new(0),
            end: AtomicUsize::new(0),
            replaced_start: AtomicUsize::new(0),
            replaced_end: AtomicUsize::new(0),
            next: OnceLock::new(),
        }
    }

    /// Finds the slot of the map that holds `address`, and the address's offset in that map.
    fn find(address: usize) -> Option<(&'static MapSlot, usize)> {
        let mut slot = &FIRST_SLOT;
        loop {
            let generation = slot.generation.load(SeqCst);
            let addresses = slot.start.load(SeqCst)..slot.end.load(SeqCst);
            let is_valid = !generation.is_multiple_of(2) && slot.generation.load(SeqCst) == generation;
            if is_valid && addresses.contains(&address) {
                return Some((slot, address - addresses.start));
            }
            slot = slot.next.get().map(Box::as_ref)?;
        }
    }
}

fn install_handler() {
    // SAFETY: all zeros are a valid `sigaction`, with an empty mask. The calls only fill in `previous`.
    let setup = unsafe {
        let mut previous: libc::sigaction = mem::zeroed();
        libc::sigaction(libc::SIGBUS, ptr::null(), &mut previous);
        HandlerSetup { previous, os_page_bytes: libc::sysconf(libc::_SC_PAGESIZE) as usize }
    };
    HANDLER_SETUP.get_or_init(|| setup);
    let handler: InfoHandler = handle_sigbus;
    // SAFETY: the handler has the signature that `SA_SIGINFO` asks for, and is safe to run at any point.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        action.sa_sigaction = handler as libc::sighandler_t;
        // Rust's own handler, which this one passes signals on to, needs the alternate stack.
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGBUS, &action, ptr::null_mut());
    }
}

extern "C" fn handle_sigbus(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    let Some(HandlerSetup { previous, os_page_bytes }) = HANDLER_SETUP.get() else { std::process::abort() };
    // SAFETY: the kernel passes a whole `siginfo_t`, and any bits are a valid raw pointer.
    let (code, address) = unsafe { ((*info).si_code, (*info).si_addr()) };
    // A signal that a process has sent has a code of zero or less, and no address.
    let is_fault = code > 0;
    if is_fault && replace_with_zeros(address, *os_page_bytes) {
        return;
    }
    match previous.sa_sigaction {
        libc::SIG_IGN if !is_fault => {}
        libc::SIG_DFL | libc::SIG_IGN => {
            // SAFETY: both calls are allowed in a handler. The signal ends the process once this one returns.
            unsafe {
                libc::signal(signal, libc::SIG_DFL);
                libc::raise(signal);
            }
        }
        handler if previous.sa_flags & libc::SA_SIGINFO != 0 => {
            // SAFETY: this was installed as a handler, and its flags say that it has this signature.
            let handler = unsafe { mem::transmute::<libc::sighandler_t, InfoHandler>(handler) };
            handler(signal, info, context);
        }
        handler => {
            // SAFETY: this was installed as a handler, and its flags say that it has this signature.
            let handler = unsafe { mem::transmute::<libc::sighandler_t, PlainHandler>(handler) };
            handler(signal);
        }
    }
}

/// If `address` is in a guarded map, replaces the system's page around it. Returns whether it did.
fn replace_with_zeros(address: *mut c_void, os_page_bytes: usize) -> bool {
    let page = address.wrapping_byte_sub(address.addr() % os_page_bytes);
    let Some((slot, offset)) = MapSlot::find(page.addr()) else { return false };
    // The mark comes first, so that whoever sees the zeros also sees why they are there.
    slot.replaced_start.fetch_min(offset, SeqCst);
    slot.replaced_end.fetch_max(offset + os_page_bytes, SeqCst);
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
    // SAFETY: the page lies in a guarded map, whose owner has allowed this. The interrupted code is reading
    // that map, and so keeps it alive. Unmapping the map later removes this page with the rest.
    let mapped = unsafe { libc::mmap(page, os_page_bytes, libc::PROT_READ, flags, -1, 0) };
    mapped != libc::MAP_FAILED
}
