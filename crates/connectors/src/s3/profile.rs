//! Reads S3's endpoint and credentials from the `AWS_*` variables, or else from a profile in the AWS tools' files.

use std::collections::HashMap;
use std::path::PathBuf;

use object_store::aws::AmazonS3ConfigKey as Key;

use undrift_core::error::{Error, Result};

/// A profile with one of these gets its keys from a program or a service that undrift does not call.
const INDIRECT: [&str; 5] = ["role_arn", "sso_session", "sso_start_url", "credential_process", "login_session"];

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// The entries under `[heading]`, or `None` if there is no such section. Entries that are indented under a line such
/// as `s3 =` apply to one service only, and are left out.
fn section(text: &str, headings: &[&str]) -> Option<HashMap<String, String>> {
    let mut found: Option<HashMap<String, String>> = None;
    let mut is_inside = false;
    let mut is_nested = false;
    for line in text.lines() {
        let content = line.trim();
        if let Some((heading, _)) = content.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            is_inside = headings.contains(&Vec::from_iter(heading.split_whitespace()).join(" ").as_str());
            is_nested = false;
            if is_inside {
                found.get_or_insert_default();
            }
        } else if let Some((key, value)) = content.split_once('=')
            && is_inside
            && !content.starts_with(['#', ';'])
            && !(is_nested && line.starts_with([' ', '\t']))
        {
            is_nested = value.trim().is_empty();
            found.get_or_insert_default().insert(key.trim().to_lowercase(), value.trim().to_owned());
        }
    }
    found
}

fn read(variable_name: &str, usual: &str, headings: &[&str]) -> Option<HashMap<String, String>> {
    let path =
        variable(variable_name).map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".aws").join(usual)));
    section(&std::fs::read_to_string(path?).ok()?, headings)
}

/// The client's settings. A later one overrides an earlier one.
pub fn settings() -> Result<Vec<(Key, String)>> {
    let variables = std::env::vars_os().filter_map(|(name, value)| {
        let key = name.to_str().filter(|name| name.starts_with("AWS_"))?.to_lowercase().parse().ok()?;
        Some((key, value.into_string().ok().filter(|value| !value.is_empty())?))
    });
    let variables: Vec<(Key, String)> = variables.collect();
    let is_given = |keys: &[Key]| variables.iter().any(|(key, _)| keys.contains(key));
    let has_identity =
        is_given(&[Key::AccessKeyId, Key::SecretAccessKey, Key::WebIdentityTokenFile, Key::SkipSignature]);
    let named = variable("AWS_PROFILE");
    let name = named.as_deref().unwrap_or("default");
    let sections = [
        read("AWS_CONFIG_FILE", "config", &[&format!("profile {name}"), name]),
        read("AWS_SHARED_CREDENTIALS_FILE", "credentials", &[name]),
    ];
    if named.is_some() && !has_identity && sections.iter().all(Option::is_none) {
        return Err(Error::failure(format!(
            "AWS_PROFILE is `{name}`, and neither the AWS config file nor the credentials file has such a profile. Check the name, AWS_CONFIG_FILE and AWS_SHARED_CREDENTIALS_FILE."
        )));
    }
    let profile: HashMap<String, String> = sections.into_iter().flatten().flatten().collect();
    let mut wanted = vec![("endpoint_url", Key::Endpoint)];
    if !is_given(&[Key::DefaultRegion]) {
        wanted.push(("region", Key::Region));
    }
    if !has_identity {
        match INDIRECT.iter().find(|key| profile.contains_key(**key)) {
            Some(key) if named.is_some() => {
                return Err(Error::failure(format!(
                    "the AWS profile `{name}` gets its keys by `{key}`, which undrift cannot do. First run: eval \"$(aws configure export-credentials --format env)\"."
                )));
            }
            Some(_) => {}
            None => wanted.extend([
                ("aws_access_key_id", Key::AccessKeyId),
                ("aws_secret_access_key", Key::SecretAccessKey),
                ("aws_session_token", Key::Token),
            ]),
        }
    }
    let of_profile = wanted.into_iter().filter_map(|(name, key)| Some((key, profile.get(name)?.clone())));
    Ok(of_profile.chain(variables).collect())
}
