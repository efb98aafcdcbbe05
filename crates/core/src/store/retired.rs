//! Finds stored fields that nothing reads. Serde ignores those, so renaming an optional field would
//! otherwise silently lose what users have stored.

use ciborium::Value;

/// The fields of released files that are left unread on purpose.
const RETIRED: &[&str] = &["phantom"];

/// `kept` is what was read from `stored`, serialised again.
pub fn first_unread<'a>(stored: &'a Value, kept: &Value) -> Option<&'a str> {
    match (stored, kept) {
        (Value::Array(stored), Value::Array(kept)) => {
            stored.iter().zip(kept).find_map(|(stored, kept)| first_unread(stored, kept))
        }
        (Value::Map(stored), Value::Map(kept)) => {
            stored.iter().find_map(|(key, stored)| match kept.iter().find(|(other, _)| other == key) {
                Some((_, kept)) => first_unread(stored, kept),
                None => key.as_text().filter(|name| !RETIRED.contains(name)),
            })
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use ciborium::cbor;

    use super::*;

    #[test]
    fn a_lost_field_is_found_at_any_depth_and_an_added_one_is_not() {
        let stored = cbor!({"cards" => [{"harm" => 0.1}]}).unwrap();
        let renamed = cbor!({"cards" => [{"error" => null}]}).unwrap();
        let extended = cbor!({"cards" => [{"error" => null, "harm" => 0.1}]}).unwrap();
        assert_eq!(first_unread(&stored, &renamed), Some("harm"));
        assert_eq!(first_unread(&stored, &extended), None);
    }
}
