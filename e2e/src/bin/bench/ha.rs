//! From a host's death to the first evacuation, under the default settings and by the BMC's and Nova's own clocks.

use drover_e2e::nova::Nova;
use drover_e2e::{becomes, sh};
use serde_json::json;

use crate::Row;
use crate::measure::rounded;

const SERVERS: usize = 10;

fn seconds(script: &str) -> f64 {
    sh!("{script}").parse().unwrap()
}

pub fn run() -> Vec<Row> {
    let (nova, rounds) = (Nova::clean(), std::env::var("ROUNDS").map_or(3, |rounds| rounds.parse().unwrap()));
    nova.connect_bmcs();
    let round = |round: usize| {
        let consent = json!({"metadata": {"drover:evacuate": "always"}});
        let ids: Vec<_> = (0..SERVERS).map(|number| nova.boot("hv1", &format!("server{number}"), &consent)).collect();
        let lines = sh!("wc -l <$DROVER_LAB/nova-api.log");
        // The link goes first, so that no connection is closed and only silence tells.
        let died = seconds("ip link set hv1-eth0 down; date +%s.%N; lab kill hv1");
        becomes(&true, || nova.lab.folder.join("hv1/powered-off").exists());
        nova.lab.await_reason("hv/hv1", "GuestsRecovered", "Recovered");
        let recovered = seconds("date +%s.%N");
        assert!(ids.iter().all(|id| nova.migrations(id) == ["done"]));

        let off = seconds("stat --format %.3Y $DROVER_LAB/hv1/powered-off");
        // Nova logs a request when it has answered, with how long that took.
        let began = seconds(&format!(
            r#"tail -n +{lines} $DROVER_LAB/nova-api.log | grep ' drover\] .*"POST /v2.1/servers/.*/action' |
               while read -r day time rest; do echo "$(date +%s.%N --date "$day $time") ${{rest##* }}"; done |
               awk '{{began = $1 - $2; if (NR == 1 || began < first) first = began}} END {{printf "%.3f", first}}'"#
        ));
        nova.bring_back("hv1", "");
        nova.delete_servers();
        vec![
            ("round", (round + 1).into()),
            ("death to power off", rounded(off - died)),
            ("power off to first evacuation", rounded(began - off)),
            ("death to first evacuation", rounded(began - died)),
            ("death to all ten running", rounded(recovered - died)),
        ]
    };
    (0..rounds).map(round).collect()
}
