"""Independent clients of a simulated stick: `stick_clients.py PORT`. It prints what they read."""

import asyncio
import json
import sys
from urllib.parse import parse_qs, urlsplit

import goodwe
from pysolarmanv5 import PySolarmanV5

url = urlsplit(sys.argv[1])


def read_deye():
    serial = int(parse_qs(url.query)["serial"][0])
    stick = PySolarmanV5(url.hostname, serial, port=url.port, socket_timeout=60)
    stick.write_multiple_holding_registers(143, [4321])
    soc, limit = (stick.read_holding_registers(at, 1)[0] for at in (588, 143))
    stick.disconnect()
    return {"soc": soc, "limit": limit}


async def read_goodwe():
    inverter = goodwe.ET(url.hostname, url.port, timeout=60)
    await inverter.read_device_info()
    return await inverter.read_runtime_data()


values = read_deye() if url.scheme == "solarman" else asyncio.run(read_goodwe())
print(json.dumps(values, default=str))
