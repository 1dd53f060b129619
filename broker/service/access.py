"""Who may call what.

Once any token is set, every RPC needs a token of a role that the RPC is for. Until then anybody is a client, and the
other roles are for the broker's owner, the user who runs it. Beyond loopback no user can be known, so an address there
needs tokens, or `--insecure` to give anybody every role. The broker's own workers always bring a token.
"""

import hmac
import os
import ssl
from collections.abc import Awaitable, Callable
from dataclasses import replace
from enum import Enum
from typing import Any
from urllib.parse import unquote

import grpc

from broker.console.options import is_loopback, read_bytes, read_token, split_address
from broker.episodes import BrokerError
from broker.service.socket_owner import owner_of
from broker.settings.options import BrokerOptions
from broker.wire.caller import Caller, Endpoint

Context = grpc.aio.ServicerContext[Any, Any]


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
_NOT_THE_OWNER = "it has no tokens, so this is only for the user who runs it. Be that user, or give the broker tokens."


class Access(grpc.aio.ServerInterceptor):
    def __init__(self, options: BrokerOptions, own_token: str) -> None:
        """`own_token` is for the workers that this broker launches, so that no change of tokens locks them out."""
        files = (options.token_file, options.worker_token_file, options.admin_token_file)
        given = {role: token for role, path in zip(Role, files, strict=True) if (token := read_token(path, role.value))}
        if len(set(given.values())) < len(given):
            raise BrokerError("two roles have the same token. Give clients, workers and admins one each.")
        if given and Role.CLIENT not in given:
            raise BrokerError("there is no token for clients, so none could play. Give --token-file.")
        for address in filter(None, (options.listen, options.web)):
            if not (given or options.insecure or is_loopback(split_address(address)[0])):
                raise BrokerError(f"{address} is open to other hosts. Give --token-file, or pass --insecure.")
        self.worker_token = own_token
        self._tokens = [(role, token.encode()) for role, token in (*given.items(), (Role.WORKER, own_token))]
        self._has_tokens = bool(given)
        self._host, self.port = split_address(options.listen)
        """If that is 0, set it to the port that was bound."""
        self.tls = _tls(options)

    def has_token_for(self, role: Role) -> bool:
        return any(each is role for each, _ in self._tokens)

    def allows(self, caller: Caller, roles: tuple[Role, ...]) -> bool:
        offered = caller.token.encode(errors="replace")
        matches = [hmac.compare_digest(offered, token) for role, token in self._tokens if role in roles]
        if self._has_tokens or any(matches):
            return any(matches)
        host, _ = caller.listener
        if Role.CLIENT in roles or not is_loopback(host):
            return True
        return caller.peer is not None and owner_of(caller.peer, caller.listener) == os.geteuid()

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        roles = _ROLES.get(handler_call_details.method.rpartition("/")[2], ADMINS)
        header = dict(handler_call_details.invocation_metadata or ()).get("authorization", "")
        caller = Caller(str(header).removeprefix("Bearer "), (self._host, self.port))
        if self.allows(caller, roles):
            return await continuation(handler_call_details)
        if not self._has_tokens:
            handler = await continuation(handler_call_details)
            return handler and _guarded(handler, lambda peer: self.allows(replace(caller, peer=peer), roles))
        has_a_role = self.allows(caller, tuple(Role))
        code = grpc.StatusCode.PERMISSION_DENIED if has_a_role else grpc.StatusCode.UNAUTHENTICATED
        wanted = " or ".join(role.name.lower() for role in roles)

        async def refuse(_: object, context: Context) -> None:
            await context.abort(code, f"this needs the {wanted} token. Give it with --token-file.")

        return grpc.stream_stream_rpc_method_handler(refuse)


def _guarded(handler: Any, admits: Callable[[Endpoint | None], bool]) -> Any:
    """gRPC tells a handler who its peer is, and not an interceptor."""
    requests = "stream" if handler.request_streaming else "unary"
    responses = "stream" if handler.response_streaming else "unary"
    kind = f"{requests}_{responses}"

    async def answer(request: object, context: Context) -> Any:
        if not admits(_peer_of(context)):
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, _NOT_THE_OWNER)
        return await getattr(handler, kind)(request, context)

    new_handler = getattr(grpc, f"{kind}_rpc_method_handler")
    return new_handler(answer, handler.request_deserializer, handler.response_serializer)


def _peer_of(context: Context) -> Endpoint | None:
    scheme, _, address = unquote(context.peer()).partition(":")
    return split_address(address) if scheme in ("ipv4", "ipv6") else None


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
