//! Turns files and messages into Arrow batches of one schema, and results back into files.
//!
//! Files are [read], and streams give [messages](message). What the [settings] leave open is [detected](detect), and
//! an [ambiguity] becomes a question for the user. Rows are then normalised to the common [table], with their [time]
//! and other [values] parsed, put in [order], and pivoted if they are in [long] form. [`mod@write`] is the way out.

pub mod ambiguity;
pub mod context;
pub mod detect;
pub mod digest;
pub mod endpoint;
pub mod long;
pub mod message;
pub mod order;
pub mod peers;
pub mod read;
pub mod settings;
pub mod table;
pub mod time;
pub mod values;
pub mod write;
