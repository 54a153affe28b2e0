//! Streams one image to disk, resumes it after a break, and refuses one that names another file.

use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use drover_egress::innermost;
use drover_rpc::v1::Image;
use reqwest::header::{CONTENT_RANGE, ETAG, IF_RANGE, LAST_MODIFIED, RANGE};
use reqwest::{Response, StatusCode, Url};
use tokio::io::{AsyncWriteExt, BufWriter};

use super::ImageFlags;
use crate::error::{At, Error, Result, unless_missing};
use crate::storage::{digest, folder_of, qcow2};

const SILENCE_LIMIT: Duration = Duration::from_secs(30);
const REPORT_INTERVAL: Duration = Duration::from_secs(1);
const LOCK_INTERVAL: Duration = Duration::from_millis(200);
/// Left free, so that a download cannot pause the guests that write to the same file system.
const SPARE_BYTES: u64 = 1 << 30;
const BUFFER_BYTES: usize = 1 << 20;
/// A guest would only show these as an unbootable disk.
const OTHER_FORMATS: [(&[u8], &str); 7] = [
    (b"\x1f\x8b\x08", "gzip"),
    (b"\xfd7zXZ", "xz"),
    (b"\x28\xb5\x2f\xfd", "zstd"),
    (b"KDMV", "VMDK"),
    (b"vhdxfile", "VHDX"),
    (b"<!DOCTYPE", "HTML"),
    (b"<html", "HTML"),
];

/// The image, what has arrived of it, and the server's name for that version.
pub fn files(image: &Path) -> [PathBuf; 3] {
    [image.into(), image.with_extension("partial"), image.with_extension("version")]
}

/// The format, by its contents and never by its name, and the size that a guest sees.
pub fn inspect(path: &Path) -> Result<(&'static str, u64)> {
    let mut start = Vec::new();
    fs::File::open(path).and_then(|file| file.take(16).read_to_end(&mut start)).at(path)?;
    let refuse = |what: &str| Err(Error::Invalid(format!("the image is {what}")));
    if let Some((_, format)) = OTHER_FORMATS.iter().find(|(magic, _)| start.starts_with(magic)) {
        return refuse(&format!("{format}, and must be raw, ISO or qcow2"));
    } else if start.is_empty() {
        return refuse("empty");
    } else if !start.starts_with(b"QFI\xfb") {
        return Ok(("raw", path.metadata().at(path)?.len()));
    }
    match qcow2::read(path) {
        Ok(header) if header.backing_path.is_none() && !header.external_data => Ok(("qcow2", header.capacity)),
        _ => refuse("a qcow2 that is damaged, or that names another file"),
    }
}

async fn request(flags: &ImageFlags, image: &Image, from: u64, version: &str) -> Result<Response> {
    let (egress, failed) = (flags.egress, |error: reqwest::Error| Error::Refused(innermost(&error.without_url())));
    let url: Url = image.url.parse().map_err(|error| Error::Invalid(format!("its URL is wrong: {error}")))?;
    egress.check(&url).map_err(Error::Invalid)?;
    let client =
        egress.client().redirect(egress.redirects()).connect_timeout(SILENCE_LIMIT).read_timeout(SILENCE_LIMIT);
    let is_unprotected = url.scheme() == "https" && image.sha256.is_empty();
    let mut request = client.https_only(is_unprotected).build().map_err(failed)?.get(url);
    // With neither a version nor a checksum, the rest might be of another file.
    if from > 0 && !(version.is_empty() && image.sha256.is_empty()) {
        request = request.header(RANGE, format!("bytes={from}-"));
        if !version.is_empty() {
            request = request.header(IF_RANGE, version);
        }
    }
    request.send().await.map_err(failed)
}

