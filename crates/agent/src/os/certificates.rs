//! libvirt's and QEMU's certificates. Their usual paths are links through `current`, so one rename changes them all.
//!
//! ```text
//! /etc/pki/qemu/server-key.pem -> .drover/current/server-key.pem
//! /etc/pki/qemu/.drover/current -> DIGEST
//! ```
//!
//! Each has a store inside its own folder, because AppArmor and SELinux let QEMU read no other.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};

use drover_rpc::tls::Identity;
use drover_rpc::v1::{Host, InstallCertificateRequest};
use sha2::{Digest, Sha256};

use super::Os;
use crate::error::{At, Error, Result, unless_missing};
use crate::journal::write_durably;
use crate::libvirt::{Libvirt, admin};
use crate::storage::folder_of;

/// Holds the files that were there before ours.
const ORIGINALS: &str = "original";

/// A path under /etc/pki, and the way from its folder to the store.
type Link = (&'static str, &'static str);

struct Reader {
    store: &'static str,
    ca: Link,
    certificates: [Link; 2],
    keys: [Link; 2],
    /// Whether it runs as a user of its own, which must be able to read the key.
    is_qemu: bool,
}

const READERS: [Reader; 2] = [
    Reader {
        store: "libvirt/.drover",
        ca: ("CA/cacert.pem", "../libvirt/.drover"),
        certificates: [("libvirt/servercert.pem", ".drover"), ("libvirt/clientcert.pem", ".drover")],
        keys: [("libvirt/private/serverkey.pem", "../.drover"), ("libvirt/private/clientkey.pem", "../.drover")],
        is_qemu: false,
    },
    Reader {
        store: "qemu/.drover",
        ca: ("qemu/ca-cert.pem", ".drover"),
        certificates: [("qemu/server-cert.pem", ".drover"), ("qemu/client-cert.pem", ".drover")],
        keys: [("qemu/server-key.pem", ".drover"), ("qemu/client-key.pem", ".drover")],
        is_qemu: true,
    },
];

/// Keeps two calls from pruning each other's files.
static WRITING: parking_lot::Mutex<()> = parking_lot::Mutex::new(());

impl Os {
    /// Returns when the certificate expires.
    pub async fn install_certificate(&self, libvirt: &Libvirt, request: InstallCertificateRequest) -> Result<i64> {
        let host = self.state.read(|state| state.host.clone()).filter(|host| host.libvirt_error.is_empty());
        let Host { libvirt_address, qemu_gid, .. } = host.ok_or(Error::Unavailable("libvirt is not connected"))?;
        let InstallCertificateRequest { ca, certificate, key, replace_foreign } = request;
        let (identity, root) = (Identity { ca, certificate, key }, self.flags.pki_dir.clone());
        let expires = identity
            .verify(drover_rpc::host_of(&libvirt_address))
            .map_err(|error| Error::Invalid(error.to_string()))?;
        let install = move || {
            let _alone = WRITING.lock();
            install(&root, &identity, qemu_gid, replace_foreign, admin::reload_tls)
        };
        match libvirt.blocking(install).await {
            Err(Error::File { path, cause }) if cause.kind() == io::ErrorKind::ReadOnlyFilesystem => {
                let cure = "set the chart's agent.pkiDir, or turn off spec.installCertificate";
                Err(Error::Refused(format!("{} is read-only; {cure}", path.display())))
            }
            installed => installed.map(|()| expires),
        }
    }
}

fn install(
    root: &Path,
    identity: &Identity,
    qemu_gid: u32,
    replace_foreign: bool,
    reload: fn() -> Result<()>,
) -> Result<()> {
    let mut links = READERS.iter().flat_map(|reader| reader.files(identity)).map(|(link, _)| link);
    if !replace_foreign && let Some((path, _)) = links.find(|link| is_foreign(root, *link)) {
        return Err(Error::Refused(format!(
            "/etc/pki/{path} was not installed by Drover; set spec.replaceCertificate"
        )));
    }
    let digest =
        hex::encode(&Sha256::new_with_prefix(&identity.ca).chain_update(&identity.certificate).finalize()[..8]);
    let (mut before, currents) = (Vec::new(), READERS.map(|reader| root.join(reader.store).join("current")));
    for (reader, current) in READERS.iter().zip(&currents) {
        before.push(reader.stage(root, &digest, identity, qemu_gid).and_then(|()| current.read_link()).at(current)?);
    }
    currents.iter().try_for_each(|current| point(current, digest.as_ref()).at(current))?;
    // libvirt has the last word. A host that had no certificate keeps this one, since its daemon may be waiting for it.
    if let Err(error) = reload() {
        let earlier = currents.iter().zip(&before).filter(|(current, before)| folder_of(current).join(before).exists());
        earlier.into_iter().try_for_each(|(current, before)| point(current, before).at(current))?;
        return Err(error);
    }
    let entries = currents.iter().flat_map(|current| fs::read_dir(folder_of(current))).flatten().flatten();
    let mut unused = entries.filter(|entry| ![ORIGINALS, "current", &digest].iter().any(|it| entry.file_name() == *it));
    unused.try_for_each(|old| fs::remove_dir_all(old.path()).at(old.path()))
}

