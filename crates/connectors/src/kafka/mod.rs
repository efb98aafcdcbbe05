//! Kafka, through librdkafka.
//!
//! The [source] assigns itself every partition, so there is no group to rebalance: the checkpoint
//! alone says where each [lane] [starts](start). A [survey] watches the topics from the side, and
//! their [identity] is checked before messages are handed on. The [producer] is the way out, within the
//! topics' [limits], and with or without [transactions].

mod client;
mod identity;
mod limits;
mod partition;
pub mod producer;
pub mod source;
pub mod start;
pub mod transactions;
mod watermarks;

use undrift_core::error::{Error, Result};

const SCHEME: &str = "kafka://";

#[derive(Clone, Debug, PartialEq)]
pub struct TopicAddress {
    /// `HOST:PORT`, or several with commas between.
    pub brokers: String,
    pub topic: String,
}

pub fn is_address(input: &str) -> bool {
    input.starts_with(SCHEME)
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

    /// The brokers that all these topics are on.
    pub fn common_brokers<'a>(addresses: impl IntoIterator<Item = &'a Self>, what: &str) -> Result<&'a str> {
        let mut brokers = addresses.into_iter().map(|address| address.brokers.as_str());
        let first = brokers.next().unwrap_or_default();
        match brokers.find(|other| *other != first) {
            Some(other) => {
                Err(Error::usage(format!("the {what} are on both {first} and {other}. Name the same brokers for all.")))
            }
            None => Ok(first),
        }
    }
}