pub async fn download(flags: &ImageFlags, image: &Image, path: &Path, progress: impl Fn(u64, u64)) -> Result<()> {
    let [_, partial, version] = files(path);
    let file = fs::File::options().create(true).append(true).open(&partial).at(&partial)?;
    // Another host may be filling a shared folder.
    while matches!(file.try_lock(), Err(fs::TryLockError::WouldBlock)) {
        progress(file.metadata().at(&partial)?.len(), 0);
        tokio::time::sleep(LOCK_INTERVAL).await;
    }
    if path.exists() {
        return unless_missing(fs::remove_file(&partial)).at(&partial);
    }

    let mut received = file.metadata().at(&partial)?.len();
    let mut response = request(flags, image, received, &fs::read_to_string(&version).unwrap_or_default()).await?;
    let header = |name| response.headers().get(name).and_then(|value| value.to_str().ok());
    match response.status() {
        StatusCode::PARTIAL_CONTENT
            if header(CONTENT_RANGE).is_some_and(|it| it.starts_with(&format!("bytes {received}-"))) => {}
        StatusCode::OK => {
            received = 0;
            file.set_len(0).at(&partial)?;
            let strong = header(ETAG).filter(|tag| !tag.starts_with("W/")).or(header(LAST_MODIFIED));
            fs::write(&version, strong.unwrap_or_default()).at(&version)?;
        }
        status => {
            if matches!(status, StatusCode::PARTIAL_CONTENT | StatusCode::RANGE_NOT_SATISFIABLE) {
                file.set_len(0).at(&partial)?;
            }
            return Err(Error::Refused(format!("the server answered {status}")));
        }
    }

    let total = response.content_length().map_or(0, |rest| received.saturating_add(rest));
    // Other downloads and the guests fill the same file system, so it is measured again and again.
    let room = |received: u64| {
        let free = rustix::fs::statvfs(folder_of(path)).map_or(0, |space| space.f_bavail * space.f_frsize);
        flags.max_image_size.min(received + free.saturating_sub(SPARE_BYTES))
    };
    let (mut limit, mut measured_at) = (room(received), received);
    let mut writer = BufWriter::with_capacity(BUFFER_BYTES, tokio::fs::File::from_std(file));
    let mut reported = Instant::now();
    let outcome = loop {
        if received - measured_at > SPARE_BYTES / 16 {
            (limit, measured_at) = (room(received), received);
        }
        if received.max(total) > limit {
            break Err(Error::Invalid(format!(
                "the image is over {} MiB, by free space or --max-image-size",
                limit >> 20
            )));
        }
        match response.chunk().await {
            Ok(Some(chunk)) => received += writer.write_all(&chunk).await.map(|()| chunk.len() as u64).at(&partial)?,
            end => break end.map(drop).map_err(|error| Error::Refused(innermost(&error.without_url()))),
        }
        if reported.elapsed() > REPORT_INTERVAL {
            reported = Instant::now();
            progress(received, total);
        }
    };
    writer.flush().await.at(&partial)?;
    progress(received, total);

    let (file, path, wanted) = (writer.into_inner().into_std().await, path.to_owned(), image.sha256.clone());
    let finish = move || {
        let verified = outcome.and_then(|()| verify(&partial, &wanted));
        if matches!(verified, Err(Error::Invalid(_))) {
            file.set_len(0).at(&partial)?;
        }
        verified?;
        file.sync_all()
            .and_then(|()| fs::rename(&partial, &path))
            .and_then(|()| fs::File::open(folder_of(&path))?.sync_all())
            .at(&path)?;
        unless_missing(fs::remove_file(&version)).at(&version)
    };
    tokio::task::spawn_blocking(finish).await.map_err(|_| Error::Unavailable("the agent is stopping"))?
}

fn verify(path: &Path, wanted: &str) -> Result<()> {
    if !wanted.is_empty()
        && let found = digest::sha256(path)?
        && found != wanted
    {
        return Err(Error::Invalid(format!("the image's SHA-256 is {found}, not {wanted}")));
    }
    inspect(path).map(drop)
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    #[test]
    fn an_image_that_names_another_file_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let inspect = |options: &[&str]| {
            let create = [&["create", "-q", "-f", "qcow2"], options, &["image", "1M"]].concat();
            assert!(Command::new("qemu-img").args(create).current_dir(&folder).status().unwrap().success());
            super::inspect(&folder.path().join("image")).ok()
        };
        assert_eq!(inspect(&[]), Some(("qcow2", 1 << 20)));
        assert_eq!([inspect(&["-u", "-b", "other", "-F", "raw"]), inspect(&["-o", "data_file=other"])], [None, None]);
    }
}
