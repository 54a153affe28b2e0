//! Streams a snapshot to storage. It gets its name only once its own digest has been checked.

use std::sync::Arc;
use std::time::Duration;

use drover_runtime::Problem;
use futures::{Stream, StreamExt};
use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt, WriteMultipart};
use sha2::{Digest, Sha256};
use tokio::task::JoinSet;
use tonic::Status;

use super::storage::failed;
use crate::context::Result;
use crate::etcd::{self, Chunk};

/// Four times what etcd is meant for.
const MAX_BYTES: u64 = 32 << 30;
/// S3's least. Its ten thousand parts then hold 48 GiB.
const PART_BYTES: usize = 5 << 20;
const PARTS_AT_ONCE: usize = 3;
const DIGEST_BYTES: usize = 32;
const SILENCE_LIMIT: Duration = Duration::from_mins(1);

/// Hashing keeps a CPU busy, so it gets a task of its own. The caller's also renews the lease and runs every reconciler.
pub async fn store(
    chunks: impl Stream<Item = Result<Chunk, Status>> + Send + 'static,
    store: Arc<dyn ObjectStore>,
    name: Path,
) -> Result<ObjectMeta> {
    // Dropping the set ends the task.
    let mut task = JoinSet::new();
    task.spawn(async move { upload(chunks, &*store, &name).await });
    task.join_all().await.remove(0)
}

async fn upload(
    chunks: impl Stream<Item = Result<Chunk, Status>>,
    store: &dyn ObjectStore,
    name: &Path,
) -> Result<ObjectMeta> {
    let mut upload = WriteMultipart::new_with_chunk_size(store.put_multipart(name).await.map_err(failed)?, PART_BYTES);
    let size = match copy(chunks, &mut upload).await {
        Ok(size) => upload.finish().await.map(|_| size).map_err(failed)?,
        Err(problem) => return upload.abort().await.map_or(Err(problem.clone()), |()| Err(problem)),
    };
    let stored = store.head(name).await.map_err(failed)?;
    if stored.size != size {
        store.delete(name).await.map_err(failed)?;
        return Err(Problem::new("StorageFailed", format!("The storage has {} bytes of {size}", stored.size)));
    }
    Ok(stored)
}

async fn copy(chunks: impl Stream<Item = Result<Chunk, Status>>, upload: &mut WriteMultipart) -> Result<u64> {
    let (mut chunks, mut hasher, mut size) = (std::pin::pin!(chunks), Sha256::new(), 0);
    // The last bytes so far, which are the digest if no more come.
    let mut tail = Vec::new();
    while let Some(chunk) =
        tokio::time::timeout(SILENCE_LIMIT, chunks.next()).await.map_err(|_| etcd::unavailable("it fell silent"))?
    {
        let blob = chunk.map_err(|status| etcd::failed(&status))?.blob;
        tail.extend_from_slice(&blob);
        hasher.update(tail.drain(..tail.len().saturating_sub(DIGEST_BYTES)));
        upload.wait_for_capacity(PARTS_AT_ONCE).await.map_err(failed)?;
        upload.write(&blob);
        size += blob.len() as u64;
        if size > MAX_BYTES {
            return Err(etcd::unavailable("the snapshot is over 32 GiB"));
        }
    }
    // So that a part which failed is seen here, where the upload is then aborted.
    upload.wait_for_capacity(0).await.map_err(failed)?;
    if size > DIGEST_BYTES as u64 && hasher.finalize()[..] == tail[..] {
        Ok(size)
    } else {
        Err(etcd::unavailable("the snapshot does not match its digest"))
    }
}

#[cfg(test)]
mod tests {
    use object_store::memory::InMemory;

    use super::*;

    #[tokio::test]
    async fn only_a_whole_snapshot_is_stored_however_it_is_cut_up() {
        let whole = [&[7; 100][..], &Sha256::digest([7; 100])].concat();
        for (bytes, is_good) in
            [(&whole[..], true), (&whole[..131], false), (&whole[1..], false), (&Sha256::digest([])[..], false)]
        {
            for length in [1, 33, 100, 500] {
                let (memory, name) = (InMemory::new(), Path::from("a"));
                let chunks =
                    futures::stream::iter(bytes.chunks(length)).map(|blob| Ok(Chunk { blob: blob.to_vec().into() }));
                assert_eq!(
                    (upload(chunks, &memory, &name).await.is_ok(), memory.head(&name).await.is_ok()),
                    (is_good, is_good)
                );
            }
        }
    }

    #[tokio::test]
    async fn the_callers_task_does_none_of_the_work() {
        let caller = tokio::spawn(async {
            let caller = tokio::task::id();
            let chunks = futures::stream::iter([[&[7][..], &Sha256::digest([7])].concat()]).map(move |blob| {
                assert_ne!(tokio::task::id(), caller);
                Ok(Chunk { blob: blob.into() })
            });
            store(chunks, Arc::new(InMemory::new()), Path::from("a")).await
        });
        assert_eq!(caller.await.unwrap().unwrap().size, 33);
    }
}
