"""HOST:PORT addresses in configs."""

from ipaddress import ip_address
from typing import Annotated

from pydantic import AfterValidator

from gpuslice_shared.errors import BadInput


def split(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 65536):
        raise BadInput(f"{address!r} is not an address; write HOST:PORT")
    return host.strip("[]"), int(port)


def _address(address: str) -> str:
    split(address)
    return address


def _loopback(address: str) -> str:
    host = split(address)[0]
    try:
        local = host == "localhost" or ip_address(host).is_loopback
    except ValueError:
        local = False
    if not local:
        raise BadInput(f"{address} is not on loopback; without TLS, gpuslice listens only on 127.0.0.1 or [::1]")
    return address


Address = Annotated[str, AfterValidator(_address)]
Loopback = Annotated[str, AfterValidator(_loopback)]