fn name(link: Link) -> &'static str {
    link.0.rsplit('/').next().unwrap_or_default()
}

fn target(link: Link) -> PathBuf {
    Path::new(link.1).join("current").join(name(link))
}

fn is_foreign(root: &Path, link: Link) -> bool {
    let path = root.join(link.0);
    path.symlink_metadata().is_ok() && path.read_link().ok() != Some(target(link))
}

fn point(path: &Path, target: &Path) -> io::Result<()> {
    if path.read_link().is_ok_and(|now| now == target) {
        return Ok(());
    }
    fs::create_dir_all(folder_of(path))?;
    let unnamed = path.with_extension("drover-new");
    unless_missing(fs::remove_file(&unnamed))?;
    symlink(target, &unnamed)?;
    fs::rename(unnamed, path)?;
    File::open(folder_of(path))?.sync_all()
}

impl Reader {
    fn files<'a>(&self, identity: &'a Identity) -> impl Iterator<Item = (Link, &'a String)> {
        let certificates = self.certificates.map(|link| (link, &identity.certificate));
        [(self.ca, &identity.ca)].into_iter().chain(certificates).chain(self.keys.map(|link| (link, &identity.key)))
    }

    fn write(&self, folder: &Path, link: Link, contents: &[u8], qemu_gid: u32) -> io::Result<()> {
        let path = folder.join(name(link));
        fs::create_dir_all(folder)?;
        if !fs::read(&path).is_ok_and(|present| present == contents) {
            write_durably(&path, contents)?;
        }
        let mode = match self.keys.contains(&link) {
            true if self.is_qemu => chown(&path, None, Some(qemu_gid)).map(|()| 0o640)?,
            true => 0o600,
            false => 0o644,
        };
        fs::set_permissions(path, Permissions::from_mode(mode))
    }

    fn stage(&self, root: &Path, digest: &str, identity: &Identity, qemu_gid: u32) -> io::Result<()> {
        let (store, current) = (root.join(self.store), root.join(self.store).join("current"));
        for (link, contents) in self.files(identity) {
            self.write(&store.join(digest), link, contents.as_bytes(), qemu_gid)?;
            if is_foreign(root, link) && root.join(link.0).exists() {
                self.write(&store.join(ORIGINALS), link, &fs::read(root.join(link.0))?, qemu_gid)?;
            }
        }
        // The links first lead to what was there before, so that no reader ever sees a mixture.
        if !current.is_symlink() {
            point(&current, ORIGINALS.as_ref())?;
        }
        self.files(identity).try_for_each(|(link, _)| point(&root.join(link.0), &target(link)))
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    #[test]
    fn another_persons_file_is_replaced_only_on_request_and_is_kept() {
        let folder = tempfile::tempdir().unwrap();
        let (root, gid) = (folder.path(), folder.path().metadata().unwrap().gid());
        let pair = |n: u8| Identity { ca: "ca".into(), certificate: format!("certificate{n}"), key: format!("key{n}") };
        let read = |path: &str| fs::read_to_string(root.join(path)).unwrap();
        fs::create_dir(root.join("qemu")).unwrap();
        fs::write(root.join("qemu/server-key.pem"), "theirs").unwrap();
        assert!(install(root, &pair(1), gid, false, || Ok(())).is_err() && !root.join("libvirt").exists());

        install(root, &pair(1), gid, true, || Ok(())).unwrap();
        install(root, &pair(2), gid, false, || Ok(())).unwrap();
        assert!(install(root, &pair(3), gid, false, || Err(Error::Unavailable("libvirt refuses it"))).is_err());
        assert_eq!(read("qemu/.drover/original/server-key.pem"), "theirs");
        assert_eq!(["CA/cacert.pem", "qemu/client-cert.pem"].map(read), ["ca", "certificate2"]);
        for (key, mode) in [("libvirt/private/serverkey.pem", 0o600), ("qemu/server-key.pem", 0o640)] {
            assert_eq!((read(key), root.join(key).metadata().unwrap().mode() & 0o777), ("key2".into(), mode));
        }
        assert_eq!(fs::read_dir(root.join("libvirt/.drover")).unwrap().count(), 3, "the first key is gone");
    }
}
