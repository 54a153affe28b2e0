//! Questions that both ends ask of the generated messages.

use sha2::{Digest, Sha256};

use crate::v1::{Blocker, Disk, Footprint, Guest, Image, Instance, InstanceState, MovePolicy, Switch};

impl Image {
    /// Where it is cached. The path is the same on every host, so that a disk which moves finds its base.
    pub fn path(&self) -> String {
        let digest = Sha256::new_with_prefix(&self.url).chain_update([0]).chain_update(&self.sha256).finalize();
        format!("{}/images/{}.img", self.folder, hex::encode(&digest[..16]))
    }
}

impl Disk {
    pub fn base(&self) -> Option<Image> {
        self.image.clone().map(|image| Image { folder: self.folder.clone(), ..image })
    }
}

impl Guest {
    /// As it would be listed, for sums of room.
    pub fn as_instance(&self, is_running: bool) -> Instance {
        let hardware = self.hardware.clone().unwrap_or_default();
        Instance {
            id: self.id.clone(),
            name: self.name.clone(),
            state: if is_running { InstanceState::Running } else { InstanceState::Stopped }.into(),
            footprint: Some(Footprint { memory_bytes: hardware.memory_bytes, ..Footprint::default() }),
            policy: Some(
                MovePolicy { anti_affinity_group: hardware.anti_affinity_group, ..MovePolicy::default() }.into(),
            ),
            owner: self.owner.clone().map(Box::new),
            ..Instance::default()
        }
    }
}

impl Blocker {
    pub fn new(reason: &str, message: impl Into<String>) -> Self {
        Self { reason: reason.into(), message: message.into() }
    }
}

impl Instance {
    /// Whether it has a QEMU process.
    pub fn is_active(&self) -> bool {
        self.state() != InstanceState::Stopped
    }

    pub fn memory_bytes(&self) -> u64 {
        self.footprint.as_ref().map_or(0, |footprint| footprint.memory_bytes)
    }

    pub fn anti_affinity_group(&self) -> Option<&str> {
        self.policy.as_deref().map(|policy| policy.anti_affinity_group.as_str()).filter(|group| !group.is_empty())
    }
}

impl Switch {
    /// Why a guest on `bridge` would have no network here, if it would not.
    pub fn fault(&self, bridge: &str) -> Option<Blocker> {
        let fault = |reason, message: String| Some(Blocker::new(reason, message));
        if !self.ovsdb_error.is_empty() {
            return fault("OVSDBDisconnected", format!("OVSDB is unreachable: {}", self.ovsdb_error));
        }
        match self.bridges.iter().find(|found| found.name == bridge) {
            None => return fault("BridgeMissing", format!("there is no Open vSwitch bridge {bridge}")),
            Some(found) if found.flows.is_none() => {
                return fault("BridgeDown", format!("bridge {bridge} does not answer; is ovs-vswitchd running?"));
            }
            Some(_) => {}
        }
        if self.ovn_controller.as_ref().is_some_and(|ovn| ovn.bridge == bridge && !ovn.connected) {
            return fault(
                "OVNControllerDisconnected",
                "ovn-controller is not connected to the southbound database".into(),
            );
        }
        let dead = self.bonds.iter().find(|bond| bond.enabled_members == 0)?;
        fault("BondDown", format!("bond {} has no enabled member", dead.name))
    }
}
