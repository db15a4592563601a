"""Connect to a Dask scheduler."""

from contextlib import suppress
from typing import Any

from heldout.errors import InputError

CONNECT_SECONDS = 10


def connect(address: str) -> Any:
    """A client of the Dask scheduler at `address`."""
    try:
        from distributed import Client
    except ImportError as error:
        raise InputError("A cluster needs Dask. Install it with: pip install 'heldout[dask]'") from error
    _check_address(address)
    try:
        client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except OSError as error:
        raise InputError(
            f"No Dask scheduler answers at {address}. Check that it runs, and give the address that it "
            "printed."
        ) from error
    if not client.nthreads():
        client.close()
        raise InputError(f"The cluster has no workers. Start some with: dask worker {address}")
    return client


def _check_address(address: str) -> None:
    """Dask would wait on some of these faults, and after others leave a client that cannot be closed."""
    from distributed import Security
    from distributed.comm.addressing import get_address_host_port, parse_address

    is_valid = False
    with suppress(ValueError):  # an unknown scheme, no port, or a name that no host can have
        host, port = get_address_host_port(address)
        is_valid = bool(host.encode("idna")) and 0 < port < 2**16 and address.split() == [address]
    if not is_valid:
        raise InputError(
            f"Cannot read the cluster's address {address!r}. Write tcp://HOST:PORT, without blanks."
        )
    if (
        parse_address(address)[0] in ("tls", "wss")
        and not Security().get_connection_args("client")["ssl_context"]
    ):
        raise InputError(
            f"{address} needs certificates. Name them in Dask's settings, under distributed.comm.tls."
        )
