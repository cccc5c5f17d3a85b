//! Windows 11 throttles the threads of a program that is not in the foreground, and packs throttled
//! threads onto a few slow cores.

use std::cell::Cell;
use std::ptr;

use windows_sys::Win32::System::Threading::{
    GetCurrentThread, SetThreadInformation, THREAD_POWER_THROTTLING_CURRENT_VERSION,
    THREAD_POWER_THROTTLING_EXECUTION_SPEED, THREAD_POWER_THROTTLING_STATE, ThreadPowerThrottling,
};

thread_local! {
    static IS_OFF: Cell<bool> = const { Cell::new(false) };
}

/// Exempts the calling thread from power throttling. Only a thread's first call does anything.
pub(super) fn turn_off() {
    if IS_OFF.replace(true) {
        return;
    }
    // A mechanism that is in the control mask and not in the state mask is always off.
    let state = THREAD_POWER_THROTTLING_STATE {
        Version: THREAD_POWER_THROTTLING_CURRENT_VERSION,
        ControlMask: THREAD_POWER_THROTTLING_EXECUTION_SPEED,
        StateMask: 0,
    };
    let bytes = size_of_val(&state) as u32;
    // SAFETY: a thread's handle to itself is always valid. `state` is the structure that this class
    // takes, and it outlives the call. The call fails only on a Windows that does not throttle.
    unsafe {
        SetThreadInformation(
            GetCurrentThread(),
            ThreadPowerThrottling,
            ptr::from_ref(&state).cast(),
            bytes,
        );
    }
}
