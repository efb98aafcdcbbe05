//! What consumers and producers share: their properties, their reports, and the first contact.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use rdkafka::client::{Client, ClientContext};
use rdkafka::config::{ClientConfig, FromClientConfigAndContext, RDKafkaLogLevel};
use rdkafka::consumer::ConsumerContext;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::message::Message;
use rdkafka::producer::{DeliveryResult, ProducerContext};
use serde_json::Value;

use undrift_core::error::{Error, Result};
use undrift_formats::context::{IoContext, revealed};
use undrift_formats::settings::KafkaSettings;
use undrift_runtime::halt::{Halt, locked};
use undrift_runtime::progress::Progress;

/// How long a broker has to answer at the start, and a topic to appear.
const FIRST_CONTACT: Duration = Duration::from_secs(10);
const TOPIC_APPEARS: Duration = Duration::from_secs(5);
pub const REQUEST: Duration = Duration::from_secs(2);

pub type Properties = BTreeMap<String, String>;

/// TOML reads `security.protocol` without quotes as a table in a table, so those are joined again.
pub fn properties(settings: &KafkaSettings) -> Result<Properties> {
    fn add(key: &str, value: &Value, all: &mut Properties) -> Result<()> {
        let text = match value {
            Value::Object(table) => {
                return table.iter().try_for_each(|(name, value)| add(&format!("{key}.{name}"), value, all));
            }
            Value::String(text) => revealed(text, &format!("kafka.{key}"))?,
            other => other.to_string(),
        };
        all.insert(key.to_owned(), text);
        Ok(())
    }
    let mut all = Properties::new();
    settings.0.iter().try_for_each(|(key, value)| add(key, value, &mut all))?;
    Ok(all)
}

pub struct ClientEvents {
    pub brokers: String,
    halt: Halt,
    progress: Progress,
    is_debugging: bool,
    /// The latest reason why a broker could not be used, and whether it refused us.
    trouble: Mutex<Option<(String, bool)>>,
    /// Messages that the broker has acknowledged.
    pub delivered: AtomicU64,
}

impl ClientEvents {
    pub fn trouble(&self) -> String {
        locked(&self.trouble).as_ref().map_or_else(|| "it does not answer".to_owned(), |(why, _)| why.clone())
    }
}

impl ClientContext for ClientEvents {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, message: &str) {
        if self.is_debugging {
            self.progress.inform("librdkafka", &format!("{facility} {message}"));
        }
    }

    fn error(&self, error: KafkaError, reason: &str) {
        use RDKafkaErrorCode::{Authentication, BrokerTransportFailure, Fatal, Resolve, SSL, SaslAuthenticationFailed};
        match error.rdkafka_error_code() {
            Some(code @ (Authentication | SaslAuthenticationFailed | SSL | BrokerTransportFailure | Resolve)) => {
                let refused = !matches!(code, BrokerTransportFailure | Resolve);
                locked(&self.trouble).replace((reason.to_owned(), refused));
            }
            Some(Fatal) => self.halt.fail(Error::failure(format!(
                "Kafka at {} has ended this client: {reason}. The same command goes on from the last checkpoint.",
                self.brokers
            ))),
            _ => {}
        }
    }
}

impl ConsumerContext for ClientEvents {}

impl ProducerContext for ClientEvents {
    type DeliveryOpaque = ();

    fn delivery(&self, result: &DeliveryResult<'_>, (): ()) {
        match result {
            Ok(_) => _ = self.delivered.fetch_add(1, Ordering::SeqCst),
            Err((KafkaError::MessageProduction(RDKafkaErrorCode::MessageSizeTooLarge), message)) => {
                self.halt.fail(Error::failure(format!(
                    "the topic `{}` at {} refused a batch of messages that is larger than its max.message.bytes. Set kafka_output.message.max.bytes to that limit, or raise it, and the same command goes on from the last checkpoint.",
                    message.topic(),
                    self.brokers
                )));
            }
            Err((cause, message)) => self.halt.fail(Error::failure(format!(
                "the topic `{}` at {} did not take a message: {cause}. Mend that, and the same command goes on from the last checkpoint.",
                message.topic(),
                self.brokers
            ))),
        }
    }
}

