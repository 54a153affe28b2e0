//! Other products' policies for a drain, replayed with virsh. None of their code runs here.

use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use drover_e2e::{attempt, sh};

/// libvirt's default pause is Drover's too, 300 ms.
const FLAGS: &str = "--live --p2p --tls --persistent --undefinesource --auto-converge";
pub const CUT_OFF: Duration = Duration::from_secs(150);

#[derive(Clone, Copy)]
pub struct Policy {
    pub name: &'static str,
    pub at_once: usize,
    /// It learns that a move is over only at its next look.
    pub poll: Option<Duration>,
}

pub const POLICIES: [Policy; 4] = [
    Policy { name: "virsh, 1 at a time", at_once: 1, poll: None },
    Policy { name: "virsh, 2 at a time", at_once: 2, poll: None },
    Policy { name: "virsh, 4 at a time", at_once: 4, poll: None },
    Policy { name: "virsh, 1 at a time, 10 s poll", at_once: 1, poll: Some(Duration::from_secs(10)) },
];

impl Policy {
    /// Moves each guest from one host to another, in order. Returns whether all arrived before the cut-off.
    pub fn replay(&self, moves: Vec<(&str, &str, &str)>) -> bool {
        let (queue, start) = (Mutex::new(moves.into_iter()), Instant::now());
        let work = || {
            std::iter::from_fn(|| queue.lock().unwrap().next()).all(|(guest, from, to)| {
                let (began, seconds_left) = (Instant::now(), CUT_OFF.saturating_sub(start.elapsed()).as_secs().max(1));
                // virsh aborts its job when it is interrupted.
                let migrate = format!("virsh -c {from} migrate {guest} qemu+tls://{to}/system {FLAGS}");
                let outcome = attempt!("timeout --signal INT {seconds_left} {migrate}");
                assert!(matches!(outcome.code, 0 | 124), "{outcome:?}");
                if let Some(poll) = self.poll {
                    thread::sleep(
                        poll.mul_f64(began.elapsed().div_duration_f64(poll).ceil()).saturating_sub(began.elapsed()),
                    );
                }
                outcome.code == 0
            })
        };
        thread::scope(|scope| {
            let workers: Vec<_> = (0..self.at_once).map(|_| scope.spawn(work)).collect();
            workers.into_iter().map(|worker| worker.join().unwrap()).fold(true, |all, done| all & done)
        })
    }
}

/// Each move's pause and time throttled in seconds, from libvirt's job statistics as the agent on hv1 kept them.
pub fn pauses_and_throttling() -> Vec<(f64, f64)> {
    let list = "grpcurl -plaintext unix://$DROVER_LAB/hv1/run/drover/agent.sock drover.v1.AgentService/ListMigrations";
    let figures = "[if .completed then .stats.downtimeMs else 0 end, .throttledMs] | map(. // 0 | tonumber / 1000)";
    serde_json::from_str(&sh!("{list} | jq '.departures | map({figures})'")).unwrap()
}
