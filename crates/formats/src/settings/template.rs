//! Patterns such as `{device}.{channel}`, which split a tag or a path into named parts.

use regex_lite::{Regex, escape};

use undrift_core::error::{Error, Result};

#[derive(Clone)]
pub struct Template(Regex);

impl Template {
    pub fn for_tags(pattern: &str) -> Result<Self> {
        let template = Self::new(pattern, "input.tag_pattern", "^", ".")?;
        if template.names().any(|name| !["device", "channel"].contains(&name)) || !template.has("channel") {
            return Err(Error::usage(
                "input.tag_pattern must hold {channel}, and may hold {device} and *. Write it like {device}.{channel}.",
            ));
        }
        Ok(template)
    }

    /// The pattern matches the end of a path, and no part spans folders.
    pub fn for_paths(pattern: &str) -> Result<Self> {
        Self::new(pattern, "input.path_pattern", "(?:^|/)", "[^/]")
    }

    /// A pattern with a named group is taken as a regular expression.
    fn new(pattern: &str, setting: &str, start: &str, any: &str) -> Result<Self> {
        let wrong = |why: &dyn std::fmt::Display| {
            Error::usage(format!(
                "{setting} `{pattern}` is no pattern: {why}. Write each part's name in braces, like {{device}}."
            ))
        };
        let (mut expression, mut rest) = (String::new(), pattern);
        let is_regex = pattern.contains("(?");
        while !is_regex && let Some(at) = rest.find(['{', '*']) {
            expression += &escape(&rest[..at]);
            if rest[at..].starts_with('*') {
                (expression, rest) = (format!("{expression}{any}*"), &rest[at + 1..]);
            } else {
                let (name, after) = rest[at + 1..].split_once('}').ok_or_else(|| wrong(&"a brace is never closed"))?;
                (expression, rest) = (format!("{expression}(?<{name}>{any}+)"), after);
            }
        }
        expression += &if is_regex { pattern.to_owned() } else { escape(rest) };
        let template = Self(Regex::new(&format!("{start}(?:{expression})$")).map_err(|cause| wrong(&cause))?);
        if template.names().count() == 0 { Err(wrong(&"it names no part")) } else { Ok(template) }
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.capture_names().flatten()
    }

    pub fn has(&self, name: &str) -> bool {
        self.names().any(|own| own == name)
    }

    /// Each part's name and text. An earlier part takes as much as it can.
    pub fn split<'a>(&self, text: &'a str) -> Option<Vec<(&str, &'a str)>> {
        let found = self.0.captures(text)?;
        self.names().map(|name| Some((name, found.name(name)?.as_str()))).collect()
    }
}
