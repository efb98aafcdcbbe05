//! Addresses of the form `kafka://HOST:PORT/TOPIC`.

use undrift_core::error::{Error, Result};

pub const SCHEME: &str = "kafka://";

#[derive(Clone, Debug, PartialEq)]
pub struct TopicAddress {
    /// `HOST:PORT`, or several with commas between.
    pub brokers: String,
    pub topic: String,
}

impl TopicAddress {
    pub fn parse(text: &str) -> Result<Self> {
        if text.contains('@') {
            return Err(Error::usage(
                "a kafka:// address takes no user or password. Give them as the settings kafka.sasl.username and kafka.sasl.password.",
            ));
        }
        let is_name = |topic: &str| {
            (1..250).contains(&topic.len()) && topic.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
        };
        let parts = text.strip_prefix(SCHEME).and_then(|rest| rest.split_once('/'));
        let (brokers, topic) = parts.filter(|(brokers, topic)| !brokers.is_empty() && is_name(topic)).ok_or_else(|| {
            Error::usage(format!(
                "`{text}` names no topic. Write kafka://HOST:PORT/TOPIC, with letters, digits, `.`, `_` and `-` in the topic."
            ))
        })?;
        Ok(Self { brokers: brokers.to_owned(), topic: topic.to_owned() })
    }

    pub fn parse_all<'a>(texts: impl IntoIterator<Item = &'a String>) -> Result<Vec<Self>> {
        texts.into_iter().map(|text| Self::parse(text)).collect()
    }

    /// The brokers that all these topics are on.
    pub fn common_brokers<'a>(addresses: &'a [Self], what: &str) -> Result<&'a str> {
        let mut brokers = addresses.iter().map(|address| address.brokers.as_str());
        let first = brokers.next().unwrap_or_default();
        match brokers.find(|other| *other != first) {
            Some(other) => {
                Err(Error::usage(format!("the {what} are on both {first} and {other}. Name the same brokers for all.")))
            }
            None => Ok(first),
        }
    }
}
