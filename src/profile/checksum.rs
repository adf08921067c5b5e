//! The checksums of private framings: sums, and every CRC of Greg Cook's catalogue.

use crc::{Crc, NoTable};
use serde::{Deserialize, Deserializer, de};

/// The board's frames and Modbus use it, so it has a table.
pub static MODBUS: Crc<u16> = Crc::<u16>::new(&crc::CRC_16_MODBUS);

/// Gives all algorithms one width of number, so that one routine computes them all.
macro_rules! catalogue {
    ($($name:ident)*) => {
        &[$((stringify!($name), Algorithm {
            width: $name.width,
            poly: $name.poly as u128,
            init: $name.init as u128,
            refin: $name.refin,
            refout: $name.refout,
            xorout: $name.xorout as u128,
            check: $name.check as u128,
            residue: $name.residue as u128,
        })),*]
    };
}

mod catalogue {
    #[allow(clippy::wildcard_imports, reason = "the list below names each of them")]
    use crc::*;

    pub static ALL: &[(&str, Algorithm<u128>)] = catalogue! {
        CRC_3_GSM CRC_3_ROHC CRC_4_G_704 CRC_4_INTERLAKEN CRC_5_EPC_C1G2 CRC_5_G_704 CRC_5_USB
        CRC_6_CDMA2000_A CRC_6_CDMA2000_B CRC_6_DARC CRC_6_G_704 CRC_6_GSM CRC_7_MMC CRC_7_ROHC
        CRC_7_UMTS CRC_8_AUTOSAR CRC_8_BLUETOOTH CRC_8_CDMA2000 CRC_8_DARC CRC_8_DVB_S2 CRC_8_GSM_A
        CRC_8_GSM_B CRC_8_HITAG CRC_8_I_432_1 CRC_8_I_CODE CRC_8_LTE CRC_8_MAXIM_DOW CRC_8_MIFARE_MAD
        CRC_8_NRSC_5 CRC_8_OPENSAFETY CRC_8_ROHC CRC_8_SAE_J1850 CRC_8_SMBUS CRC_8_TECH_3250
        CRC_8_WCDMA CRC_10_ATM CRC_10_CDMA2000 CRC_10_GSM CRC_11_FLEXRAY CRC_11_UMTS CRC_12_CDMA2000
        CRC_12_DECT CRC_12_GSM CRC_12_UMTS CRC_13_BBC CRC_14_DARC CRC_14_GSM CRC_15_CAN CRC_15_MPT1327
        CRC_16_ARC CRC_16_CDMA2000 CRC_16_CMS CRC_16_DDS_110 CRC_16_DECT_R CRC_16_DECT_X CRC_16_DNP
        CRC_16_EN_13757 CRC_16_GENIBUS CRC_16_GSM CRC_16_IBM_3740 CRC_16_IBM_SDLC
        CRC_16_ISO_IEC_14443_3_A CRC_16_KERMIT CRC_16_LJ1200 CRC_16_M17 CRC_16_MAXIM_DOW
        CRC_16_MCRF4XX CRC_16_MODBUS CRC_16_NRSC_5 CRC_16_OPENSAFETY_A CRC_16_OPENSAFETY_B
        CRC_16_PROFIBUS CRC_16_RIELLO CRC_16_SPI_FUJITSU CRC_16_T10_DIF CRC_16_TELEDISK
        CRC_16_TMS37157 CRC_16_UMTS CRC_16_USB CRC_16_XMODEM CRC_17_CAN_FD CRC_21_CAN_FD CRC_24_BLE
        CRC_24_FLEXRAY_A CRC_24_FLEXRAY_B CRC_24_INTERLAKEN CRC_24_LTE_A CRC_24_LTE_B CRC_24_OPENPGP
        CRC_24_OS_9 CRC_30_CDMA CRC_31_PHILIPS CRC_32_AIXM CRC_32_AUTOSAR CRC_32_BASE91_D CRC_32_BZIP2
        CRC_32_CD_ROM_EDC CRC_32_CKSUM CRC_32_ISCSI CRC_32_ISO_HDLC CRC_32_JAMCRC CRC_32_MEF
        CRC_32_MPEG_2 CRC_32_XFER CRC_40_GSM CRC_64_ECMA_182 CRC_64_GO_ISO CRC_64_MS CRC_64_REDIS
        CRC_64_WE CRC_64_XZ CRC_82_DARC
        CRC_64_NVME
    };
}

