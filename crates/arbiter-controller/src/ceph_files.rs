//! Cuts Ceph's keyring and configuration down to what a remote monitor should see.

use std::collections::BTreeMap;

/// Options that begin so describe the data site, or are ours to set.
const LOCAL_PREFIXES: [&str; 8] =
    ["public_", "cluster_", "mon_host", "mon_addr", "mon_initial_members", "fsid", "crush_location", "rgw_"];
const SECRET_WORDS: [&str; 5] = ["key", "keyring", "password", "secret", "token"];

/// Each section, option and value. Ceph takes spaces, hyphens and underscores in an option's name to be the same.
fn entries(file: &str) -> Vec<(String, String, String)> {
    let file = file.trim_start_matches('\u{feff}').replace('\r', "").replace("\\\n", "");
    let mut section = "global";
    let mut entries = Vec::new();
    for line in file.lines().map(str::trim).filter(|line| !line.starts_with(['#', ';'])) {
        if let Some((name, _)) = line.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            section = name.trim();
        } else if let Some((option, value)) = line.split_once('=') {
            let words: Vec<_> = option.split([' ', '\t', '-', '_']).filter(|word| !word.is_empty()).collect();
            entries.push((section.into(), words.join("_"), value.trim().into()));
        }
    }
    entries
}

/// Rook's keyring also holds the key of `client.admin`.
pub fn monitor_keyring(keyring: &str) -> Option<String> {
    let (.., key) = entries(keyring).into_iter().find(|(section, option, _)| section == "mon." && option == "key")?;
    Some(format!("[mon.]\nkey = {key}\ncaps mon = \"allow *\"\n"))
}

/// The lines of Rook's overrides that apply to the monitor `id`, in a form that ignores comments and order.
pub fn monitor_options(overrides: &str, id: &str) -> String {
    let entries = entries(overrides);
    let sections = ["global", "mon", &format!("mon.{id}")];
    let by_precedence =
        sections.iter().flat_map(|wanted| entries.iter().filter(move |(section, ..)| section == wanted));
    let options: BTreeMap<_, _> = by_precedence.map(|(_, option, value)| (option, value)).collect();
    let stays = |option: &str| {
        LOCAL_PREFIXES.iter().any(|prefix| option.starts_with(prefix))
            || option.split('_').any(|word| SECRET_WORDS.contains(&word))
    };
    options
        .iter()
        .filter(|(option, _)| !stays(option))
        .flat_map(|(option, value)| [option, " = ", value, "\n"])
        .collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn only_the_monitors_key_is_kept() {
        let keyring = "\n[client.admin]\n\tkey = ADMIN==\n[mon.]\n\tkey = MON==\n\tcaps mon = \"allow *\"\n";
        assert_eq!(monitor_keyring(keyring).unwrap(), "[mon.]\nkey = MON==\ncaps mon = \"allow *\"\n");
        assert_eq!(monitor_keyring("[client.admin]\nkey = ADMIN=="), None);
    }

    #[test]
    fn the_most_specific_section_wins_and_secrets_stay_home() {
        let overrides = "\u{feff}[mon.x]\r\nmon-lease = 9\r\n[global]\r\nmon lease = 7\r\n# debug_ms = 1\r\n\
                         public network = 10.0.0.0/8\r\nrgw_keystone_admin_user = a\r\nsome password = b\r\n\
                         [osd]\r\nosd_max_backfills = 2\r\n[mon] ; all\r\ndebug_mon = \\\r\n5\r\n";
        assert_eq!(monitor_options(overrides, "x"), "debug_mon = 5\nmon_lease = 9\n");
        assert_eq!(monitor_options(overrides, "y"), "debug_mon = 5\nmon_lease = 7\n");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn nothing_of_another_section_is_kept(ours in "[a-c =#;\n_-]{0,60}", theirs in "[x-z =#;\n_-]{0,60}") {
            let options = monitor_options(&format!("[mon]\n{ours}\n[client.rgw]\n{theirs}"), "a");
            prop_assert!(!options.contains(['x', 'y', 'z']));
        }
    }
}
