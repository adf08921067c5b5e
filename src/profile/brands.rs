//! Which built-in profiles read the devices of a brand.

use super::BUILT_IN;

/// Names that owners know their devices by, each with the start of its profiles' names. A brand that
/// is itself the start of a profile's name needs no entry.
const BRANDS: &[(&[&str], &[&str])] = &[
    (&["sunsynk", "solark", "turboenergy"], &["deye-1ph", "deye-3ph"]),
    (
        &[
            "fronius",
            "sma",
            "sunnyboy",
            "sunnytripower",
            "kostal",
            "fimer",
            "abb",
            "kaco",
            "outback",
        ],
        &["sunspec"],
    ),
    (&["solarman"], &["deye-1ph", "deye-3ph", "solis"]),
    (&["ginlong"], &["solis"]),
    (&["sun2000", "luna", "luna2000"], &["huawei"]),
    (&["storedge"], &["solaredge"]),
    (&["sdm", "sdm120", "sdm230", "sdm630"], &["eastron"]),
    (&["pylon", "us2000", "us3000", "us5000"], &["pylontech"]),
    (&["resu", "lgchem"], &["lg-"]),
    (&["jiabaida", "xiaoxiang", "overkill"], &["jbd"]),
    (&["jikong", "jkbms"], &["jk"]),
    (&["victron", "smartsolar", "bluesolar", "smartshunt", "bmv"], &["vedirect"]),
    (&["p1"], &["dsmr"]),
];

/// The profiles for a name such as `Sunsynk`, `Sol-Ark 12K` or `fronius-gen24`.
pub fn profiles_of(name: &str) -> Vec<&'static str> {
    let name = name.to_lowercase();
    let words: Vec<&str> = name.split(|it: char| !it.is_alphanumeric()).collect();
    // A brand may be written as one word or as two.
    let spellings = [words[0].to_owned(), words[..words.len().min(2)].concat()];
    let is_meant = |brand: &str| spellings.iter().any(|it| it == brand);
    let starts = BRANDS.iter().find(|(brands, _)| brands.iter().copied().any(is_meant));
    let fits = |profile: &&str| match starts {
        Some((_, starts)) => starts.iter().any(|start| profile.starts_with(start)),
        None => profile.split('-').next().is_some_and(is_meant),
    };
    BUILT_IN.iter().map(|(profile, _)| *profile).filter(fits).collect()
}

#[cfg(test)]
mod tests {
    use crate::profile::load;

    #[test]
    fn a_brand_leads_to_its_profiles() {
        for (name, expected) in [
            ("Sunsynk", "one of deye-1ph, deye-3ph-hv, deye-3ph-lv"),
            ("Sol-Ark 12K", "one of deye-1ph"),
            ("Sunsynk 3.6", "one of deye-1ph"),
            ("fronius-gen24", "the profile sunspec"),
            ("Solar Edge", "the profile solaredge"),
            ("HUAWEI", "the profile huawei-sun2000"),
            ("goodwe", "the profile goodwe-et"),
            ("Victron", "the profile vedirect"),
            ("P1 meter", "the profile dsmr"),
            ("JK-BMS", "one of jk, jk-pb"),
            ("sunsynk.toml", "cannot be read"),
            ("", "no built-in profile"),
        ] {
            let error = load(name, "".as_ref()).unwrap_err().to_string();
            assert!(error.contains(expected), "{name}: {error}");
        }
    }
}