/// The catalogue's other names for a CRC, after its own.
const ALIASES: &[&str] = &[
    "CRC-4/G-704 CRC-4/ITU",
    "CRC-5/EPC-C1G2 CRC-5/EPC",
    "CRC-5/G-704 CRC-5/ITU",
    "CRC-6/G-704 CRC-6/ITU",
    "CRC-7/MMC CRC-7",
    "CRC-8/I-432-1 CRC-8/ITU",
    "CRC-8/MAXIM-DOW CRC-8/MAXIM DOW-CRC",
    "CRC-8/SMBUS CRC-8",
    "CRC-8/TECH-3250 CRC-8/AES CRC-8/EBU",
    "CRC-10/ATM CRC-10 CRC-10/I-610",
    "CRC-11/FLEXRAY CRC-11",
    "CRC-12/DECT X-CRC-12",
    "CRC-12/UMTS CRC-12/3GPP",
    "CRC-15/CAN CRC-15",
    "CRC-16/ARC ARC CRC-16 CRC-16/LHA CRC-IBM",
    "CRC-16/DECT-R R-CRC-16",
    "CRC-16/DECT-X X-CRC-16",
    "CRC-16/GENIBUS CRC-16/DARC CRC-16/EPC CRC-16/EPC-C1G2 CRC-16/I-CODE",
    "CRC-16/IBM-3740 CRC-16/AUTOSAR CRC-16/CCITT-FALSE",
    "CRC-16/IBM-SDLC CRC-16/ISO-HDLC CRC-16/ISO-IEC-14443-3-B CRC-16/X-25 CRC-B X-25",
    "CRC-16/ISO-IEC-14443-3-A CRC-A",
    "CRC-16/KERMIT CRC-16/BLUETOOTH CRC-16/CCITT CRC-16/CCITT-TRUE CRC-16/V-41-LSB CRC-CCITT KERMIT",
    "CRC-16/MAXIM-DOW CRC-16/MAXIM",
    "CRC-16/MODBUS MODBUS",
    "CRC-16/PROFIBUS CRC-16/IEC-61158-2",
    "CRC-16/SPI-FUJITSU CRC-16/AUG-CCITT",
    "CRC-16/UMTS CRC-16/BUYPASS CRC-16/VERIFONE",
    "CRC-16/XMODEM CRC-16/ACORN CRC-16/LTE CRC-16/V-41-MSB XMODEM ZMODEM",
    "CRC-24/OPENPGP CRC-24",
    "CRC-32/AIXM CRC-32Q",
    "CRC-32/BASE91-D CRC-32D",
    "CRC-32/BZIP2 CRC-32/AAL5 CRC-32/DECT-B B-CRC-32",
    "CRC-32/CKSUM CKSUM CRC-32/POSIX",
    "CRC-32/ISCSI CRC-32/BASE91-C CRC-32/CASTAGNOLI CRC-32/INTERLAKEN CRC-32C CRC-32/NVME",
    "CRC-32/ISO-HDLC CRC-32 CRC-32/ADCCP CRC-32/V-42 CRC-32/XZ PKZIP",
    "CRC-32/JAMCRC JAMCRC",
    "CRC-32/XFER XFER",
    "CRC-64/ECMA-182 CRC-64",
    "CRC-64/XZ CRC-64/GO-ECMA",
];

const OTHERS: [(&str, Checksum); 8] = [
    ("none", Checksum::None),
    ("sum8", Checksum::Sum { bytes: 1 }),
    ("sum16", Checksum::Sum { bytes: 2 }),
    ("negated-sum8", Checksum::NegatedSum { bytes: 1 }),
    ("negated-sum16", Checksum::NegatedSum { bytes: 2 }),
    ("inverted-sum8", Checksum::InvertedSum { bytes: 1 }),
    ("inverted-sum16", Checksum::InvertedSum { bytes: 2 }),
    ("xor8", Checksum::Xor),
];

