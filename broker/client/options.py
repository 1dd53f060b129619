"""The options of every command that dials a broker."""

from broker.client.client import Client
from broker.client.link import BROKER_TIMEOUT
from broker.console.options import Address, File, Options, Seconds, option, read_bytes, read_token
from broker.episodes import DEFAULT_ADDRESS, BrokerError
from broker.wire.channel import Credentials


class DialOptions(Options):
    broker: Address = option(DEFAULT_ADDRESS, "HOST:PORT", "the broker's address")
    broker_timeout: Seconds = option(BROKER_TIMEOUT, "S", "how long to wait for a broker that is away")
    token_file: File | None = option(None, "FILE", "the token to present (or set its EPISODE_BROKER_*TOKEN variable)")
    tls_ca: File | None = option(None, "FILE", "use TLS, and trust this authority")
    tls_cert: File | None = option(None, "FILE", "the certificate to present, for mutual TLS")
    tls_key: File | None = option(None, "FILE", "its private key")

    def credentials(self, *variables: str) -> Credentials:
        """Without a token file, the token is the first of `variables` that is set, by default the client's."""
        if (self.tls_cert is None) != (self.tls_key is None):
            raise BrokerError("--tls-cert and --tls-key go together. Give both.")
        tokens = (read_token(self.token_file, variable) for variable in variables or ("TOKEN",))
        files = (self.tls_ca, self.tls_cert, self.tls_key)
        ca, cert, key = (read_bytes(path, "the TLS file") if path else None for path in files)
        return Credentials(next(filter(None, tokens), ""), ca, cert, key)

    def admin(self) -> Client:
        """For a command that asks the broker one thing."""
        return Client(self.broker, credentials=self.credentials("ADMIN_TOKEN", "TOKEN"), timeout=self.broker_timeout)
