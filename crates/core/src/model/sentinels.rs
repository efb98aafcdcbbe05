//! The numbers that loggers write for "no value".

/// The sentinels other than runs of nines: round numbers, and the limits of integer types.
const SENTINELS: [f64; 17] = [
    -1.0,
    -100.0,
    -127.0,
    -200.0,
    -999.25,
    -1000.0,
    -6999.0,
    6999.0,
    7999.0,
    8888.0,
    3276.7,
    -3276.8,
    32_767.0,
    -32_767.0,
    -32_768.0,
    65_535.0,
    4_294_967_295.0,
];

/// Whether the value is a run of nines, such as 99 or −999.9.
pub fn is_nines(value: f64) -> bool {
    let text = (value as f32).abs().to_string();
    value.abs() >= 99.0 && text.bytes().all(|byte| b"9.".contains(&byte))
}

pub fn is_sentinel_like(value: f64) -> bool {
    // A run of nines lies just under a power of ten, which is quicker to test than its spelling.
    value.abs().log10().fract() > 0.99 && is_nines(value)
        || value.abs() >= 2e9 && value.abs().log2().fract() < 1e-6
        || value.abs() >= 1e30
        || SENTINELS.iter().any(|&sentinel| sentinel as f32 == value as f32)
}