/// How a frame is checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Checksum {
    None,
    Sum {
        bytes: usize,
    },
    /// The two's complement of the sum.
    NegatedSum {
        bytes: usize,
    },
    /// The ones' complement of the sum.
    InvertedSum {
        bytes: usize,
    },
    Xor,
    Modbus,
    /// By its index in the catalogue.
    Crc(usize),
}

/// Whether two names are the same, apart from their case and their punctuation.
fn is_same_name(left: &str, right: &str) -> bool {
    fn letters(name: &str) -> impl Iterator<Item = u8> {
        name.bytes().filter(u8::is_ascii_alphanumeric).map(|it| it.to_ascii_uppercase())
    }
    letters(left).eq(letters(right))
}

impl Checksum {
    pub fn named(name: &str) -> Option<Self> {
        if let Some(&(_, other)) = OTHERS.iter().find(|(known, _)| is_same_name(known, name)) {
            return Some(other);
        }
        let aliases = ALIASES.iter().find(|it| it.split(' ').any(|it| is_same_name(it, name)));
        let name = aliases.and_then(|it| it.split(' ').next()).unwrap_or(name);
        if is_same_name(name, "CRC-16/MODBUS") {
            return Some(Self::Modbus);
        }
        catalogue::ALL.iter().position(|(known, _)| is_same_name(known, name)).map(Self::Crc)
    }

    /// How many bytes it takes in a frame.
    pub fn bytes(self) -> usize {
        match self {
            Self::None => 0,
            Self::Xor => 1,
            Self::Modbus => 2,
            Self::Sum { bytes } | Self::NegatedSum { bytes } | Self::InvertedSum { bytes } => bytes,
            Self::Crc(index) => catalogue::ALL[index].1.width.div_ceil(8).into(),
        }
    }

    pub fn of(self, bytes: &[u8]) -> u128 {
        let sum = || bytes.iter().map(|&byte| u128::from(byte)).sum::<u128>();
        let value = match self {
            Self::None => 0,
            Self::Sum { .. } => sum(),
            Self::NegatedSum { .. } => sum().wrapping_neg(),
            Self::InvertedSum { .. } => !sum(),
            Self::Xor => bytes.iter().fold(0, |all, byte| all ^ byte).into(),
            Self::Modbus => MODBUS.checksum(bytes).into(),
            Self::Crc(index) => Crc::<u128, NoTable>::new(&catalogue::ALL[index].1).checksum(bytes),
        };
        value & ((1 << (8 * self.bytes())) - 1)
    }
}

impl<'de> Deserialize<'de> for Checksum {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::named(&String::deserialize(deserializer)?).ok_or_else(|| {
            de::Error::custom(format!(
                "a checksum is a name of the CRC catalogue, such as \"CRC-16/IBM-SDLC\", or one of {}",
                OTHERS.map(|(name, _)| name).join(", ")
            ))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(name: &str) -> Option<u128> {
        Some(Checksum::named(name)?.of(b"123456789"))
    }

    #[test]
    fn checksums_give_their_published_check_values() {
        for (name, expected) in [
            ("crc16-modbus", 0x4B37),
            ("crc16-xmodem", 0x31C3),
            ("crc16-ccitt-false", 0x29B1),
            ("crc32", 0xCBF4_3926),
            ("CRC-16/IBM-SDLC", 0x906E),
            ("CRC-16/X25", 0x906E),
            ("CRC-8/MAXIM", 0xA1),
            ("sum8", 0xDD),
            ("sum16", 0x01DD),
            ("negated-sum8", 0x23),
            ("negated-sum16", 0xFE23),
            ("inverted-sum8", 0x22),
            ("xor8", 0x31),
        ] {
            assert_eq!(check(name), Some(expected), "{name}");
        }
        assert_eq!(check("CRC-16/UNHEARD-OF"), None);
    }

    #[test]
    fn every_name_of_the_catalogue_leads_to_its_own_algorithm() {
        for (name, algorithm) in catalogue::ALL {
            assert_eq!(check(name), Some(algorithm.check), "{name}");
        }
        for names in ALIASES {
            let own = names.split(' ').next().and_then(check);
            assert!(own.is_some() && names.split(' ').all(|name| check(name) == own), "{names}");
        }
    }
}
