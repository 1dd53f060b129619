"""A seed becomes an episode in the pool, with its play. A bad one is masked, and its verify will say why."""

from broker.core.bundles import Bundles, Served
from broker.core.loop import EffectLoop
from broker.episodes import (
    DEFAULT_JOB,
    MAX_ID_LENGTH,
    MAX_NAME_LENGTH,
    MAX_TOOLS,
    NO_COOKIE,
    BrokerError,
    EpisodeFailed,
    Kind,
    Task,
)
from broker.play.effects import Write
from broker.play.play import Play
from broker.play.texts import begin_transcript
from broker.wire import broker_pb2 as pb
from broker.wire import codec


def take_seed(loop: EffectLoop, bundles: Bundles, frame: pb.Request, seed: pb.Seed, *, draining: bool) -> bool:
    """Returns False, and does nothing, if the source takes whole rows and the frame is not whole."""
    _check_size(seed)
    seed.job = seed.job or DEFAULT_JOB
    served = None
    try:
        served = _served(bundles, seed)
        _decide_if_recorded(seed, frame.verify.transcript, served)
        if served.wants_whole and not frame.whole:
            return False
        task = _task(served, seed, draining)
    except EpisodeFailed as failed:
        loop.mask_seed(frame.episode, seed, served, failed.failure)
        return True
    pooled = loop.pool.seed(served.pooled, frame.episode, seed.job, task, loop.now, codec.decode_attempt(seed))
    play = Play(_first_entry(seed, served, task), served, loop.clients, loop.now)
    loop.open(served, pooled, play, is_probe=seed.probe)
    return True


def _check_size(seed: pb.Seed) -> None:
    names = (seed.bundle, seed.job, seed.task.split, *seed.shown.names)
    ids = (seed.task.task_id, seed.task.digest, seed.attempt.group)
    too_long = max(map(len, names)) > MAX_NAME_LENGTH or max(map(len, ids)) > MAX_ID_LENGTH
    if too_long or len(seed.shown.names) > MAX_TOOLS:
        raise EpisodeFailed(Kind.TOO_LARGE, f"the row has over {MAX_TOOLS} tools, or a name that is too long.")


def _served(bundles: Bundles, seed: pb.Seed) -> Served:
    """Also names the bundle in the seed, for the journal."""
    try:
        served = bundles.named(seed.bundle)
    except BrokerError as error:
        raise EpisodeFailed(Kind.BAD_ROW, str(error)) from None
    seed.bundle = served.name
    return served


def _decide_if_recorded(seed: pb.Seed, transcript: pb.Transcript, served: Served) -> None:
    """Only a Gym server scores a verify that had no seed as it stands, and only if no tool has answered in it."""
    if seed.implied:
        has_outputs = transcript.has_stray_output or any(call.HasField("output") for call in transcript.calls)
        seed.recorded |= has_outputs or not served.is_gym_server
        if has_outputs:
            seed.ClearField("attempt")  # which is over, and must end no other
    if seed.recorded and not served.table.replay:
        raise EpisodeFailed(NO_COOKIE.kind, NO_COOKIE.reason)
    if seed.recorded and transcript.has_stray_output:
        raise EpisodeFailed(Kind.LOST, "the verify came without a cookie, and an output in it answers no call.")


def _task(served: Served, seed: pb.Seed, draining: bool) -> Task:
    """Also names the task in the seed, and drops a row that the source has no use for."""
    if not served.wants_whole:
        seed.task.row = b""
    if draining or served.retiring:
        what = "the broker is shutting down" if draining else f'bundle "{served.name}" has been removed'
        raise EpisodeFailed(Kind.SHUTDOWN, f"{what}, and takes no new episodes.")
    named = codec.decode_reference(seed.task)
    task = served.index.find(named) if served.index else named
    seed.task.index = task.index
    seed.task.task_id = codec.valid(task.task_id)
    return task


def _first_entry(seed: pb.Seed, served: Served, task: Task) -> Write:
    entry = pb.Event()
    seeded = entry.seeded
    seeded.seed.CopyFrom(seed)
    seeded.fingerprint = served.version.fingerprint
    seeded.version = served.version_name
    seeded.replay = served.table.replay
    prompts = begin_transcript(seeded, task, served.table.transcript_bytes)
    return Write(entry, binding=True, texts=prompts)
