//! Reboots through logind, and the inhibitor that makes one wait for a drain.

use std::convert::Infallible;
use std::time::Duration;

use drover_rpc::v1::{Instance, RebootRequest};
use futures::StreamExt;
use tokio::sync::watch;
use tracing::info;
use zbus::proxy::CacheProperties;

use super::{Os, system_bus};
use crate::error::{Error, Result};
use crate::state::{Shared, State};

const RECONNECT_INTERVAL: Duration = Duration::from_secs(5);

#[zbus::proxy(
    interface = "org.freedesktop.login1.Manager",
    default_service = "org.freedesktop.login1",
    default_path = "/org/freedesktop/login1"
)]
trait Logind {
    fn inhibit(&self, what: &str, who: &str, why: &str, mode: &str) -> zbus::Result<zbus::OwnedFd>;
    fn reboot(&self, interactive: bool) -> zbus::Result<()>;
    #[zbus(property, name = "InhibitDelayMaxUSec")]
    fn max_delay_microseconds(&self) -> zbus::Result<u64>;
    #[zbus(property)]
    fn preparing_for_shutdown(&self) -> zbus::Result<bool>;
    #[zbus(signal)]
    fn prepare_for_shutdown(&self, start: bool) -> zbus::Result<()>;
}

async fn connect() -> zbus::Result<LogindProxy<'static>> {
    LogindProxy::builder(&system_bus().await?).cache_properties(CacheProperties::No).build().await
}

pub async fn observe(mut wanted: watch::Receiver<bool>, state: Shared) {
    loop {
        let Err(error) = follow(&mut wanted, &state).await;
        state.update(|state| state.system.logind_error = error.to_string());
        tokio::time::sleep(RECONNECT_INTERVAL).await;
    }
}

async fn follow(wanted: &mut watch::Receiver<bool>, state: &Shared) -> Result<Infallible> {
    let logind = connect().await?;
    let mut announcements = logind.receive_prepare_for_shutdown().await?;
    // A new logind may have another limit.
    let mut restarts = logind.inner().receive_owner_changed().await?;
    let (mut changes, mut inhibitor) = (state.subscribe(), None);
    loop {
        let (limit, shutting_down) = (logind.max_delay_microseconds().await?, logind.preparing_for_shutdown().await?);
        if !*wanted.borrow_and_update() {
            inhibitor = None;
        } else if inhibitor.is_none() && !shutting_down {
            inhibitor = Some(logind.inhibit("shutdown", "Drover", "Moving guests to other hosts", "delay").await?);
        }
        state.update(|state| {
            let system = &mut state.system;
            (system.logind_error, system.max_shutdown_delay_ms) = (String::new(), limit / 1000);
            // logind stops saying so once the delay is over, though the shutdown goes on.
            system.shutting_down |= shutting_down;
        });
        let emptied = async { changes.wait_for(State::is_empty).await.is_ok() };
        let announced = tokio::select! {
            announcement = announcements.next() => {
                Some(announcement.ok_or(Error::Unavailable("the system bus closed the connection"))?.args()?.start)
            }
            Some(_) = restarts.next() => None,
            Ok(()) = wanted.changed() => None,
            true = emptied, if shutting_down && inhibitor.is_some() => inhibitor.take().and(None),
        };
        if let Some(start) = announced {
            info!(start, "logind announced a shutdown");
            state.update(|state| state.system.shutting_down = start);
        }
    }
}

impl Os {
    pub fn delay_shutdown(&self, delay: bool) {
        self.delay.send_replace(delay);
        self.state.update(|state| state.system.delays_shutdown = delay);
    }

    /// `guests` are as libvirt has them just now.
    pub async fn reboot(&self, request: &RebootRequest, guests: &[Instance]) -> Result<()> {
        let (system, is_expecting) = self.state.read(|state| (state.system.clone(), !state.reservations.is_empty()));
        if request.boot_id != system.boot_id {
            return Err(Error::Refused(format!("the host is in boot {}", system.boot_id)));
        }
        if !request.stop_guests && (is_expecting || guests.iter().any(Instance::is_active)) {
            return Err(Error::Refused("a guest is active here, or on its way in".into()));
        }
        self.delay_shutdown(false);
        if !system.shutting_down {
            info!("rebooting");
            connect().await?.reboot(false).await?;
        }
        Ok(())
    }
}
