//! The one call that we make on libvirt's admin socket. Its client library crashes in a process that also has libvirt's.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use crate::error::{At, Result};

const PROGRAM: u32 = 0x0690_0690;
const CONNECT_OPEN: u32 = 1;
const SERVER_UPDATE_TLS_FILES: u32 = 18;
/// Length, program, version, procedure, type, serial and status.
const HEADER_BYTES: usize = 28;
const MAX_REPLY_BYTES: usize = 64 << 10;
const TIMEOUT: Duration = Duration::from_secs(20);

/// Has the daemon that listens for TLS read its certificate again. Open connections and guests are not touched.
pub fn reload_tls() -> Result<()> {
    let daemon = if Path::new("/run/libvirt/virtqemud-sock").exists() { "virtproxyd" } else { "libvirtd" };
    let socket = format!("/run/libvirt/{}-admin-sock", daemon.replace("libvirtd", "libvirt"));
    let reload = || {
        let mut stream = UnixStream::connect(&socket)?;
        stream.set_read_timeout(Some(TIMEOUT))?;
        call(&mut stream, CONNECT_OPEN, &[0; 4])?;
        // The server's name in XDR, and no flags.
        let mut arguments = [&(daemon.len() as u32).to_be_bytes(), daemon.as_bytes()].concat();
        arguments.resize(arguments.len().next_multiple_of(4) + 4, 0);
        call(&mut stream, SERVER_UPDATE_TLS_FILES, &arguments)
    };
    // A daemon that does not listen yet will read the files when it does.
    reload().or_else(|error| if error.to_string().contains("no tls service") { Ok(()) } else { Err(error) }).at(&socket)
}

fn call(stream: &mut UnixStream, procedure: u32, arguments: &[u8]) -> io::Result<()> {
    let header = [(HEADER_BYTES + arguments.len()) as u32, PROGRAM, 1, procedure, 0, procedure, 0];
    stream.write_all(&[header.map(u32::to_be_bytes).as_flattened(), arguments].concat())?;
    let word =
        |bytes: &[u8], index: usize| bytes.as_chunks().0.get(index).map_or(0, |it| u32::from_be_bytes(*it) as usize);
    let mut header = [0; HEADER_BYTES];
    stream.read_exact(&mut header)?;
    let mut body = vec![0; word(&header, 0).saturating_sub(HEADER_BYTES).min(MAX_REPLY_BYTES)];
    stream.read_exact(&mut body)?;
    if word(&header, 6) == 0 {
        return Ok(());
    }
    // An error is a code, a domain, a flag for the message, and the message with its length.
    Err(io::Error::other(String::from_utf8_lossy(body.get(16..16 + word(&body, 3)).unwrap_or_default())))
}
