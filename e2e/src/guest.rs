//! The lab's self-checking guests. Everything that is said of one comes from virsh or from its serial port.

use std::fs;
use std::thread;

use crate::lab::{HOSTS, Lab};
use crate::sh;
use crate::shell::{becomes, command, until};

#[derive(Clone)]
#[must_use]
pub struct Guest {
    pub name: String,
    pub mib: u32,
    pub dirty_mib: u32,
    options: Vec<(&'static str, String)>,
}

impl Guest {
    /// Small, and quick to check all of its memory.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), mib: 4, dirty_mib: 2, options: Vec::new() }
    }

    pub fn several(count: usize) -> Vec<Self> {
        (1..=count).map(|number| Self::new(format!("guest{number}"))).collect()
    }

    pub fn sized(self, mib: u32, dirty_mib: u32) -> Self {
        Self { mib, dirty_mib, ..self }
    }

    /// One of the variables in `hack/lab.d/guest.sh`.
    pub fn with(mut self, option: &'static str, value: impl Into<String>) -> Self {
        self.options.push((option, value.into()));
        self
    }

    pub fn with_policy(self, attributes: &str) -> Self {
        let policy = format!("<d:policy xmlns:d='https://c5c3.io/xmlns/drover/policy/1' {attributes}/>");
        self.with("DOMAIN", format!("<metadata>{policy}</metadata>"))
    }

    /// Returns once it has filled its memory, unless it is left stopped.
    pub fn boot(&self, host: &str) {
        let Self { name, mib, dirty_mib, .. } = self;
        let booted = command(&format!("lab guest {host} {name} {mib} {dirty_mib}")).envs(self.options.clone()).output();
        assert!(
            booted.as_ref().unwrap().status.success(),
            "{name}: {}",
            String::from_utf8_lossy(&booted.unwrap().stderr)
        );
        if !self.options.iter().any(|(option, _)| *option == "START") {
            until("a guest's first second", || self.uptime() > 0);
        }
    }

    /// The hosts whose libvirt knows a domain of its name.
    pub fn hosts(&self) -> Vec<&'static str> {
        HOSTS.into_iter().filter(|host| Lab::running().domains(host).contains(&self.name)).collect()
    }

    #[track_caller]
    pub fn host(&self) -> &'static str {
        let hosts = self.hosts();
        assert!(hosts.len() == 1, "{} is on {hosts:?}", self.name);
        hosts[0]
    }

    /// A line of `virsh dominfo`, such as `State`.
    pub fn info(&self, field: &str) -> String {
        sh!("virsh -c {} dominfo {} | sed -n 's/^{field}: *//p'", self.host(), self.name)
    }

    /// The seconds that it has counted. Fails if it has rebooted, run twice or found a page damaged.
    #[track_caller]
    pub fn uptime(&self) -> u32 {
        let serial = Lab::running().folder.join(format!("shared/{}.serial", self.name));
        let log = fs::read_to_string(serial).unwrap_or_default();
        assert!(!log.contains('!'), "{} found its memory damaged", self.name);
        let lines = log.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        lines.fold(0, |before, line| {
            assert_eq!(line, format!("{:08x}\n", before + 1), "{} lost count", self.name);
            before + 1
        })
    }
}

pub fn boot_all(host: &str, guests: &[Guest]) {
    thread::scope(|scope| guests.iter().for_each(|guest| _ = scope.spawn(|| guest.boot(host))));
}

/// Asserts that each guest exists exactly once, and waits for it to go over all of its memory again.
pub fn assert_unharmed(guests: &[Guest]) {
    let uuids = sh!("for host in {}; do virsh -c $host list --all --uuid; done | grep . | sort", HOSTS.join(" "));
    assert!(uuids.lines().is_sorted_by(|a, b| a != b), "a UUID exists twice:\n{uuids}");
    let swept_at = |guest: &Guest| guest.uptime() + guest.mib.div_ceil(guest.dirty_mib) + 1;
    for (guest, swept_at) in guests.iter().zip(guests.iter().map(swept_at).collect::<Vec<_>>()) {
        assert_eq!(guest.info("State"), "running", "{}", guest.name);
        becomes(&swept_at, || guest.uptime().min(swept_at));
    }
}
