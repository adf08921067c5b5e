//! `ampgate profiles import`

use crate::support::devices::{Folder, Pymodbus, read, values};
use crate::support::{corpus, run, text};

#[test]
fn each_row_of_the_reference_maps_becomes_its_point() {
    for entry in corpus("modbus/maps").read_dir().unwrap() {
        let path = entry.unwrap().path();
        let imported = run(&["profiles", "import", text(&path), "--addresses", "zero-based"]);
        let (profile, table) =
            (imported.stdout.join("\n"), std::fs::read_to_string(&path).unwrap());
        assert_eq!(
            profile.matches("registers = ").count(),
            table.lines().count() - 1,
            "{}",
            imported.stderr
        );
        for row in table.lines().skip(1) {
            let [_, offset, scale, kind, address] = row.rsplit(',').take(5).collect::<Vec<_>>()[..]
            else {
                panic!("{row}")
            };
            let mut registers: Vec<u16> =
                address.split(' ').map(|it| it.parse().unwrap()).collect();
            if kind.contains("32") && registers.len() == 1 {
                registers.push(registers[0] + 1);
            }
            if kind.contains("low") {
                registers.reverse();
            }
            let key = |name, cell: &str, default: f64| {
                let number: f64 = cell.parse().unwrap();
                if number.total_cmp(&default).is_eq() {
                    String::new()
                } else {
                    format!(", {name} = {number}")
                }
            };
            let (scale, offset) = (key("scale", scale, 1.0), key("offset", offset, 0.0));
            let expected =
                format!("registers = {registers:?}, type = \"{}\"{scale}{offset}", &kind[..3]);
            assert!(profile.contains(&expected), "{row}: no {expected}");
        }
    }
}

#[test]
fn a_spreadsheet_s_table_reads_a_device_once_its_questions_are_answered() {
    let table = "Zähler\r\nRegister;Bezeichnung;Datentyp;Faktor;Einheit\r\n\
                 40001;Temperatur außen;INT16;0,1;°C\r\n40002;Energie;UINT32;0,01;kWh\r\n";
    let utf16: Vec<u8> =
        format!("\u{FEFF}{table}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let latin1: Vec<u8> = table.chars().map(|letter| letter as u8).collect();
    let folder = Folder::new();
    let [profile, same] = [utf16, latin1].map(|bytes| {
        let path = folder.save("table.csv", bytes);
        run(&["profiles", "import", &path]).assert_failed(2, "--word-order");
        run(&["profiles", "import", &path, "--addresses", "modicon", "--word-order", "low-first"])
            .stdout
    });
    assert_eq!(profile, same);
    let device = Pymodbus::start("tcp", &[&folder.save("image", "0: FFCE 0002 0001")]);
    let readings = read(&folder.save("meter.toml", profile.join("\n")), &device.port, &[]);
    assert!(values(&readings)["temperatur_außen"] == -5 && values(&readings)["energie"] == 655.38);
}
