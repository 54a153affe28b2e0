//! The control sockets that `ovs-appctl` uses.

use std::io;
use std::path::Path;

use serde_json::json;

use super::jsonrpc::Connection;

pub async fn call(run_dir: &Path, daemon: &str, command: &str, arguments: &[&str]) -> io::Result<String> {
    let pid = tokio::fs::read_to_string(run_dir.join(format!("{daemon}.pid"))).await?;
    let pid: u32 = pid.trim().parse().map_err(io::Error::other)?;
    let mut connection = Connection::open(&run_dir.join(format!("{daemon}.{pid}.ctl"))).await?;
    connection.request(command, json!(arguments)).await?;
    Ok(serde_json::from_value(connection.receive().await?.result)?)
}

/// Counts lines such as `member eth1: enabled` in the output of `bond/show`. Before 2.15 they began with `slave`.
pub fn enabled_members(report: &str) -> u32 {
    let is_member = |line: &&str| line.starts_with("member ") || line.starts_with("slave ");
    report.lines().filter(is_member).filter(|line| line.ends_with(": enabled")).count() as u32
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_enabled_members_count() {
        let report = "lb_output action: enabled\nmember eth1: disabled\n  may_enable: false\n\nmember eth2: enabled\n  active member\n";
        assert_eq!(super::enabled_members(report), 1);
    }
}
