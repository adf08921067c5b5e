use clap::Parser;

use super::*;

#[derive(Parser)]
struct Command {
    #[command(flatten)]
    options: Options,
}

/// The points of the profile, each in short, or the error.
fn points(table: &str, options: &str) -> Result<Vec<String>, String> {
    let options =
        Command::parse_from(["import"].into_iter().chain(options.split_whitespace())).options;
    let imported =
        import(&Source::new("t.csv", "", table), &options).map_err(|it| it.to_string())?;
    let profile = Profile::parse(&Source::new("", "", imported.profile)).unwrap();
    let specs = profile.spoken().iter().flat_map(|message| &message.points);
    let short = |spec: &crate::profile::PointSpec| {
        let (point, field) = (&spec.point, &spec.fields[0]);
        let addresses: Vec<u16> = field.registers.iter().map(|it| it.address).collect();
        let (table, coding) = (field.registers[0].table, field.coding);
        format!(
            "{} {table} {addresses:?} {coding:?} {} {}",
            point.name,
            point.scale.normalize(),
            point.unit
        )
    };
    Ok(specs.map(|spec| short(spec).trim_end().to_owned()).collect())
}

const ANSWERS: &str = "--addresses zero-based --table holding --word-order high-first";

#[test]
fn a_table_with_a_title_sections_gains_and_long_cells_is_read() {
    let table = "Inverter interface definitions;;\r\nIssue 3, with register addresses\r\n\r\n\
        No.;Signal Name;Read/Write;Type;Unit;Gain;Address;Quantity;Scope\r\n\
        1;Model;RO;STR;N/A;1;30000;3;\r\n\
        Running data;;;;;;;;\r\n\
        2;\"Active\r\npower\";RO;I32;kW;1000;32080;2;\"0: off;\r\n1: on\"\r\n\
        No.;Signal Name;Read/Write;Type;Unit;Gain;Address;Quantity;Scope\r\n\
        3;Temperature;RO;I16;℃;10;32087;1;\r\n\
        4;Reserved;RO;;;;32088;4;\r\n\
        5;Temperature;RO;U16;;1;32092;1;\r\n\
        6;Shutdown;WO;U16;;1;40201;1;\r\n";
    let expected = [
        "model holding [30000, 30001, 30002] Text 1",
        "active_power holding [32080, 32081] Signed 0.001 kW",
        "temperature holding [32087] Signed 0.1 °C",
        "temperature_32092 holding [32092] Unsigned 1",
    ];
    assert_eq!(points(table, ANSWERS).unwrap(), expected);
    let asked = points(table, "").unwrap_err();
    assert!(
        ["--addresses", "--table", "--word-order"].iter().all(|it| asked.contains(it)),
        "{asked}"
    );
}

#[test]
fn each_way_to_write_an_address_is_read() {
    for (heading, cell, options, expected) in [
        ("Address", "0x7D40", "", "holding [32064, 32065]"),
        ("Address", "7d40H", "", "holding [32064, 32065]"),
        ("Address (hex)", "0100", "", "holding [256, 257]"),
        ("Address", "0100", "--radix hex", "holding [256, 257]"),
        ("Address", "40001 (0x0010)", "", "holding [16, 17]"),
        ("Register", "300013", "", "input [12, 13]"),
        ("Register", "30013", "--addresses modicon", "input [12, 13]"),
        ("Register", "40,013", "--addresses modicon", "holding [12, 13]"),
        ("Register", "5017～5018", "--addresses one-based", "holding [5016, 5017]"),
        ("Address (0-based)", "78, 80", "", "holding [78, 80]"),
        ("Offset", "604 700", "", "holding [604, 700]"),
    ] {
        let table = format!("Name;{heading};Type\np;{cell};u32");
        let found = points(&table, &format!("--table holding --word-order high-first {options}"));
        assert_eq!(found, Ok(vec![format!("p {expected} Unsigned 1")]), "{cell}");
    }
}

