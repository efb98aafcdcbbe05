pub mod folder;
pub mod input;
pub mod lake;
pub mod listing;
pub mod ordered;
pub mod pending;
mod s3;
pub mod staging;
