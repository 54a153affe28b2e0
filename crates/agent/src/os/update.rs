//! Installs a version as a transient unit of the host's. The unit outlives the agent, and keeps its result.

use drover_rpc::v1::{InstallUpdateRequest, Update};
use futures::StreamExt;
use tracing::info;
use zbus::proxy::CacheProperties;
use zbus::{OwnedObjectPath, Variant};

use super::{Os, system_bus};
use crate::error::{Error, Result};
use crate::journal::validate_id;

/// So that a download which hangs counts as a failed attempt.
const TIME_LIMIT_MICROSECONDS: u64 = 3_600_000_000;

type Properties<'a> = &'a [(&'a str, Variant<'a>)];

#[zbus::proxy(
    interface = "org.freedesktop.systemd1.Manager",
    default_service = "org.freedesktop.systemd1",
    default_path = "/org/freedesktop/systemd1"
)]
trait Systemd {
    fn subscribe(&self) -> zbus::Result<()>;
    fn get_unit(&self, name: &str) -> zbus::Result<OwnedObjectPath>;
    fn start_transient_unit(
        &self,
        name: &str,
        mode: &str,
        properties: Properties<'_>,
        others: &[(&str, Properties<'_>)],
    ) -> zbus::Result<OwnedObjectPath>;
    #[zbus(signal)]
    fn job_removed(&self, id: u32, job: OwnedObjectPath, unit: &str, result: &str) -> zbus::Result<()>;
}

#[zbus::proxy(interface = "org.freedesktop.systemd1.Service", default_service = "org.freedesktop.systemd1")]
trait Service {
    #[zbus(property)]
    fn result(&self) -> zbus::Result<String>;
    #[zbus(property)]
    fn exec_main_status(&self) -> zbus::Result<i32>;
    #[zbus(property)]
    fn exec_main_exit_timestamp(&self) -> zbus::Result<u64>;
}

/// systemd expands `$` and `%` in arguments, and a leading hyphen would be an option.
fn is_version(text: &str) -> bool {
    text.starts_with(|first: char| first.is_ascii_alphanumeric())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._+~^-".contains(&byte))
}

impl Os {
    pub async fn install_update(&self, InstallUpdateRequest { id, version }: InstallUpdateRequest) -> Result<()> {
        validate_id(&id)?;
        if !is_version(&version) {
            return Err(Error::Invalid(format!("{version:?} is not a version")));
        }
        if self.state.read(|state| state.system.update.as_ref().is_some_and(|update| update.id == id)) {
            return Ok(());
        }
        let alone = self.installing.clone().try_lock_owned();
        let alone = alone.map_err(|_| Error::Unavailable("another version is being installed"))?;
        let (unit, program) = (format!("drover-update-{id}.service"), &*self.flags.update_program);
        let systemd = SystemdProxy::new(&system_bus().await?).await?;
        systemd.subscribe().await?;
        let jobs = systemd.receive_job_removed().await?;
        let properties = [
            ("Description", format!("Install version {version} for Drover").into()),
            ("Type", "oneshot".into()),
            ("RemainAfterExit", true.into()),
            ("TimeoutStartUSec", TIME_LIMIT_MICROSECONDS.into()),
            ("ExecStart", vec![(program, vec![program, "update", &version], false)].into()),
        ];
        match systemd.start_transient_unit(&unit, "fail", &properties, &[]).await {
            Err(zbus::Error::MethodError(name, ..)) if name.ends_with("UnitExists") => {}
            started => started.map(|_| info!(version, unit, "installing"))?,
        }

        let state = self.state.clone();
        state.update(|state| state.system.update = Some(Update { id: id.clone(), ..Update::default() }));
        tokio::spawn(async move {
            // If the bus fails, the caller asks again and so finds the unit again.
            let ended = outcome(&systemd, &unit, jobs).await.ok().map(|error| Update { id, ended: true, error });
            drop(alone);
            state.update(|state| state.system.update = ended);
        });
        Ok(())
    }
}

/// Waits for the unit, and returns why it failed or else nothing.
async fn outcome(systemd: &SystemdProxy<'_>, unit: &str, mut jobs: JobRemovedStream) -> Result<String> {
    let service = ServiceProxy::builder(systemd.inner().connection()).path(systemd.get_unit(unit).await?);
    let service = service.cache_properties(CacheProperties::No).build().await?;
    loop {
        let has_exited = service.exec_main_exit_timestamp().await? != 0;
        let (result, status) = (service.result().await?, service.exec_main_status().await?);
        if result != "success" {
            return Ok(format!("it ended with {result} {status}; on the host, see: journalctl --unit {unit}"));
        } else if has_exited {
            return Ok(if status == 0 { String::new() } else { format!("{unit} was stopped") });
        }
        jobs.next().await.ok_or(Error::Unavailable("the system bus closed the connection"))?;
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_version_cannot_become_an_option_or_be_expanded() {
        assert!(super::is_version("1877.3~rc1"));
        assert!(!["", "--root=/x", "1 2", "$HOME", "1%n"].into_iter().any(super::is_version));
    }
}