#[test]
fn each_way_to_write_a_scale_is_read() {
    for (heading, cell, unit, options, expected) in [
        ("Scale", "0,01", "kwh", "", "0.01 kWh"),
        ("Scale", "1E-03", "V", "", "0.001 V"),
        ("Scale", "/10", "V", "", "0.1 V"),
        ("Scale", "10^-2", "V", "", "0.01 V"),
        ("Resolution", "10 W", "", "", "10 W"),
        ("Scale", "", "0,1 V", "", "0.1 V"),
        ("Scale", "1", "V/10", "", "0.1 V"),
        ("Gain", "1\u{A0}000", "ｋＷ", "", "0.001 kW"),
        ("Gain", "10", "0.1V", "", "0.1 V"),
        ("Gain", "1.000", "kW", "--decimal-mark comma", "0.001 kW"),
        ("Scale factor", "-2", "A", "--scale exponent", "0.01 A"),
        ("Factor", "10", "W", "--scale multiplies", "10 W"),
        ("Data format", "FIX2", "V", "", "0.01 V"),
        ("Decimals", "1", "0: off 1: on", "", "0.1"),
        ("K", "100", "", "--column scale=K --scale divides", "0.01"),
    ] {
        let table = format!("Name;Address;Type;{heading};Unit\np;7;UINT16;{cell};{unit}");
        let expected = format!("p holding [7] Unsigned {expected}");
        assert_eq!(points(&table, &format!("{ANSWERS} {options}")), Ok(vec![expected]), "{cell}");
    }
}

#[test]
fn each_usual_spelling_of_a_type_is_read() {
    for (spellings, expected) in [
        ("U16|uint16_t|WORD|unsigned short|16-bit unsigned|Bitfield16|INT16U", "[8] Unsigned"),
        ("S16|Int16|signed 16 bit|SHORT|16bit signed integer", "[8] Signed"),
        ("S32|INT32|DINT|i32 low word first", "[9, 8] Signed"),
        ("Float|FLOAT32|REAL|IEEE 754 float|float (CDAB)", "[9, 8] Float"),
        ("u32 high word first|UINT32 (big-endian)", "[8, 9] Unsigned"),
    ] {
        for spelling in spellings.split('|') {
            let table = format!("Name\tAddress\tFC\tData type\np\t8\t0x04\t{spelling}");
            assert_eq!(
                points(&table, "--word-order low-first"),
                Ok(vec![format!("p input {expected} 1")]),
                "{spelling}"
            );
        }
    }
}

#[test]
fn titles_tell_input_registers_from_holding_registers() {
    let table = "Input registers\nName,Address,Type\na,0,u16\nHolding registers,,\nb,0,u16";
    assert_eq!(points(table, "").unwrap(), ["b holding [0] Unsigned 1", "a input [0] Unsigned 1"]);
}

