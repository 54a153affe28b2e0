//! The cache of images. Disks are copy-on-write layers over them, so one goes only when no disk needs it.

mod download;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use drover_egress::Egress;
use drover_rpc::v1::{Download, Image};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::task::AbortHandle;
use tracing::{info, warn};

pub use self::download::inspect;
use crate::error::{At, Result, unless_missing};
use crate::journal::Journal;
use crate::preflight::Preflight;
use crate::preflight::files::Users;
use crate::storage::{folder_of, qcow2, set_aside};

const DOWNLOADS_AT_ONCE: usize = 4;
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_mins(10);

#[derive(clap::Args)]
pub struct ImageFlags {
    /// The largest image that is downloaded.
    #[arg(long, default_value = "100Gi", value_name = "SIZE", value_parser = |text: &str| parse_size::parse_size(text))]
    max_image_size: u64,
    #[command(flatten)]
    egress: Egress,
}

pub struct Images {
    host: Preflight,
    flags: ImageFlags,
    /// Each image that this agent has ever been asked for and has not removed.
    known: Journal<PathBuf>,
    /// By path.
    tasks: Mutex<HashMap<String, AbortHandle>>,
    slots: Semaphore,
}

/// Its age says when the image was last wanted, by any host that shares the folder.
fn lease(image: &Path) -> PathBuf {
    image.with_extension("wanted")
}

fn renew(image: &Path) -> Result<()> {
    fs::create_dir_all(folder_of(image))
        .and_then(|()| File::create(lease(image))?.set_modified(SystemTime::now()))
        .at(image)
}

impl Images {
    pub fn start(host: Preflight, flags: ImageFlags, state_dir: &Path, grace: Duration) -> Result<Arc<Self>> {
        let (known, slots) = (Journal::open(state_dir.join("images"))?, Semaphore::new(DOWNLOADS_AT_ONCE));
        let images = Arc::new(Self { host, flags, known, tasks: Mutex::default(), slots });
        let this = images.clone();
        tokio::spawn(async move {
            loop {
                tokio::time::sleep((grace / 4).clamp(FIRST_RETRY / 4, set_aside::PURGE_INTERVAL)).await;
                let images = this.clone();
                // Without libvirt it is not known what is in use.
                _ = this.host.libvirt.read(move |connection| images.collect(connection, grace)).await;
            }
        });
        Ok(images)
    }

    pub fn keep(self: &Arc<Self>, images: Vec<Image>) {
        let wanted: BTreeMap<_, _> = images.into_iter().map(|image| (image.path(), image)).collect();
        let mut tasks = self.tasks.lock();
        tasks.extract_if(|path, _| !wanted.contains_key(path)).for_each(|(_, task)| task.abort());
        self.host.state.update(|state| {
            state.downloads.retain(|path, _| wanted.contains_key(path));
            for (path, image) in wanted {
                state
                    .downloads
                    .entry(path.clone())
                    .or_insert(Download { image: Some(image.clone()), ..Download::default() });
                tasks.entry(path).or_insert_with(|| tokio::spawn(self.clone().obtain(image)).abort_handle());
            }
        });
    }

    fn report(&self, image: &Image, change: impl FnOnce(&mut Download)) {
        self.host.state.update(|state| _ = state.downloads.get_mut(&image.path()).map(change));
    }

    async fn obtain(self: Arc<Self>, image: Image) {
        let mut delay = FIRST_RETRY;
        while let Err(error) = self.fetch(&image).await {
            warn!(path = image.path(), %error, "cannot download an image; will retry");
            self.report(&image, |download| download.error = error.to_string());
            // Wrong contents cost a whole download each time.
            delay = if matches!(error, crate::error::Error::Invalid(_)) { LONGEST_RETRY } else { delay };
            tokio::time::sleep(delay).await;
            delay = (delay * 2).min(set_aside::PURGE_INTERVAL);
        }
        self.report(&image, |download| (download.ready, download.error) = (true, String::new()));
    }

    async fn fetch(self: &Arc<Self>, image: &Image) -> Result<()> {
        let (this, path) = (self.clone(), image.path());
        let register = move || {
            let path = this.host.storage.resolve(path)?;
            let id = uuid::Uuid::new_v5(&uuid::Uuid::NAMESPACE_URL, path.as_os_str().as_encoded_bytes());
            this.known.put(&id.to_string(), &path).and_then(|()| renew(&path)).map(|()| path)
        };
        let path = self.host.libvirt.blocking(register).await?;
        if !path.exists() {
            let _slot = self.slots.acquire().await;
            let progress =
                |received, total| self.report(image, |it| (it.received_bytes, it.total_bytes) = (received, total));
            download::download(&self.flags, image, &path, progress).await?;
        }
        Ok(())
    }

    fn collect(&self, connection: &virt::connect::Connect, grace: Duration) -> Result<()> {
        let wanted: Vec<_> = self.tasks.lock().keys().cloned().collect();
        let wanted: HashSet<_> = wanted.iter().filter_map(|path| self.host.storage.resolve(path).ok()).collect();
        let (wanted, unwanted): (Vec<_>, Vec<_>) =
            self.known.all()?.into_iter().partition(|(_, path)| wanted.contains(path));
        for (_, path) in wanted {
            _ = renew(&path);
        }
        if unwanted.is_empty() {
            return Ok(());
        }
        let users = Users::read(connection, &self.host.storage)?;
        for (id, path) in unwanted {
            let age =
                lease(&path).metadata().and_then(|it| it.modified()).map(|time| time.elapsed().unwrap_or_default());
            if users.other_than("", &path).is_some() {
                _ = renew(&path);
            } else if !age.is_ok_and(|age| age < grace) && !backs_a_disk(&path) {
                for file in download::files(&path).into_iter().chain([lease(&path)]) {
                    unless_missing(fs::remove_file(&file)).at(&file)?;
                }
                _ = fs::remove_dir(folder_of(&path));
                self.known.remove(&id)?;
                info!(path = %path.display(), "removed an unused image");
            }
        }
        Ok(())
    }
}

/// By the disks' own headers, which covers other hosts' guests and disks that are set aside.
fn backs_a_disk(image: &Path) -> bool {
    let folder = folder_of(folder_of(image));
    let Ok(files) = fs::read_dir(folder) else { return folder.exists() };
    let disks = files.flatten().map(|file| file.path()).chain(set_aside::list(folder, "").map(|(_, path)| path));
    let mut bases = disks
        .filter(|disk| disk.extension() == Some("qcow2".as_ref()))
        .filter_map(|disk| qcow2::read(&disk).ok()?.backing_path);
    bases.any(|base| Path::new(&base).file_name() == image.file_name())
}
