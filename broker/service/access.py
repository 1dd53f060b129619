"""Who may call what. Once any token is set, every RPC needs a token of a role that the RPC is for."""

import hmac
import ssl
from collections.abc import Awaitable, Callable
from enum import Enum
from typing import Any

import grpc

from broker.console.options import is_loopback, read_bytes, read_token, split_address
from broker.episodes import BrokerError
from broker.settings import BrokerOptions


class Role(Enum):
    CLIENT = "TOKEN"
    WORKER = "WORKER_TOKEN"
    ADMIN = "ADMIN_TOKEN"


READERS = (Role.CLIENT, Role.ADMIN)
ADMINS = (Role.ADMIN,)
_ROLES = {
    "Play": (Role.CLIENT,),
    "Work": (Role.WORKER,),
    "Fetch": (Role.WORKER,),
    "Describe": READERS,
    "Status": READERS,
    "Warm": READERS,
    "Check": tuple(Role),
    "Watch": tuple(Role),
    "ServerReflectionInfo": tuple(Role),
}


class Access(grpc.aio.ServerInterceptor):
    def __init__(self, options: BrokerOptions, own_token: str) -> None:
        """`own_token` is for the workers that this broker launches, when no worker token is given."""
        files = (options.token_file, options.worker_token_file, options.admin_token_file)
        given = {role: token for role, path in zip(Role, files, strict=True) if (token := read_token(path, role.value))}
        if len(set(given.values())) < len(given):
            raise BrokerError("two roles have the same token. Give clients, workers and admins one each.")
        if given and Role.CLIENT not in given:
            raise BrokerError("there is no token for clients, so none could play. Give --token-file.")
        for address in filter(None, (options.listen, options.web)):
            if not (given or options.insecure or is_loopback(split_address(address)[0])):
                raise BrokerError(f"{address} is open to other hosts. Give --token-file, or pass --insecure.")
        self.worker_token = given.get(Role.WORKER, own_token)
        self._tokens = {role: token.encode() for role, token in (given | {Role.WORKER: self.worker_token}).items()}
        self._open = not given
        self.tls = _tls(options)

    def allows(self, token: str, roles: tuple[Role, ...]) -> bool:
        offered = token.encode(errors="replace")
        matches = [hmac.compare_digest(offered, self._tokens[role]) for role in roles if role in self._tokens]
        return self._open or any(matches)

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        roles = _ROLES.get(handler_call_details.method.rpartition("/")[2], ADMINS)
        header = dict(handler_call_details.invocation_metadata or ()).get("authorization", "")
        token = str(header).removeprefix("Bearer ")
        if self.allows(token, roles):
            return await continuation(handler_call_details)
        code = grpc.StatusCode.PERMISSION_DENIED if self.allows(token, tuple(Role)) else grpc.StatusCode.UNAUTHENTICATED
        wanted = " or ".join(role.name.lower() for role in roles)

        async def refuse(_: object, context: grpc.aio.ServicerContext[Any, Any]) -> None:
            await context.abort(code, f"this needs the {wanted} token. Give it with --token-file.")

        return grpc.stream_stream_rpc_method_handler(refuse)


def _tls(options: BrokerOptions) -> grpc.ServerCredentials | None:
    if not (options.tls_cert or options.tls_key or options.tls_ca):
        return None
    if not (options.tls_cert and options.tls_key):
        raise BrokerError("TLS needs both --tls-cert and --tls-key.")
    key, cert = read_bytes(options.tls_key, "the TLS key"), read_bytes(options.tls_cert, "the TLS certificate")
    ca = read_bytes(options.tls_ca, "the TLS authority") if options.tls_ca else None
    try:  # gRPC would only say that it cannot bind
        ssl.create_default_context(cafile=options.tls_ca).load_cert_chain(options.tls_cert, options.tls_key, "")
    except ssl.SSLError as error:
        raise BrokerError(f"the TLS files cannot be used: {error}. Give matching, unencrypted PEM files.") from None
    return grpc.ssl_server_credentials([(key, cert)], ca, require_client_auth=ca is not None)
