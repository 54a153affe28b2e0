//! A Kraken manifest's text, and its `{{ variables }}`.
//!
//! Each variable is swapped for a token before the YAML is parsed, and filled in after. So one may stand anywhere,
//! with or without quotes, and its value stays text whatever is in it.

use std::collections::BTreeMap;

use drover_api::machines::application::ApplicationSpec;
use drover_api::machines::kraken::{self, Problem};
use serde_json::Value;

/// A character for private use, which YAML takes as a letter.
const MARK: char = '\u{f8f0}';

pub type Variables = BTreeMap<String, String>;

/// Returns the text with tokens, and what each stands for as it was written.
fn tokenise(text: &str) -> (String, Vec<&str>) {
    let (mut marked, mut uses, mut rest) = (String::new(), Vec::new(), text);
    while let Some((before, inside)) = rest.split_once("{{") {
        let length =
            inside.find(|letter: char| !letter.is_ascii_alphanumeric() && !"_-. ".contains(letter)).unwrap_or(0);
        marked.push_str(before);
        if inside[length..].starts_with("}}") && !inside[..length].trim().is_empty() {
            marked.extend([MARK.to_string(), uses.len().to_string(), MARK.to_string()]);
            uses.push(&inside[..length]);
            rest = &inside[length + 2..];
        } else {
            marked.push_str("{{");
            rest = inside;
        }
    }
    (marked + rest, uses)
}

struct Filler<'a> {
    uses: Vec<&'a str>,
    variables: &'a Variables,
    problems: Vec<Problem>,
}

impl Filler<'_> {
    fn fill(&mut self, value: &mut Value, place: &str) {
        match value {
            Value::String(text) => *text = text.split(MARK).enumerate().map(|part| self.part(part, place)).collect(),
            Value::Array(items) => {
                items.iter_mut().enumerate().for_each(|(index, item)| self.fill(item, &format!("{place}[{index}]")));
            }
            Value::Object(fields) => {
                fields
                    .iter_mut()
                    .for_each(|(key, field)| self.fill(field, format!("{place}.{key}").trim_start_matches('.')));
            }
            _ => {}
        }
    }

    fn part(&mut self, (index, part): (usize, &str), place: &str) -> String {
        let Some(written) = part.parse().ok().filter(|_| index % 2 == 1).and_then(|it: usize| self.uses.get(it)) else {
            return part.into();
        };
        self.variables.get(written.trim()).cloned().unwrap_or_else(|| {
            // cloud-init has its own templates, with the same braces.
            if !place.ends_with(".user_data") {
                let message = format!("the variable {0} has no value; add --set {0}=VALUE", written.trim());
                self.problems.push(Problem { place: place.into(), message });
            }
            format!("{{{{{written}}}}}")
        })
    }
}

/// Returns the manifest with its variables filled in, and those that have no value.
pub fn expand(text: &str, variables: &Variables) -> Result<(Value, Vec<Problem>), Problem> {
    let unreadable = |message: String| Problem { place: "the file".into(), message };
    if text.contains(MARK) {
        return Err(unreadable(format!("it holds the character {MARK:?}")));
    }
    let (marked, uses) = tokenise(text);
    let options =
        serde_saphyr::options! { strict_booleans: true, leading_zero_numbers_as_strings: true, with_snippet: false };
    let mut value =
        serde_saphyr::from_str_with_options(&marked, options).map_err(|error| unreadable(error.to_string()))?;
    let mut filler = Filler { uses, variables, problems: Vec::new() };
    filler.fill(&mut value, "");
    if value.is_object() { Ok((value, filler.problems)) } else { Err(unreadable("it is not a YAML map".into())) }
}

pub fn read(text: &str, variables: &Variables) -> Result<(String, ApplicationSpec), Vec<Problem>> {
    let (value, mut problems) = expand(text, variables).map_err(|problem| vec![problem])?;
    match kraken::read(&value) {
        Ok(read) if problems.is_empty() => return Ok(read),
        Ok(_) => {}
        Err(mut more) => {
            more.retain(|it| !problems.iter().any(|known| known.place == it.place));
            problems.extend(more);
        }
    }
    Err(problems)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_value_stays_text_and_cloud_inits_own_variables_are_left() {
        let text = "a: {{ x }}\nb: \"1-{{x}}\" # {{ unused }}\nc: {user_data: '{{ v1.region }} {{ a | b }} {{ x }}'}\nd: '{{ y }}'";
        let (value, problems) = expand(text, &[("x".into(), "\"\ne: {{ x }}".into())].into()).unwrap();
        assert_eq!([&value["a"], &value["e"]], [&json!("\"\ne: {{ x }}"), &Value::Null]);
        assert_eq!(value["c"]["user_data"], "{{ v1.region }} {{ a | b }} \"\ne: {{ x }}");
        assert_eq!(problems.iter().map(|problem| &problem.place).collect::<Vec<_>>(), ["d"]);
    }
}
