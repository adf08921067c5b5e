//! The profiles in `profiles/`, compiled in.

macro_rules! profiles {
    ($($name:literal),* $(,)?) => {
        &[$(($name, include_str!(concat!("../../profiles/", $name, ".toml")))),*]
    };
}

/// Each name, with the profile's text.
pub const BUILT_IN: &[(&str, &str)] = profiles![
    "bms",
    "byd-can",
    "daly",
    "deye-1ph",
    "deye-3ph-hv",
    "deye-3ph-lv",
    "deye-can",
    "discover-can",
    "dsmr",
    "dyness-can",
    "eastron-sdm120",
    "eastron-sdm230",
    "eastron-sdm630",
    "ems",
    "goodwe-et",
    "growatt-sph",
    "huawei-sun2000",
    "jbd",
    "jk",
    "jk-pb",
    "lg-resu-can",
    "pace-rs485",
    "pcs",
    "pylontech-can",
    "pylontech-rs485",
    "seplos-can",
    "seplos-rs485",
    "solaredge",
    "solis-hybrid",
    "sungrow-sh",
    "sunspec",
    "vedirect"
];
