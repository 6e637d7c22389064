//! Passes signals down the chain from mlimg, through the helper and the sandbox's first process,
//! to the command.

use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};

use libc::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH, c_int, c_void, siginfo_t};

const FORWARDED: [c_int; 7] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH];

static TARGET: AtomicI32 = AtomicI32::new(0);
static FROM_TERMINAL_TOO: AtomicBool = AtomicBool::new(false);

/// Keeps signals waiting, in this process and its children, until they are forwarded or released.
/// The kernel drops those that reach a namespace's first process before it has handlers.
pub fn hold() {
    mask(libc::SIG_BLOCK);
}

pub fn release() {
    mask(libc::SIG_UNBLOCK);
}

fn mask(how: c_int) {
    // SAFETY: the set is emptied before use, and the calls touch nothing else.
    unsafe {
        let mut set: libc::sigset_t = std::mem::zeroed();
        libc::sigemptyset(&raw mut set);
        for signal in FORWARDED {
            libc::sigaddset(&raw mut set, signal);
        }
        libc::pthread_sigmask(how, &raw const set, std::ptr::null_mut());
    }
}

/// Forwards what another process sent. The terminal's signals reach the whole chain by themselves.
pub fn forward_sent(target: i32) {
    TARGET.store(target, Ordering::Relaxed);
    for signal in FORWARDED {
        // SAFETY: all zeros is a valid `sigaction`, and the handler is safe in a signal.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            action.sa_sigaction = forward as *const () as usize;
            action.sa_flags = libc::SA_SIGINFO | libc::SA_RESTART;
            libc::sigaction(signal, &raw const action, std::ptr::null_mut());
        }
    }
    release();
}

pub fn stop_forwarding() {
    for signal in FORWARDED {
        // SAFETY: the default action needs no handler.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
}

/// For the end of the chain, as the command is in a session of its own.
pub fn forward_all(target: i32) {
    FROM_TERMINAL_TOO.store(true, Ordering::Relaxed);
    forward_sent(target);
}

extern "C" fn forward(signal: c_int, details: *mut siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes valid details, and `kill` may be called from a handler.
    unsafe {
        // A change of window size is only handled so that it interrupts the terminal's relay.
        if signal != SIGWINCH && ((*details).si_code <= 0 || FROM_TERMINAL_TOO.load(Ordering::Relaxed)) {
            libc::kill(TARGET.load(Ordering::Relaxed), signal);
        }
    }
}