#[test]
fn what_is_ambiguous_or_wrong_is_asked_for_or_named() {
    for (table, expected) in [
        ("Name,Register,Type\np,40001,u16", "or modicon if it is holding register 0"),
        ("Name,Address,FC,Type\np,40001,3,u16", "--addresses"),
        ("Name,Address,Type\np,5000,u16", "one-based if it is sent as 4999"),
        ("Name,Address,Type\np,0010,u16", "--radix"),
        ("Name,Address,Type\np,100,u16\nq,10a,u16", "--radix"),
        ("Name,Address,Type\np,0x10,u16", "--table"),
        ("Name,Address,FC,Type\np,0,3,float", "--word-order"),
        ("Name,Address,FC,Type\np,0,3,INT", "--type \"INT\"=TYPE"),
        ("Name,Address,FC\np,0,3", "--type TYPE"),
        ("Name,Address,FC,Type,Scale\np,0,3,u16,10", "--scale"),
        ("Name,Address,FC,Type,SF\np,0,3,u16,-1", "--scale"),
        ("Name,Address,FC,Type,Gain\np,0,3,u16,10\nq,1,3,u16,0.1", "--scale"),
        ("Name,Address,FC,Type,Gain\np,0,3,u16,1.000", "--decimal-mark"),
        ("Name,Address,FC,Type,K\np,0,3,u16,0.1", "--column scale=5"),
        ("Name,Address,Register,Type\np,0,1,u16", "--column address=2"),
        ("Name,Address,FC,Type,Scale\np,0,3,u16,0,1", "line 2: it has more cells"),
        ("Name,Address,FC,Type,Scale\n\n\np,0,3,u16,W_SF", "line 4: \"W_SF\" is no scale"),
        ("Name,Address,FC,Type,Unit\np,0,3,u16,V*10", "which way"),
        ("Name,Address,FC,Type\np,0-3,3,u16", "4 register(s), but u16 takes 1"),
        ("Name,Address,FC,Type\np,0,3,u16\nq,,3,u16", "line 3: \"\" is no address"),
        ("Name,Address,FC,Type\np,0,3,u16\nq,70000,3,u16", "beyond"),
        ("Name,Address,FC,Type\np,0,3,string", "a text needs"),
        ("Name,Address,FC,Type\n\"p,0,3,u16\nq,1,3,u16\n", "line 2: the quote"),
        ("Name,Address,FC,Type\np,0,3,u16\nAddress,Name,Type", "line 3 is the header of another"),
        ("Name,Address,FC,Type,Byte order\np,0,3,u32,bytes swapped", "neither high word first"),
        ("Name,Address,FC,Type,Scalefactor\np,0,3,u16,10\nq,1,3,u16,0.1\nr,2,3,u16,0.1", "--scale"),
        ("Name,Address,FC,Type,Scale\np,0,3,u16,10\nq,1,3,u16,0.1", "--scale"),
        ("Name,Address,FC,Type,Scale,Offset\np,0,3,u16,0.1,-30000", "--offset"),
        ("Name,Address,FC,Type,Notes\np,0,3,u16,Value weight: Volt*10", "--column ignore=5"),
        ("Name,Address,FC,Type,Remark\np,0,3,u16,unit 0.01V", "may give a scale"),
        ("Name,Address,FC,Type,Unit,X\np,0,3,u16,0.1V,offset 1000", "may give an offset"),
        ("Name,Address,FC,Type,X\np,0,3,u16,a signed value", "may give a sign"),
        ("Name,Address,FC,Type\nV (0.1V),0,3,u16", "its name gives a scale"),
        ("Name,Address,FC,Type\nPpv H,0,3,u16\nPpv L,1,3,u16", "--halves"),
        ("p,0,u16", "found no header"),
        ("PK\u{3}\u{4}\0", "save the table as CSV"),
    ] {
        let error = points(table, "").unwrap_err();
        assert!(error.contains(expected), "{table}: {error}");
    }
}

#[test]
fn a_cell_stays_text_in_the_profile() {
    let table = "Name,Address,FC,Type,Unit,\"x\nextends = 'y'\"\n\"a\"\" }]\n\u{1B}\",0,3,u16,\"V\"\" }\\\",z\nb,x1,3,u16";
    assert_eq!(points(table, "--skip-bad-rows").unwrap(), ["a holding [0] Unsigned 1 V\" }\\"]);
}

#[test]
fn two_rows_of_one_number_are_joined_and_the_names_come_from_the_column_that_has_them() {
    let table = "Service name,Parameter,Description,Address,Type,Unit,Notes\n\
        bus,1,Total_low word,4,u16,0.1kWh,\nbus,2,Total_high word,5,u16,,\n\
        bus,3,Ppv H,6,s16,0.1W,\nbus,4,Ppv L,7,u16,,\nbus,5,Mode,8,u16,,0x10 or 0.1-100";
    let expected = [
        "total holding [5, 4] Unsigned 0.1 kWh",
        "ppv holding [6, 7] Signed 0.1 W",
        "mode holding [8] Unsigned 1",
    ];
    assert_eq!(points(table, &format!("{ANSWERS} --halves join")).unwrap(), expected);
    assert_eq!(points(table, &format!("{ANSWERS} --halves apart")).unwrap().len(), 5);
}
