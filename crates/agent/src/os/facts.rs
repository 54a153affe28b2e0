//! Facts about the host's OS and hardware.

use std::fs;
use std::path::Path;

use drover_rpc::v1::OperatingSystem;

pub const DMI: &str = "/sys/class/dmi/id";

/// A fact that the host does not offer is left empty.
pub fn read(os_release: &Path, dmi: &Path) -> OperatingSystem {
    let release = fs::read_to_string(os_release).unwrap_or_default();
    let dmi = |name| fs::read_to_string(dmi.join(name)).unwrap_or_default().trim().to_owned();
    OperatingSystem {
        version: first_of(&release, &["IMAGE_VERSION", "GARDENLINUX_VERSION", "VERSION_ID"]),
        pretty_version: first_of(&release, &["PRETTY_NAME"]),
        variant_id: first_of(&release, &["VARIANT_ID", "ID"]),
        kernel_release: rustix::system::uname().release().to_string_lossy().into(),
        hardware_vendor: dmi("sys_vendor"),
        hardware_model: dmi("product_name"),
    }
}

fn first_of(release: &str, keys: &[&str]) -> String {
    let value = |key: &&str| release.lines().find_map(|line| line.trim().strip_prefix(key)?.strip_prefix('='));
    keys.iter().find_map(value).unwrap_or_default().trim_matches(['"', '\'']).into()
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_first_key_that_is_present_wins() {
        let release = "ID_LIKE=x\r\nID='debian'\r\n\r\nVERSION_ID=\"12\"\r\n";
        assert_eq!(super::first_of(release, &["VARIANT_ID", "ID"]), "debian");
        assert_eq!(super::first_of(release, &["IMAGE_VERSION", "VERSION_ID"]), "12");
    }

    #[test]
    fn the_hardware_is_named_if_the_firmware_names_it() {
        let dmi = tempfile::tempdir().unwrap();
        let hardware = || {
            let facts = super::read(&dmi.path().join("os-release"), dmi.path());
            [facts.hardware_vendor, facts.hardware_model]
        };
        assert_eq!(hardware(), ["", ""]);
        std::fs::write(dmi.path().join("sys_vendor"), "Dell Inc.\n").unwrap();
        std::fs::write(dmi.path().join("product_name"), "PowerEdge R750\n").unwrap();
        assert_eq!(hardware(), ["Dell Inc.", "PowerEdge R750"]);
    }
}
