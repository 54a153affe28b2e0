//! The calls that `virt` lacks or gets wrong. This is the workspace's only unsafe code.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::sync::OnceLock;
use std::{mem, ptr, slice};

use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use virt::connect::Connect;
use virt::domain::Domain;
use virt::error::Error;
use virt_sys as sys;

/// The numbers among a list of libvirt's typed parameters. Negative ones, which mean "unknown", are left out.
pub type Numbers = HashMap<String, u64>;

pub struct Event {
    /// The domain's UUID.
    pub id: String,
    pub kind: EventKind,
}

pub enum EventKind {
    Changed,
    /// Its definition is new, and it has not stopped.
    Defined,
    MigrationPass,
    JobCompleted(Numbers),
    /// With its kind and a detail.
    Incident(&'static str, String),
}

static EVENTS: OnceLock<UnboundedSender<Event>> = OnceLock::new();

fn checked(result: c_int) -> Result<c_int, Error> {
    if result < 0 { Err(Error::last_error()) } else { Ok(result) }
}

/// Must run once, before any connection is opened.
pub fn start_event_loop() -> Result<UnboundedReceiver<Event>, Error> {
    let (sender, receiver) = unbounded_channel();
    EVENTS.get_or_init(|| sender);
    virt::error::clear_error_callback();
    virt::event::event_register_default_impl()?;
    std::thread::spawn(|| {
        loop {
            if let Err(error) = virt::event::event_run_default_impl() {
                tracing::warn!(%error, "libvirt's event loop failed; carrying on");
            }
        }
    });
    Ok(receiver)
}

/// # Safety
/// `params` must point to `count` parameters, or be null.
unsafe fn numbers(params: sys::virTypedParameterPtr, count: c_int) -> Numbers {
    if params.is_null() {
        return Numbers::new();
    }
    // SAFETY: by this function's contract.
    let params = unsafe { slice::from_raw_parts(params, count.max(0) as usize) };
    let number = |param: &sys::virTypedParameter| {
        // SAFETY: libvirt ends each name with NUL, and the tag says which member of the union is set.
        unsafe {
            let value = match param.type_ as u32 {
                sys::VIR_TYPED_PARAM_INT => param.value.i.try_into().ok()?,
                sys::VIR_TYPED_PARAM_UINT => param.value.ui.into(),
                sys::VIR_TYPED_PARAM_LLONG => param.value.l.try_into().ok()?,
                sys::VIR_TYPED_PARAM_ULLONG => param.value.ul,
                _ => return None,
            };
            Some((CStr::from_ptr(param.field.as_ptr()).to_string_lossy().into_owned(), value))
        }
    };
    params.iter().filter_map(number).collect()
}

/// # Safety
/// `domain` must be live, as it is during a callback.
unsafe fn emit(domain: sys::virDomainPtr, kind: EventKind) {
    let mut bytes = [0; 16];
    // SAFETY: the buffer is as long as a UUID.
    if unsafe { sys::virDomainGetUUID(domain, bytes.as_mut_ptr()) } == 0 {
        send(uuid::Uuid::from_bytes(bytes).to_string(), kind);
    }
}

fn send(id: String, kind: EventKind) {
    _ = EVENTS.get().map(|events| events.send(Event { id, kind }));
}

/// Stands in for the event that libvirt does not send when autostart is set or a stopped guest migrates away.
pub fn announce_change(id: &str) {
    send(id.into(), EventKind::Changed);
}

type Opaque = *mut c_void;

/// Declares a callback with the arguments that libvirt passes between the domain and the opaque pointer.
macro_rules! callback {
    ($name:ident($($argument:tt: $type:ty),*) => $kind:expr) => {
        unsafe extern "C" fn $name(_: sys::virConnectPtr, domain: sys::virDomainPtr, $($argument: $type,)* _: Opaque) -> c_int {
            // SAFETY: libvirt keeps all arguments alive until the callback returns.
            unsafe { emit(domain, $kind) };
            0
        }
    };
}

fn lifecycle(event: c_int, detail: c_int) -> EventKind {
    match (event as u32, detail as u32) {
        (sys::VIR_DOMAIN_EVENT_CRASHED, _) => EventKind::Incident("GuestCrashed", "reported a kernel panic".into()),
        (sys::VIR_DOMAIN_EVENT_STOPPED, sys::VIR_DOMAIN_EVENT_STOPPED_FAILED) => {
            EventKind::Incident("GuestCrashed", "stopped, because its QEMU ended unexpectedly".into())
        }
        (sys::VIR_DOMAIN_EVENT_DEFINED, _) => EventKind::Defined,
        _ => EventKind::Changed,
    }
}

fn watchdog(action: c_int) -> EventKind {
    let actions = ["none", "pause", "reset", "poweroff", "shutdown", "dump", "inject-nmi"];
    let action = actions.get(action as usize).unwrap_or(&"unknown");
    EventKind::Incident("GuestWatchdog", format!("let its watchdog run out; the action is {action}"))
}

callback!(on_lifecycle(event: c_int, detail: c_int) => lifecycle(event, detail));
callback!(on_device(_: *const c_char) => EventKind::Changed);
callback!(on_metadata(_: c_int, _: *const c_char) => EventKind::Changed);
callback!(on_tunable(_: sys::virTypedParameterPtr, _: c_int) => EventKind::Changed);
callback!(on_watchdog(action: c_int) => watchdog(action));
callback!(on_io_error(_: *const c_char, disk: *const c_char, action: c_int, cause: *const c_char) => {
    let [disk, cause] = [disk, cause].map(|text| if text.is_null() { c"" } else { CStr::from_ptr(text) }.to_string_lossy());
    let outcome = if action as u32 == sys::VIR_DOMAIN_EVENT_IO_ERROR_PAUSE { "is paused" } else { "runs on" };
    EventKind::Incident("GuestIOError", format!("had an I/O error on {disk} {cause}").trim_end().to_owned() + ", and " + outcome)
});
callback!(on_pass(_: c_int) => EventKind::MigrationPass);
callback!(on_completed(params: sys::virTypedParameterPtr, count: c_int) => EventKind::JobCompleted(numbers(params, count)));

/// Sends this connection's events to the event loop's channel, and adds the registrations to `callbacks`.
pub fn subscribe(connect: &Connect, callbacks: &mut Vec<i32>) -> Result<(), Error> {
    for (event, callback) in [
        (sys::VIR_DOMAIN_EVENT_ID_LIFECYCLE, on_lifecycle as *const ()),
        (sys::VIR_DOMAIN_EVENT_ID_DEVICE_ADDED, on_device as *const ()),
        (sys::VIR_DOMAIN_EVENT_ID_DEVICE_REMOVED, on_device as *const ()),
        (sys::VIR_DOMAIN_EVENT_ID_METADATA_CHANGE, on_metadata as *const ()),
        (sys::VIR_DOMAIN_EVENT_ID_TUNABLE, on_tunable as *const ()),
        (sys::VIR_DOMAIN_EVENT_ID_WATCHDOG, on_watchdog as *const ()),
        (sys::VIR_DOMAIN_EVENT_ID_IO_ERROR_REASON, on_io_error as *const ()),
        (sys::VIR_DOMAIN_EVENT_ID_MIGRATION_ITERATION, on_pass as *const ()),
        (sys::VIR_DOMAIN_EVENT_ID_JOB_COMPLETED, on_completed as *const ()),
    ] {
        // SAFETY: libvirt casts the callback back to the signature that belongs to the event, which it has.
        callbacks.push(checked(unsafe {
            let callback = mem::transmute::<*const (), sys::virConnectDomainEventGenericCallback>(callback);
            sys::virConnectDomainEventRegisterAny(
                connect.as_ptr(),
                ptr::null_mut(),
                event.cast_signed(),
                callback,
                ptr::null_mut(),
                None,
            )
        })?);
    }
    Ok(())
}

/// A registration holds a reference to its connection, which would otherwise never be freed.
pub fn unsubscribe(connect: &Connect, callbacks: &[i32]) {
    for callback in callbacks {
        // SAFETY: the connection is live.
        unsafe { sys::virConnectDomainEventDeregisterAny(connect.as_ptr(), *callback) };
    }
}

/// `None` if there is no job. `virt`'s own version builds a `Vec` from a null pointer then.
pub fn job_stats(domain: &Domain) -> Result<Option<Numbers>, Error> {
    let (mut kind, mut params, mut count) = (0, ptr::null_mut(), 0);
    // SAFETY: on success libvirt hands over `count` parameters, which are freed once, after they are copied.
    unsafe {
        checked(sys::virDomainGetJobStats(domain.as_ptr(), &raw mut kind, &raw mut params, &raw mut count, 0))?;
        let numbers = numbers(params, count);
        sys::virTypedParamsFree(params, count);
        Ok((kind as u32 != sys::VIR_DOMAIN_JOB_NONE).then_some(numbers))
    }
}

pub fn abort_job(domain: &Domain) -> Result<(), Error> {
    // SAFETY: the domain is live.
    checked(unsafe { sys::virDomainAbortJob(domain.as_ptr()) }).map(drop)
}

pub fn start_post_copy(domain: &Domain) -> Result<(), Error> {
    // SAFETY: the domain is live.
    checked(unsafe { sys::virDomainMigrateStartPostCopy(domain.as_ptr(), 0) }).map(drop)
}

pub fn count_checkpoints(domain: &Domain) -> Result<i32, Error> {
    // SAFETY: with a null list, libvirt only counts.
    checked(unsafe { sys::virDomainListAllCheckpoints(domain.as_ptr(), ptr::null_mut(), 0) })
}

/// By page sampling. The bitmap mode crashes emulated guests.
pub fn start_sampling(domain: &Domain, seconds: c_int) -> Result<(), Error> {
    // SAFETY: the domain is live.
    checked(unsafe { sys::virDomainStartDirtyRateCalc(domain.as_ptr(), seconds, 0) }).map(drop)
}

/// The balloon and dirty-rate statistics, less those that would have to wait for a job.
pub fn memory_stats(domain: &Domain) -> Result<Numbers, Error> {
    let groups = sys::VIR_DOMAIN_STATS_BALLOON | sys::VIR_DOMAIN_STATS_DIRTYRATE;
    let (mut domains, mut records) = ([domain.as_ptr(), ptr::null_mut()], ptr::null_mut());
    // SAFETY: both lists end with null, and the records are freed once, after they are copied.
    unsafe {
        let flags = sys::VIR_CONNECT_GET_ALL_DOMAINS_STATS_NOWAIT;
        let count = checked(sys::virDomainListGetStats(domains.as_mut_ptr(), groups, &raw mut records, flags))?;
        let numbers = if count > 0 { numbers((**records).params, (**records).nparams) } else { Numbers::new() };
        sys::virDomainStatsRecordListFree(records);
        Ok(numbers)
    }
}

/// Fails, with libvirt's reason, unless this host can give a guest the CPU.
pub fn require_cpu(connect: &Connect, [emulator, arch, machine, kind, cpu]: &[CString; 5]) -> Result<(), Error> {
    let [emulator, arch, machine, kind, cpu] = [emulator, arch, machine, kind, cpu].map(|text| text.as_ptr());
    let flags = sys::VIR_CONNECT_COMPARE_CPU_FAIL_INCOMPATIBLE;
    // SAFETY: the connection and the strings outlive the call.
    checked(unsafe { sys::virConnectCompareHypervisorCPU(connect.as_ptr(), emulator, arch, machine, kind, cpu, flags) })
        .map(drop)
}
