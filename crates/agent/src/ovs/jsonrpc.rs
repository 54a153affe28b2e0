//! JSON-RPC 1.0 on a Unix socket, as OVSDB and unixctl speak it: values follow each other with nothing between.

use std::io;
use std::path::Path;

use serde::Deserialize;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

/// A bridge of 2,000 ports takes about 0.5 MiB.
const MAX_MESSAGE_BYTES: usize = 64 << 20;

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Message {
    pub id: Value,
    pub method: Option<String>,
    pub params: Value,
    pub result: Value,
    pub error: Value,
}

pub struct Connection {
    stream: UnixStream,
    frames: Frames,
}

impl Connection {
    pub async fn open(socket: &Path) -> io::Result<Self> {
        Ok(Self { stream: UnixStream::connect(socket).await?, frames: Frames::default() })
    }

    async fn send(&mut self, message: Value) -> io::Result<()> {
        self.stream.write_all(message.to_string().as_bytes()).await
    }

    pub async fn request(&mut self, method: &str, params: Value) -> io::Result<()> {
        self.send(json!({"id": 0, "method": method, "params": params})).await
    }

    /// The next reply or notification. The server's pings are answered on the way. Safe to cancel while it waits.
    pub async fn receive(&mut self) -> io::Result<Message> {
        loop {
            match self.frames.next()? {
                Some(ping) if ping.method.as_deref() == Some("echo") => {
                    self.send(json!({"id": ping.id, "result": ping.params, "error": null})).await?;
                }
                Some(message) if message.error.is_null() => return Ok(message),
                Some(message) => return Err(io::Error::other(message.error.to_string())),
                None if self.stream.read_buf(&mut self.frames.buffer).await? == 0 => {
                    return Err(io::Error::other("the server hung up"));
                }
                None => {}
            }
        }
    }
}

/// Finds where each value ends by looking at every byte once, however the bytes arrive.
#[derive(Default)]
struct Frames {
    buffer: Vec<u8>,
    scanned: usize,
    depth: usize,
    in_string: bool,
    escaped: bool,
}

impl Frames {
    fn next(&mut self) -> io::Result<Option<Message>> {
        while let Some(byte) = self.buffer.get(self.scanned) {
            self.scanned += 1;
            match byte {
                _ if self.escaped => self.escaped = false,
                b'\\' => self.escaped = true,
                b'"' => self.in_string = !self.in_string,
                b'{' if !self.in_string => self.depth += 1,
                b'}' if !self.in_string && self.depth > 1 => self.depth -= 1,
                b'}' if !self.in_string => {
                    let rest = self.buffer.split_off(self.scanned);
                    let frame = std::mem::replace(self, Self { buffer: rest, ..Self::default() }).buffer;
                    return Ok(Some(serde_json::from_slice(&frame)?));
                }
                _ => {}
            }
        }
        if self.buffer.len() > MAX_MESSAGE_BYTES {
            return Err(io::Error::other(format!("a message is over {} MiB", MAX_MESSAGE_BYTES >> 20)));
        }
        self.buffer.reserve(4096);
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn messages_survive_any_split(texts in prop::collection::vec(r#"[{}"\\aé]{0,8}"#, 1..5), chunk in 1_usize..60) {
            let wire: String = texts.iter().map(|text| json!({"result": {"text": text}}).to_string() + "\n").collect();
            let (mut frames, mut received) = (Frames::default(), Vec::new());
            for bytes in wire.as_bytes().chunks(chunk) {
                frames.buffer.extend(bytes);
                while let Some(message) = frames.next().unwrap() {
                    received.push(message.result["text"].as_str().unwrap().to_owned());
                }
            }
            prop_assert_eq!(received, texts);
        }
    }
}