/// The user's properties beat the `defaults`, and the `fixed` ones beat theirs.
pub fn create<Made: FromClientConfigAndContext<ClientEvents>>(
    brokers: &str,
    defaults: &[(&str, &str)],
    given: &Properties,
    fixed: &[(&str, &str)],
    connector: &IoContext,
) -> Result<Made> {
    if let Some(key) = ["bootstrap.servers", "metadata.broker.list"].into_iter().find(|key| given.contains_key(*key)) {
        return Err(Error::usage(format!(
            "`kafka.{key}` would overrule every topic's address. Leave it out, and write kafka://HOST:PORT,HOST:PORT/TOPIC."
        )));
    }
    let mut config = ClientConfig::new();
    let usual = [("bootstrap.servers", brokers), ("client.id", "undrift"), ("reconnect.backoff.max.ms", "2000")];
    let given_pairs = given.iter().map(|(key, value)| (key.as_str(), value.as_str()));
    for (key, value) in
        usual.into_iter().chain(defaults.iter().copied()).chain(given_pairs).chain(fixed.iter().copied())
    {
        config.set(key, value);
    }
    let is_debugging = given.contains_key("debug");
    config.set_log_level(if is_debugging { RDKafkaLogLevel::Debug } else { RDKafkaLogLevel::Emerg });
    let (halt, progress, (trouble, delivered)) =
        (connector.halt.clone(), connector.progress.clone(), Default::default());
    let context = ClientEvents { brokers: brokers.to_owned(), halt, progress, is_debugging, trouble, delivered };
    config.create_with_context(context).map_err(|cause| {
        // The error's own text would hold the value, which may be a secret.
        let why = match cause {
            KafkaError::ClientConfig(_, why, key, _) => format!("at `kafka.{key}`, {why}"),
            other => other.to_string(),
        };
        Error::usage(format!(
            "the Kafka settings are wrong: {why}. See librdkafka's CONFIGURATION.md for the properties."
        ))
    })
}

/// The numbers of a topic's partitions. The inner error is the broker's answer, the outer that there is none.
pub fn partitions(
    client: &Client<ClientEvents>,
    topic: &str,
    timeout: Duration,
) -> std::result::Result<std::result::Result<Vec<i32>, RDKafkaErrorCode>, KafkaError> {
    let metadata = client.fetch_metadata(Some(topic), timeout)?;
    let Some(found) = metadata.topics().first() else { return Ok(Err(RDKafkaErrorCode::UnknownTopicOrPartition)) };
    let numbers = Vec::from_iter(found.partitions().iter().map(|partition| partition.id()));
    let none_yet = numbers.is_empty().then_some(RDKafkaErrorCode::LeaderNotAvailable);
    Ok(found.error().map(Into::into).or(none_yet).map_or(Ok(numbers), Err))
}

/// A broker to ask about a topic: one that leads a partition of it, or else any. Left to itself, librdkafka
/// asks the controller, which a cluster need not name.
pub fn informant(client: &Client<ClientEvents>, topic: &str) -> Option<i32> {
    let metadata = client.fetch_metadata(Some(topic), REQUEST).ok()?;
    let leaders = metadata.topics().iter().flat_map(|topic| topic.partitions()).map(|partition| partition.leader());
    leaders.chain(metadata.brokers().iter().map(|broker| broker.id())).find(|&id| id >= 0)
}

/// As [`partitions`], for the start of a run. `serve` lets the client report its errors.
pub fn first_contact(client: &Client<ClientEvents>, topic: &str, serve: impl Fn()) -> Result<Vec<i32>> {
    let (began, context) = (Instant::now(), client.context());
    let brokers = &context.brokers;
    loop {
        let answer = partitions(client, topic, REQUEST);
        serve();
        let refused = locked(&context.trouble).as_ref().is_some_and(|(_, refused)| *refused);
        let failure = match answer {
            Ok(Ok(numbers)) => return Ok(numbers),
            Ok(Err(RDKafkaErrorCode::UnknownTopicOrPartition)) if began.elapsed() > TOPIC_APPEARS => {
                format!("Kafka at {brokers} has no topic `{topic}`. Check the name, or create the topic.")
            }
            Ok(Err(code)) if began.elapsed() > FIRST_CONTACT || code == RDKafkaErrorCode::TopicAuthorizationFailed => {
                format!(
                    "the topic `{topic}` at {brokers} cannot be used: {code}. Check the topic, and this user's rights to it."
                )
            }
            Err(_) if refused => format!(
                "Kafka at {brokers} refuses the connection: {}. Check the user, the password and the certificates under `kafka`.",
                context.trouble()
            ),
            Err(_) if began.elapsed() > FIRST_CONTACT => format!(
                "cannot reach Kafka at {brokers}: {}. Check the address, that the broker is up, and kafka.security.protocol.",
                context.trouble()
            ),
            _ => {
                std::thread::sleep(Duration::from_millis(200));
                continue;
            }
        };
        return Err(Error::failure(failure));
    }
}
