"""Prints the program's bill of materials in CycloneDX 1.5.

    sbom.py VERSION RUST_VERSION <CRATES

Each line of the input is a crate's name, its version and its licences, as `cargo tree` gives them.
"""

import json
import sys
import tomllib
from pathlib import Path


def component(name: str, version: str, licence: str) -> dict[str, object]:
    # Older crates write "MIT/Apache-2.0", which is no SPDX expression.
    expression = " OR ".join(part.strip() for part in licence.split("/"))
    fields = {"type": "library", "name": name, "licenses": [{"expression": expression}]}
    return {**fields, "version": version} if version else dict(fields)


def main(version: str, rust_version: str) -> None:
    lock = tomllib.loads((Path(__file__).parent.parent / "Cargo.lock").read_text())
    checksums = {(it["name"], it["version"]): it.get("checksum") for it in lock["package"]}
    components = []
    for line in sys.stdin:
        name, number, licence = line.split(maxsplit=2)
        number = number.removeprefix("v")
        crate = component(name, number, licence)
        crate["purl"] = f"pkg:cargo/{name}@{number.replace('+', '%2B')}"
        crate["hashes"] = [{"alg": "SHA-256", "content": checksums[name, number]}]
        components.append(crate)
    components.append(component("rust-std", rust_version, "MIT OR Apache-2.0"))
    components.append(component("musl", "", "MIT"))
    program = {**component("ampgate", version, "MIT OR Apache-2.0"), "type": "application"}
    bom = {
        "bomFormat": "CycloneDX",
        "specVersion": "1.5",
        "version": 1,
        "metadata": {"component": program},
        "components": components,
    }
    print(json.dumps(bom, indent=1))


if __name__ == "__main__":
    main(*sys.argv[1:])
