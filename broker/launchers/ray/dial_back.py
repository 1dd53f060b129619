"""How workers on Ray's nodes reach the broker: the address that they dial, and the certificate that they trust."""

import re

import psutil

from broker.console.options import is_loopback, read_bytes, split_address
from broker.episodes import BrokerError
from broker.settings.options import BrokerOptions
from broker.workers.ray.messages import Connected

_EVERY_INTERFACE = ("0.0.0.0", "::")
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----", re.DOTALL)


def address_to_dial(options: BrokerOptions, port: int, cluster: Connected) -> str:
    if options.advertise:
        return options.advertise
    host = split_address(options.listen)[0]
    if host in _EVERY_INTERFACE:
        host = cluster.own_address
    elif is_loopback(host):
        ours = {address.address for addresses in psutil.net_if_addrs().values() for address in addresses}
        for node in cluster.nodes:
            if node.address not in ours and not is_loopback(node.address):
                raise BrokerError(
                    f"the broker listens on {options.listen}, which Ray's node {node.address} cannot reach. "
                    f"Pass --listen 0.0.0.0:{port} with --token-file."
                )
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def certificate_to_trust(options: BrokerOptions) -> bytes | None:
    """The broker's own, and nothing else of its file, which may also hold the key."""
    if options.tls_ca:
        raise BrokerError(
            "--tls-ca demands a certificate of every peer, and workers on Ray have none. "
            "Leave it out and rely on tokens, or start workers by hand with --tls-cert."
        )
    if options.tls_cert is None:
        return None
    found = _CERTIFICATE.search(read_bytes(options.tls_cert, "the TLS certificate"))
    if found is None:
        raise BrokerError(f"{options.tls_cert} holds no certificate that workers could trust. Give a plain PEM file.")
    return found[0] + b"\n"
