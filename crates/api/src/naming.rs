//! Labels, annotations and generated names.

use sha2::{Digest, Sha256};

/// The label that asks for a Hypervisor for a Node, with any value.
pub const HYPERVISOR_LABEL: &str = "node-role.kubernetes.io/hypervisor";
/// Guests move only between Hypervisors that agree on this label.
pub const POOL_LABEL: &str = "kvm.c5c3.io/pool";
/// On a Node: the address that memory and disks should be sent to.
pub const MIGRATION_ADDRESS_ANNOTATION: &str = "kvm.c5c3.io/migration-address";
/// Marks the objects that Drover created, which are the only ones that it deletes.
pub const MANAGED_BY_LABEL: &str = "app.kubernetes.io/managed-by";
pub const MANAGED_BY: &str = "drover";

/// Leaves room under the 63 characters of a label for a suffix.
const STEM_LENGTH: usize = 48;

/// Turns any text, such as a libvirt domain's name, into the start of an object's name.
pub fn stem(text: &str) -> String {
    let words: Vec<_> = text.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect();
    let mut stem = words.join("-").to_ascii_lowercase();
    stem.truncate(STEM_LENGTH);
    match stem.trim_end_matches('-') {
        "" => "guest".into(),
        stem => stem.into(),
    }
}

/// Two names for an object that is made of `parts`, each of at most 63 characters.
///
/// The first is the parts joined by hyphens, where that loses nothing. Since `a-b`, `c` and `a`, `b-c` then agree, the
/// second ends in a digest of the parts, and is for whoever finds the first taken.
pub fn joined(parts: &[&str]) -> [String; 2] {
    let (plain, digest) = (parts.join("-"), Sha256::digest(parts.join("\0")));
    let unique = format!("{}-{}", stem(&plain), hex::encode(&digest[..7]));
    let is_label = plain.len() <= 63
        && plain.trim_matches('-') == plain
        && plain.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'));
    [if is_label && !plain.is_empty() { plain } else { unique.clone() }, unique]
}

/// Twelve characters that tell one value from another.
pub fn digest(value: &serde_json::Value) -> String {
    hex::encode(&Sha256::digest(value.to_string())[..6])
}

/// A list for a message, cut short.
pub fn some_of(names: &[String]) -> String {
    const NAMED: usize = 5;
    match names.split_at_checked(NAMED) {
        Some((first, rest @ [_, ..])) => format!("{} and {} more", first.join(", "), rest.len()),
        _ => names.join(", "),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_stem_stays_readable() {
        assert_eq!(stem("Web_01 (prod)"), "web-01-prod");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn different_parts_get_different_names(a in prop::array::uniform2("[aA.-]{1,3}|a{60,70}"), b in prop::array::uniform2("[aA.-]{1,3}|a{60,70}")) {
            let [first, second] = [&a, &b].map(|parts| joined(&[&parts[0], &parts[1]]));
            prop_assert_eq!(first[1] == second[1], a == b);
            prop_assert!(first.iter().all(|name| name.len() <= 63 && !name.contains(['A', '.']) && name.trim_matches('-') == name));
        }

        #[test]
        fn any_text_gives_a_dns_label(text in ".{0,200}") {
            let stem = stem(&text);
            prop_assert!((1..=STEM_LENGTH).contains(&stem.len()));
            prop_assert!(stem.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit() || b == b'-'));
            prop_assert!(!stem.starts_with('-') && !stem.ends_with('-'));
        }
    }
}
