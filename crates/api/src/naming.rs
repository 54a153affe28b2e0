//! Labels, annotations and generated names.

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
        fn any_text_gives_a_dns_label(text in ".{0,200}") {
            let stem = stem(&text);
            prop_assert!((1..=STEM_LENGTH).contains(&stem.len()));
            prop_assert!(stem.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit() || b == b'-'));
            prop_assert!(!stem.starts_with('-') && !stem.ends_with('-'));
        }
    }
}
