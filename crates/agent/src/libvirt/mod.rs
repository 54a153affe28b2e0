//! Connections to libvirt. Every call blocks, so each runs on a thread of its own, with a deadline.

pub mod admin;
pub mod definition;
pub mod ffi;
pub mod guest;
pub mod host;
pub mod job;
pub mod measure;
pub mod observer;
pub mod policy;
pub mod xml;

use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Semaphore, mpsc};
use tokio::time::timeout;
use virt::connect::Connect;
use virt::error::ErrorNumber;

use crate::error::{Error, Result};

/// A daemon that misses this many pings, a second or two apart, is cut off, which also frees the threads inside it.
const KEEPALIVE: (i32, u32) = (2, 3);
/// Above the half minute for which libvirt itself waits for a busy guest.
const CALL_TIMEOUT: Duration = Duration::from_secs(45);
/// A call that misses its deadline keeps its thread. This bounds how many a hung daemon can collect.
const MAX_THREADS: usize = 64;

pub struct Connection {
    connect: Connect,
    callbacks: Vec<i32>,
}

impl Deref for Connection {
    type Target = Connect;

    fn deref(&self) -> &Connect {
        &self.connect
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // Closing waits for the daemon, and the last owner may be on the async runtime.
        let (mut last, callbacks) = (self.connect.clone(), std::mem::take(&mut self.callbacks));
        _ = self.connect.close();
        std::thread::spawn(move || {
            ffi::unsubscribe(&last, &callbacks);
            _ = last.close();
        });
    }
}

#[derive(Clone)]
pub struct Libvirt {
    uri: Arc<str>,
    /// The observer's connection, while libvirt is up.
    shared: Arc<Mutex<Option<Arc<Connection>>>>,
    threads: Arc<Semaphore>,
}

impl Libvirt {
    pub fn start(uri: String) -> Result<(Self, mpsc::UnboundedReceiver<ffi::Event>)> {
        let events = ffi::start_event_loop()?;
        Ok((Self { uri: uri.into(), shared: Arc::default(), threads: Semaphore::new(MAX_THREADS).into() }, events))
    }

    fn open(&self) -> Result<Connection> {
        let connection = Connection { connect: Connect::open(Some(&self.uri))?, callbacks: Vec::new() };
        // A driver inside this process has no keep-alive, and needs none.
        _ = connection.set_keep_alive(KEEPALIVE.0, KEEPALIVE.1);
        Ok(connection)
    }

    fn shared(&self) -> Result<Arc<Connection>> {
        self.shared.lock().clone().ok_or(Error::Unavailable("libvirt is not connected"))
    }

    pub async fn blocking<T: Send + 'static>(&self, call: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
        let finished = async {
            let permit = self.threads.clone().acquire_owned().await.ok()?;
            tokio::task::spawn_blocking(move || (call(), permit).0).await.ok()
        };
        timeout(CALL_TIMEOUT, finished)
            .await
            .ok()
            .flatten()
            .ok_or(Error::Unavailable("libvirt or a disk did not answer"))?
    }

    /// For calls that libvirt answers without asking QEMU.
    pub async fn read<T: Send + 'static>(
        &self,
        call: impl FnOnce(&Connect) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let connection = self.shared()?;
        self.blocking(move || call(&connection)).await
    }

    /// For calls that may wait for QEMU. A connection serves five calls at a time, so these get their own.
    pub async fn act<T: Send + 'static>(&self, call: impl FnOnce(&Connect) -> Result<T> + Send + 'static) -> Result<T> {
        let connection = self.connect().await?;
        self.blocking(move || call(&connection)).await
    }

    pub async fn connect(&self) -> Result<Arc<Connection>> {
        // Opening has no keep-alive, so it is not tried on a daemon that is known to hang.
        self.shared()?;
        let this = self.clone();
        self.blocking(move || this.open().map(Arc::new)).await
    }
}

/// Turns "no such thing" into `None`.
pub fn found<T>(result: Result<T, virt::error::Error>) -> Result<Option<T>> {
    use ErrorNumber::{NoDomain, NoNetwork, NoNwfilter, NoSecret, NoStoragePool, NoStorageVolume};
    match result {
        Err(error)
            if matches!(
                error.code(),
                NoDomain | NoNetwork | NoNwfilter | NoSecret | NoStoragePool | NoStorageVolume
            ) =>
        {
            Ok(None)
        }
        result => Ok(Some(result?)),
    }
}

/// `virt` panics on text that C cannot hold.
pub fn c_safe(text: &str) -> Result<&str> {
    if text.contains('\0') { Err(Error::Invalid(format!("{text:?} holds a NUL character"))) } else { Ok(text) }
}
