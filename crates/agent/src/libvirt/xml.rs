//! Short ways to read libvirt's XML.

use std::collections::BTreeSet;

use roxmltree::Node;

/// libvirt's own limit on CPU and node numbers.
const MAX_SET_MEMBER: u32 = 16_384;

pub trait Element<'a>: Copy {
    /// The child elements of that name.
    fn all(self, name: &'static str) -> impl Iterator<Item = Self>;
    /// The first element at a path such as `os/type`.
    fn at(self, path: &'static str) -> Option<Self>;
    /// The text at a path, or empty.
    fn text_at(self, path: &'static str) -> &'a str;
    fn attribute_at(self, path: &'static str, attribute: &str) -> Option<&'a str>;
}

impl<'a> Element<'a> for Node<'a, 'a> {
    fn all(self, name: &'static str) -> impl Iterator<Item = Self> {
        self.children().filter(move |child| child.has_tag_name(name))
    }

    fn at(self, path: &'static str) -> Option<Self> {
        path.split('/').try_fold(self, |node, name| node.all(name).next())
    }

    fn text_at(self, path: &'static str) -> &'a str {
        self.at(path).and_then(|node| node.text()).unwrap_or_default().trim()
    }

    fn attribute_at(self, path: &'static str, attribute: &str) -> Option<&'a str> {
        self.at(path)?.attribute(attribute)
    }
}

/// libvirt writes every memory size in KiB.
pub fn kib(text: Option<&str>) -> u64 {
    text.and_then(|text| text.trim().parse::<u64>().ok()).unwrap_or(0).saturating_mul(1024)
}

/// Reads a set such as `0-3,^2,8`.
pub fn number_set(text: &str) -> BTreeSet<u32> {
    let mut set = BTreeSet::new();
    for part in text.split(',').map(str::trim) {
        let number = |text: &str| text.parse().ok().filter(|number| *number < MAX_SET_MEMBER);
        if let Some(excluded) = part.strip_prefix('^').and_then(number) {
            set.remove(&excluded);
        } else {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            set.extend(number(first).zip(number(last)).into_iter().flat_map(|(first, last)| first..=last));
        }
    }
    set
}

/// The model and features in `cpu`, as an element that can be compared with another host. Empty without a model.
pub fn comparable_cpu(cpu: Node) -> String {
    if !cpu.children().any(|child| child.has_tag_name("model")) {
        return String::new();
    }
    let parts = cpu.children().filter(|child| ["model", "vendor", "feature"].contains(&child.tag_name().name()));
    let parts: String = parts.map(|part| &cpu.document().input_text()[part.range()]).collect();
    format!("<cpu mode='custom' match='exact'>{parts}</cpu>")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_set_has_ranges_and_exceptions() {
        assert_eq!(number_set("0-3,^2, 8"), [0, 1, 3, 8].into());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_set_stays_bounded(text in "[0-9,^-]{0,40}") {
            prop_assert!(number_set(&text).iter().all(|number| *number < MAX_SET_MEMBER));
        }
    }
}
