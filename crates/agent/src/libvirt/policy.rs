//! A guest's own rules for moving, kept in its domain metadata.

use drover_rpc::v1::MovePolicy;
use jiff::SignedDuration;
use roxmltree::Node;

pub const NAMESPACE: &str = "https://c5c3.io/xmlns/drover/policy/1";

pub fn parse(metadata: Node) -> Option<MovePolicy> {
    let element = metadata.children().find(|child| child.tag_name().namespace() == Some(NAMESPACE))?;
    let mut policy = MovePolicy::default();
    for attribute in element.attributes() {
        let (name, value) = (attribute.name(), attribute.value().trim());
        if let Err(expected) = set(&mut policy, name, value) {
            policy.error = format!("its policy has {name}={value:?}, and {expected}");
        }
    }
    if element.children().any(|child| child.is_element()) {
        policy.error = "its policy has child elements, and only attributes are known".into();
    }
    Some(policy)
}

fn set(policy: &mut MovePolicy, name: &str, value: &str) -> Result<(), &'static str> {
    let flag = || match value.to_ascii_lowercase().as_str() {
        "yes" | "true" => Ok(true),
        "no" | "false" => Ok(false),
        _ => Err("that must be yes or no"),
    };
    match name {
        "automaticMoves" => policy.manual_only = !flag()?,
        "postCopy" => policy.post_copy = Some(flag()?),
        "antiAffinityGroup" => policy.anti_affinity_group = value.into(),
        "maxThrottle" => {
            let percent = value.trim_end_matches('%').parse().ok().filter(|percent| *percent < 100);
            policy.max_throttle_percent = Some(percent.ok_or("that must be 0 to 99")?);
        }
        "maxPause" => {
            let millis = value.parse::<SignedDuration>().ok().and_then(|pause| pause.as_millis().try_into().ok());
            policy.max_pause_ms = Some(millis.filter(|millis| *millis > 0).ok_or("that must be a time such as 500ms")?);
        }
        _ => return Err("only automaticMoves, antiAffinityGroup, maxPause, maxThrottle and postCopy are known"),
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn policy(attributes: &str) -> MovePolicy {
        let xml = format!("<metadata><d:policy xmlns:d='{NAMESPACE}' {attributes}/></metadata>");
        parse(roxmltree::Document::parse(&xml).unwrap().root_element()).unwrap()
    }

    #[test]
    fn values_are_read_as_people_type_them() {
        let read = policy("automaticMoves='No' maxThrottle='30%' maxPause=' 1.5s' postCopy='true'");
        assert_eq!(read.error, "");
        assert_eq!((read.manual_only, read.max_throttle_percent, read.max_pause_ms), (true, Some(30), Some(1500)));
        assert_eq!(read.post_copy, Some(true));
    }

    #[test]
    fn a_mistake_is_named_and_not_ignored() {
        assert!(policy("maxPause='500'").error.contains("such as 500ms"));
        assert!(policy("automaticmoves='no'").error.contains("automaticmoves"));
    }
}
