import secrets

import grpc
import pytest
import trustme

from broker.client import Client, Credentials
from broker.episodes import BrokerError, Kind
from broker.wire import broker_pb2 as pb
from examples.ports import free_port
from tests.counting import SOURCE
from tests.stack import Rollout, assert_masked, until

TOKENS = {role: secrets.token_hex(16) for role in ("client", "worker", "admin")}
OURS = pb.DESCRIPTOR.services_by_name["BrokerService"]
RPCS = [f"/{OURS.full_name}/{method.name}" for method in OURS.methods]
RPCS += ["/grpc.health.v1.Health/Check", "/grpc.health.v1.Health/Watch"]
RPCS += ["/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"]


def token_files(stack):
    for role, token in TOKENS.items():
        (stack.folder / role).write_bytes(f"\ufeff{token}\r\n".encode())
    flags = {"client": "token", "worker": "worker-token", "admin": "admin-token"}
    return [f"--{flag}-file={stack.folder / role}" for role, flag in flags.items()]


async def refusal(broker, rpc, token):
    async with grpc.aio.insecure_channel(broker.address) as channel:
        metadata = [] if token is None else [("authorization", f"Bearer {token}")]
        call = channel.unary_stream(rpc)(b"", metadata=metadata)
        try:
            await call.read()
        except grpc.aio.AioRpcError as error:
            return error.code()


async def test_a_wrong_or_missing_token_is_refused_on_every_rpc(stack):
    broker = await stack.broker(*token_files(stack))
    for token in (None, "", "wrong", TOKENS["admin"][:-1], TOKENS["admin"] + "0"):
        assert {await refusal(broker, rpc, token) for rpc in RPCS} == {grpc.StatusCode.UNAUTHENTICATED}


async def test_each_token_opens_only_its_own_rpcs(stack):
    broker = await stack.broker(*token_files(stack))
    everyones = {"Check", "Watch", "ServerReflectionInfo"}
    for role, expected in {
        "client": {"Play", "Describe", "Status", "Warm"},
        "worker": {"Work", "Fetch"},
        "admin": {"Describe", "Status", "Warm", "Reload", "ListEpisodes", "ListTasks", "Cancel", "Drain"},
    }.items():
        rpcs = sorted(RPCS, key=lambda rpc: rpc.endswith("Drain"))
        denied = {rpc for rpc in rpcs if await refusal(broker, rpc, TOKENS[role]) == grpc.StatusCode.PERMISSION_DENIED}
        assert {rpc.rpartition("/")[2] for rpc in set(RPCS) - denied} == expected | everyones
    assert await broker.ended() == 0


async def test_tokens_from_the_environment_work_and_reach_no_log_file_or_environment(stack, session):
    variables = {"EPISODE_BROKER_TOKEN": TOKENS["client"], "EPISODE_BROKER_WORKER_TOKEN": TOKENS["worker"]}
    broker = await stack.broker("--log-level=debug", "--capacity=2", env=variables)
    stack.worker(broker, "--log-level=debug", env=variables)
    client = Client(broker.address, credentials=Credentials(TOKENS["client"]))

    async def both_are_ready():
        return [worker["health"] for worker in (await client.status())["workers"]] == ["ready"] * 2

    await until(both_are_ready)
    facade = await stack.facade(broker, "--log-level=debug", env=variables)
    rollouts = [await Rollout(session, facade).seed() for _ in range(2)]
    seen = "".join([await rollout.call("act", {"do": "environment"}) for rollout in rollouts])
    assert len({words[3] for words in stack.events("start")}) == 2
    seen += "".join(path.read_text(errors="replace") for path in stack.folder.rglob("*") if path.is_file())
    assert str(stack.counting) in seen
    assert not any(token in seen + repr(Credentials(token)) for token in TOKENS.values())


async def test_a_command_with_the_wrong_token_says_so_in_one_line(stack):
    broker = await stack.broker(*token_files(stack))
    as_client = (f"--broker={broker.address}", f"--token-file={stack.folder / 'client'}")
    for command, wanted in [
        (("episode-broker", "drain", *as_client), "admin"),
        (("episode-broker", "worker", *as_client), "worker"),
        (("gym-facade", "serve", "--port=0", as_client[0]), "client or admin"),
    ]:
        code, output = await stack.run(*command)
        assert (code, output.count("\n"), f"needs the {wanted} token" in output) == (1, 1, True), output


async def test_a_facade_that_its_broker_refuses_later_masks_at_once(stack, session):
    address = f"127.0.0.1:{free_port()}"
    facade = await stack.facade(address, "--broker-timeout=3000")
    await stack.start("episode-broker", "serve", SOURCE, f"--listen={address}", *token_files(stack)).listening()
    assert_masked(await Rollout(session, facade).count_to(1), Kind.BROKER_UNREACHABLE, "refused")
    assert "needs the client token" in facade.output


@pytest.mark.parametrize("mutual", [False, True])
async def test_tls_serves_those_who_trust_it_and_mutual_tls_only_those_it_trusts(stack, session, mutual):
    authority, stranger = trustme.CA(), trustme.CA()
    ca, server, client = (stack.folder / name for name in ("ca.pem", "server.pem", "client.pem"))
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(server)
    authority.issue_cert("facade").private_key_and_cert_chain_pem.write_to_path(client)
    broker = await stack.broker(f"--tls-cert={server}", f"--tls-key={server}", *[f"--tls-ca={ca}"] * mutual)
    facade = await stack.facade(broker, f"--tls-ca={ca}", *[f"--tls-cert={client}", f"--tls-key={client}"] * mutual)
    assert (await Rollout(session, facade).count_to(1))["reward"] == 1

    forged = stranger.issue_cert("facade").private_key_and_cert_chain_pem.bytes()
    outsiders = [Credentials(), Credentials(ca=stranger.cert_pem.bytes())]
    outsiders += [Credentials(ca=ca.read_bytes()), Credentials(ca=ca.read_bytes(), cert=forged, key=forged)] * mutual
    for credentials in outsiders:
        with pytest.raises(BrokerError, match="no broker answers"):
            await Client(broker.address, credentials=credentials).status()
