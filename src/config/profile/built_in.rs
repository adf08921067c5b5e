//! The profiles in `profiles/`, compiled in.

macro_rules! profiles {
    ($($name:literal),* $(,)?) => {
        &[$(($name, include_str!(concat!("../../../profiles/", $name, ".toml")))),*]
    };
}

/// Each name, with the profile's text.
pub const BUILT_IN: &[(&str, &str)] =
    profiles!["bms", "ems", "pcs", "pylontech-can", "pylontech-rs485"];
