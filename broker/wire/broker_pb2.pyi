from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Refusal(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    REFUSAL_UNSPECIFIED: _ClassVar[Refusal]
    REFUSAL_NEEDS_WHOLE: _ClassVar[Refusal]
    REFUSAL_TOO_MANY_HELD: _ClassVar[Refusal]
    REFUSAL_NEEDS_TRANSCRIPT: _ClassVar[Refusal]
REFUSAL_UNSPECIFIED: Refusal
REFUSAL_NEEDS_WHOLE: Refusal
REFUSAL_TOO_MANY_HELD: Refusal
REFUSAL_NEEDS_TRANSCRIPT: Refusal

class Task(_message.Message):
    __slots__ = ("split", "index", "task_id", "prompt", "system_prompt", "toolset", "turns", "row", "lane", "digest")
    SPLIT_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    TASK_ID_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    SYSTEM_PROMPT_FIELD_NUMBER: _ClassVar[int]
    TOOLSET_FIELD_NUMBER: _ClassVar[int]
    TURNS_FIELD_NUMBER: _ClassVar[int]
    ROW_FIELD_NUMBER: _ClassVar[int]
    LANE_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    split: str
    index: int
    task_id: str
    prompt: str
    system_prompt: str
    toolset: str
    turns: int
    row: bytes
    lane: str
    digest: str
    def __init__(self, split: _Optional[str] = ..., index: _Optional[int] = ..., task_id: _Optional[str] = ..., prompt: _Optional[str] = ..., system_prompt: _Optional[str] = ..., toolset: _Optional[str] = ..., turns: _Optional[int] = ..., row: _Optional[bytes] = ..., lane: _Optional[str] = ..., digest: _Optional[str] = ...) -> None: ...

class Catalog(_message.Message):
    __slots__ = ("tasks", "whole_rows", "any_tool", "heavy", "components", "in_groups", "toolsets", "own_timeout")
    class ToolsetsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    TASKS_FIELD_NUMBER: _ClassVar[int]
    WHOLE_ROWS_FIELD_NUMBER: _ClassVar[int]
    ANY_TOOL_FIELD_NUMBER: _ClassVar[int]
    HEAVY_FIELD_NUMBER: _ClassVar[int]
    COMPONENTS_FIELD_NUMBER: _ClassVar[int]
    IN_GROUPS_FIELD_NUMBER: _ClassVar[int]
    TOOLSETS_FIELD_NUMBER: _ClassVar[int]
    OWN_TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    tasks: _containers.RepeatedCompositeFieldContainer[Task]
    whole_rows: bool
    any_tool: bool
    heavy: bool
    components: _containers.RepeatedScalarFieldContainer[str]
    in_groups: bool
    toolsets: _containers.ScalarMap[str, bytes]
    own_timeout: float
    def __init__(self, tasks: _Optional[_Iterable[_Union[Task, _Mapping]]] = ..., whole_rows: bool = ..., any_tool: bool = ..., heavy: bool = ..., components: _Optional[_Iterable[str]] = ..., in_groups: bool = ..., toolsets: _Optional[_Mapping[str, bytes]] = ..., own_timeout: _Optional[float] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("kind", "reason")
    KIND_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    kind: str
    reason: str
    def __init__(self, kind: _Optional[str] = ..., reason: _Optional[str] = ...) -> None: ...

class Output(_message.Message):
    __slots__ = ("text", "is_error", "done", "blocks", "status", "media_type")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    IS_ERROR_FIELD_NUMBER: _ClassVar[int]
    DONE_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    MEDIA_TYPE_FIELD_NUMBER: _ClassVar[int]
    text: str
    is_error: bool
    done: bool
    blocks: bytes
    status: int
    media_type: str
    def __init__(self, text: _Optional[str] = ..., is_error: bool = ..., done: bool = ..., blocks: _Optional[bytes] = ..., status: _Optional[int] = ..., media_type: _Optional[str] = ...) -> None: ...

class Verdict(_message.Message):
    __slots__ = ("reward", "components", "scores", "failure", "extra", "seen", "version", "omitted", "reply_hash", "calls_hash", "played", "unplayed")
    class ComponentsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    class ScoresEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    REWARD_FIELD_NUMBER: _ClassVar[int]
    COMPONENTS_FIELD_NUMBER: _ClassVar[int]
    SCORES_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    EXTRA_FIELD_NUMBER: _ClassVar[int]
    SEEN_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    OMITTED_FIELD_NUMBER: _ClassVar[int]
    REPLY_HASH_FIELD_NUMBER: _ClassVar[int]
    CALLS_HASH_FIELD_NUMBER: _ClassVar[int]
    PLAYED_FIELD_NUMBER: _ClassVar[int]
    UNPLAYED_FIELD_NUMBER: _ClassVar[int]
    reward: float
    components: _containers.ScalarMap[str, float]
    scores: _containers.ScalarMap[str, float]
    failure: Failure
    extra: bytes
    seen: int
    version: str
    omitted: _containers.RepeatedScalarFieldContainer[str]
    reply_hash: int
    calls_hash: int
    played: Played
    unplayed: Seed
    def __init__(self, reward: _Optional[float] = ..., components: _Optional[_Mapping[str, float]] = ..., scores: _Optional[_Mapping[str, float]] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ..., extra: _Optional[bytes] = ..., seen: _Optional[int] = ..., version: _Optional[str] = ..., omitted: _Optional[_Iterable[str]] = ..., reply_hash: _Optional[int] = ..., calls_hash: _Optional[int] = ..., played: _Optional[_Union[Played, _Mapping]] = ..., unplayed: _Optional[_Union[Seed, _Mapping]] = ...) -> None: ...

class Played(_message.Message):
    __slots__ = ("runs", "assumed_resend")
    RUNS_FIELD_NUMBER: _ClassVar[int]
    ASSUMED_RESEND_FIELD_NUMBER: _ClassVar[int]
    runs: _containers.RepeatedCompositeFieldContainer[Run]
    assumed_resend: bool
    def __init__(self, runs: _Optional[_Iterable[_Union[Run, _Mapping]]] = ..., assumed_resend: bool = ...) -> None: ...

class Run(_message.Message):
    __slots__ = ("tool", "arguments_digest", "text_hash", "seen")
    TOOL_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_DIGEST_FIELD_NUMBER: _ClassVar[int]
    TEXT_HASH_FIELD_NUMBER: _ClassVar[int]
    SEEN_FIELD_NUMBER: _ClassVar[int]
    tool: str
    arguments_digest: bytes
    text_hash: int
    seen: int
    def __init__(self, tool: _Optional[str] = ..., arguments_digest: _Optional[bytes] = ..., text_hash: _Optional[int] = ..., seen: _Optional[int] = ...) -> None: ...

class ToolNames(_message.Message):
    __slots__ = ("names",)
    NAMES_FIELD_NUMBER: _ClassVar[int]
    names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, names: _Optional[_Iterable[str]] = ...) -> None: ...

class Signal(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Flow(_message.Message):
    __slots__ = ("pieces", "mark", "receipt", "lag", "arrived_at")
    PIECES_FIELD_NUMBER: _ClassVar[int]
    MARK_FIELD_NUMBER: _ClassVar[int]
    RECEIPT_FIELD_NUMBER: _ClassVar[int]
    LAG_FIELD_NUMBER: _ClassVar[int]
    ARRIVED_AT_FIELD_NUMBER: _ClassVar[int]
    pieces: _containers.RepeatedCompositeFieldContainer[Piece]
    mark: int
    receipt: int
    lag: float
    arrived_at: float
    def __init__(self, pieces: _Optional[_Iterable[_Union[Piece, _Mapping]]] = ..., mark: _Optional[int] = ..., receipt: _Optional[int] = ..., lag: _Optional[float] = ..., arrived_at: _Optional[float] = ...) -> None: ...

class Piece(_message.Message):
    __slots__ = ("track", "data", "last")
    TRACK_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    track: int
    data: bytes
    last: bool
    def __init__(self, track: _Optional[int] = ..., data: _Optional[bytes] = ..., last: bool = ...) -> None: ...

class PlayRequest(_message.Message):
    __slots__ = ("frames", "flow")
    FRAMES_FIELD_NUMBER: _ClassVar[int]
    FLOW_FIELD_NUMBER: _ClassVar[int]
    frames: _containers.RepeatedCompositeFieldContainer[Request]
    flow: Flow
    def __init__(self, frames: _Optional[_Iterable[_Union[Request, _Mapping]]] = ..., flow: _Optional[_Union[Flow, _Mapping]] = ...) -> None: ...

class PlayResponse(_message.Message):
    __slots__ = ("frames", "flow")
    FRAMES_FIELD_NUMBER: _ClassVar[int]
    FLOW_FIELD_NUMBER: _ClassVar[int]
    frames: _containers.RepeatedCompositeFieldContainer[Reply]
    flow: Flow
    def __init__(self, frames: _Optional[_Iterable[_Union[Reply, _Mapping]]] = ..., flow: _Optional[_Union[Flow, _Mapping]] = ...) -> None: ...

class Request(_message.Message):
    __slots__ = ("id", "episode", "hello", "seed", "call", "verify", "close", "list_tools", "abandon", "aggregate", "whole", "by_model")
    ID_FIELD_NUMBER: _ClassVar[int]
    EPISODE_FIELD_NUMBER: _ClassVar[int]
    HELLO_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    CALL_FIELD_NUMBER: _ClassVar[int]
    VERIFY_FIELD_NUMBER: _ClassVar[int]
    CLOSE_FIELD_NUMBER: _ClassVar[int]
    LIST_TOOLS_FIELD_NUMBER: _ClassVar[int]
    ABANDON_FIELD_NUMBER: _ClassVar[int]
    AGGREGATE_FIELD_NUMBER: _ClassVar[int]
    WHOLE_FIELD_NUMBER: _ClassVar[int]
    BY_MODEL_FIELD_NUMBER: _ClassVar[int]
    id: int
    episode: str
    hello: Hello
    seed: Seed
    call: Call
    verify: Verify
    close: Failure
    list_tools: Signal
    abandon: Abandon
    aggregate: Aggregate
    whole: bool
    by_model: bool
    def __init__(self, id: _Optional[int] = ..., episode: _Optional[str] = ..., hello: _Optional[_Union[Hello, _Mapping]] = ..., seed: _Optional[_Union[Seed, _Mapping]] = ..., call: _Optional[_Union[Call, _Mapping]] = ..., verify: _Optional[_Union[Verify, _Mapping]] = ..., close: _Optional[_Union[Failure, _Mapping]] = ..., list_tools: _Optional[_Union[Signal, _Mapping]] = ..., abandon: _Optional[_Union[Abandon, _Mapping]] = ..., aggregate: _Optional[_Union[Aggregate, _Mapping]] = ..., whole: bool = ..., by_model: bool = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("client", "max_held", "heartbeat", "stream", "max_waiting", "job")
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    MAX_HELD_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_FIELD_NUMBER: _ClassVar[int]
    STREAM_FIELD_NUMBER: _ClassVar[int]
    MAX_WAITING_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    client: str
    max_held: int
    heartbeat: float
    stream: int
    max_waiting: int
    job: str
    def __init__(self, client: _Optional[str] = ..., max_held: _Optional[int] = ..., heartbeat: _Optional[float] = ..., stream: _Optional[int] = ..., max_waiting: _Optional[int] = ..., job: _Optional[str] = ...) -> None: ...

class Seed(_message.Message):
    __slots__ = ("bundle", "job", "task", "shown", "keyed", "resends", "attempt", "implied", "probe", "recorded")
    BUNDLE_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    SHOWN_FIELD_NUMBER: _ClassVar[int]
    KEYED_FIELD_NUMBER: _ClassVar[int]
    RESENDS_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    IMPLIED_FIELD_NUMBER: _ClassVar[int]
    PROBE_FIELD_NUMBER: _ClassVar[int]
    RECORDED_FIELD_NUMBER: _ClassVar[int]
    bundle: str
    job: str
    task: Task
    shown: ToolNames
    keyed: bool
    resends: bool
    attempt: Attempt
    implied: bool
    probe: bool
    recorded: bool
    def __init__(self, bundle: _Optional[str] = ..., job: _Optional[str] = ..., task: _Optional[_Union[Task, _Mapping]] = ..., shown: _Optional[_Union[ToolNames, _Mapping]] = ..., keyed: bool = ..., resends: bool = ..., attempt: _Optional[_Union[Attempt, _Mapping]] = ..., implied: bool = ..., probe: bool = ..., recorded: bool = ...) -> None: ...

class Attempt(_message.Message):
    __slots__ = ("group", "sibling", "number")
    GROUP_FIELD_NUMBER: _ClassVar[int]
    SIBLING_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    group: str
    sibling: int
    number: int
    def __init__(self, group: _Optional[str] = ..., sibling: _Optional[int] = ..., number: _Optional[int] = ...) -> None: ...

class Call(_message.Message):
    __slots__ = ("tool", "arguments", "seen", "resends", "key")
    TOOL_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
    SEEN_FIELD_NUMBER: _ClassVar[int]
    RESENDS_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    tool: str
    arguments: bytes
    seen: int
    resends: bool
    key: bytes
    def __init__(self, tool: _Optional[str] = ..., arguments: _Optional[bytes] = ..., seen: _Optional[int] = ..., resends: bool = ..., key: _Optional[bytes] = ...) -> None: ...

class Verify(_message.Message):
    __slots__ = ("reply", "request", "shown", "seen", "resends", "calls", "calls_hash", "transcript", "receipt", "seed")
    REPLY_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    SHOWN_FIELD_NUMBER: _ClassVar[int]
    SEEN_FIELD_NUMBER: _ClassVar[int]
    RESENDS_FIELD_NUMBER: _ClassVar[int]
    CALLS_FIELD_NUMBER: _ClassVar[int]
    CALLS_HASH_FIELD_NUMBER: _ClassVar[int]
    TRANSCRIPT_FIELD_NUMBER: _ClassVar[int]
    RECEIPT_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    reply: str
    request: bytes
    shown: ToolNames
    seen: int
    resends: bool
    calls: int
    calls_hash: int
    transcript: Transcript
    receipt: Receipt
    seed: Seed
    def __init__(self, reply: _Optional[str] = ..., request: _Optional[bytes] = ..., shown: _Optional[_Union[ToolNames, _Mapping]] = ..., seen: _Optional[int] = ..., resends: bool = ..., calls: _Optional[int] = ..., calls_hash: _Optional[int] = ..., transcript: _Optional[_Union[Transcript, _Mapping]] = ..., receipt: _Optional[_Union[Receipt, _Mapping]] = ..., seed: _Optional[_Union[Seed, _Mapping]] = ...) -> None: ...

class Receipt(_message.Message):
    __slots__ = ("episode", "is_verdict")
    EPISODE_FIELD_NUMBER: _ClassVar[int]
    IS_VERDICT_FIELD_NUMBER: _ClassVar[int]
    episode: str
    is_verdict: bool
    def __init__(self, episode: _Optional[str] = ..., is_verdict: bool = ...) -> None: ...

class Transcript(_message.Message):
    __slots__ = ("calls", "has_stray_output")
    CALLS_FIELD_NUMBER: _ClassVar[int]
    HAS_STRAY_OUTPUT_FIELD_NUMBER: _ClassVar[int]
    calls: _containers.RepeatedCompositeFieldContainer[WrittenCall]
    has_stray_output: bool
    def __init__(self, calls: _Optional[_Iterable[_Union[WrittenCall, _Mapping]]] = ..., has_stray_output: bool = ...) -> None: ...

class WrittenCall(_message.Message):
    __slots__ = ("tool", "arguments", "output")
    TOOL_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    tool: str
    arguments: bytes
    output: str
    def __init__(self, tool: _Optional[str] = ..., arguments: _Optional[bytes] = ..., output: _Optional[str] = ...) -> None: ...

class Aggregate(_message.Message):
    __slots__ = ("bundle", "request")
    BUNDLE_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    bundle: str
    request: bytes
    def __init__(self, bundle: _Optional[str] = ..., request: _Optional[bytes] = ...) -> None: ...

class Abandon(_message.Message):
    __slots__ = ("request", "unsure", "missed_call")
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    UNSURE_FIELD_NUMBER: _ClassVar[int]
    MISSED_CALL_FIELD_NUMBER: _ClassVar[int]
    request: int
    unsure: bool
    missed_call: int
    def __init__(self, request: _Optional[int] = ..., unsure: bool = ..., missed_call: _Optional[int] = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("id", "step", "done", "output", "verdict", "tools", "failure", "refusal", "whole", "components")
    ID_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    DONE_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    VERDICT_FIELD_NUMBER: _ClassVar[int]
    TOOLS_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    WHOLE_FIELD_NUMBER: _ClassVar[int]
    COMPONENTS_FIELD_NUMBER: _ClassVar[int]
    id: int
    step: int
    done: Signal
    output: Output
    verdict: Verdict
    tools: bytes
    failure: Failure
    refusal: Refusal
    whole: bool
    components: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, id: _Optional[int] = ..., step: _Optional[int] = ..., done: _Optional[_Union[Signal, _Mapping]] = ..., output: _Optional[_Union[Output, _Mapping]] = ..., verdict: _Optional[_Union[Verdict, _Mapping]] = ..., tools: _Optional[bytes] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ..., refusal: _Optional[_Union[Refusal, str]] = ..., whole: bool = ..., components: _Optional[_Iterable[str]] = ...) -> None: ...

class WorkRequest(_message.Message):
    __slots__ = ("frames", "flow")
    FRAMES_FIELD_NUMBER: _ClassVar[int]
    FLOW_FIELD_NUMBER: _ClassVar[int]
    frames: _containers.RepeatedCompositeFieldContainer[Report]
    flow: Flow
    def __init__(self, frames: _Optional[_Iterable[_Union[Report, _Mapping]]] = ..., flow: _Optional[_Union[Flow, _Mapping]] = ...) -> None: ...

class WorkResponse(_message.Message):
    __slots__ = ("frames", "flow")
    FRAMES_FIELD_NUMBER: _ClassVar[int]
    FLOW_FIELD_NUMBER: _ClassVar[int]
    frames: _containers.RepeatedCompositeFieldContainer[Command]
    flow: Flow
    def __init__(self, frames: _Optional[_Iterable[_Union[Command, _Mapping]]] = ..., flow: _Optional[_Union[Flow, _Mapping]] = ...) -> None: ...

class Command(_message.Message):
    __slots__ = ("slot", "welcome", "start", "step", "score", "close", "dismiss", "stand_in", "start_again", "aggregate", "measure")
    SLOT_FIELD_NUMBER: _ClassVar[int]
    WELCOME_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    SCORE_FIELD_NUMBER: _ClassVar[int]
    CLOSE_FIELD_NUMBER: _ClassVar[int]
    DISMISS_FIELD_NUMBER: _ClassVar[int]
    STAND_IN_FIELD_NUMBER: _ClassVar[int]
    START_AGAIN_FIELD_NUMBER: _ClassVar[int]
    AGGREGATE_FIELD_NUMBER: _ClassVar[int]
    MEASURE_FIELD_NUMBER: _ClassVar[int]
    slot: int
    welcome: Welcome
    start: Task
    step: Step
    score: Verify
    close: Signal
    dismiss: str
    stand_in: str
    start_again: Signal
    aggregate: bytes
    measure: Signal
    def __init__(self, slot: _Optional[int] = ..., welcome: _Optional[_Union[Welcome, _Mapping]] = ..., start: _Optional[_Union[Task, _Mapping]] = ..., step: _Optional[_Union[Step, _Mapping]] = ..., score: _Optional[_Union[Verify, _Mapping]] = ..., close: _Optional[_Union[Signal, _Mapping]] = ..., dismiss: _Optional[str] = ..., stand_in: _Optional[str] = ..., start_again: _Optional[_Union[Signal, _Mapping]] = ..., aggregate: _Optional[bytes] = ..., measure: _Optional[_Union[Signal, _Mapping]] = ...) -> None: ...

class Step(_message.Message):
    __slots__ = ("number", "client", "request", "call")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    CALL_FIELD_NUMBER: _ClassVar[int]
    number: int
    client: str
    request: int
    call: Call
    def __init__(self, number: _Optional[int] = ..., client: _Optional[str] = ..., request: _Optional[int] = ..., call: _Optional[_Union[Call, _Mapping]] = ...) -> None: ...

class Welcome(_message.Message):
    __slots__ = ("bundle", "source", "sandbox", "reward", "heartbeat", "fenced", "wants_catalog", "open_timeout", "takes_pages", "episode_api", "sandbox_wait", "version", "digest", "snapshot", "sandbox_options")
    BUNDLE_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    REWARD_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_FIELD_NUMBER: _ClassVar[int]
    FENCED_FIELD_NUMBER: _ClassVar[int]
    WANTS_CATALOG_FIELD_NUMBER: _ClassVar[int]
    OPEN_TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    TAKES_PAGES_FIELD_NUMBER: _ClassVar[int]
    EPISODE_API_FIELD_NUMBER: _ClassVar[int]
    SANDBOX_WAIT_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    SANDBOX_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    bundle: str
    source: str
    sandbox: str
    reward: str
    heartbeat: float
    fenced: _containers.RepeatedScalarFieldContainer[int]
    wants_catalog: bool
    open_timeout: float
    takes_pages: bool
    episode_api: bool
    sandbox_wait: float
    version: str
    digest: str
    snapshot: str
    sandbox_options: str
    def __init__(self, bundle: _Optional[str] = ..., source: _Optional[str] = ..., sandbox: _Optional[str] = ..., reward: _Optional[str] = ..., heartbeat: _Optional[float] = ..., fenced: _Optional[_Iterable[int]] = ..., wants_catalog: bool = ..., open_timeout: _Optional[float] = ..., takes_pages: bool = ..., episode_api: bool = ..., sandbox_wait: _Optional[float] = ..., version: _Optional[str] = ..., digest: _Optional[str] = ..., snapshot: _Optional[str] = ..., sandbox_options: _Optional[str] = ...) -> None: ...

class Report(_message.Message):
    __slots__ = ("slot", "step", "tools", "join", "ready", "broken", "leave", "started", "full", "output", "verdict", "failure", "closed", "page", "sandboxes", "load", "server_down")
    SLOT_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    TOOLS_FIELD_NUMBER: _ClassVar[int]
    JOIN_FIELD_NUMBER: _ClassVar[int]
    READY_FIELD_NUMBER: _ClassVar[int]
    BROKEN_FIELD_NUMBER: _ClassVar[int]
    LEAVE_FIELD_NUMBER: _ClassVar[int]
    STARTED_FIELD_NUMBER: _ClassVar[int]
    FULL_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    VERDICT_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    CLOSED_FIELD_NUMBER: _ClassVar[int]
    PAGE_FIELD_NUMBER: _ClassVar[int]
    SANDBOXES_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    SERVER_DOWN_FIELD_NUMBER: _ClassVar[int]
    slot: int
    step: int
    tools: bytes
    join: Join
    ready: Ready
    broken: str
    leave: Signal
    started: Started
    full: Signal
    output: Output
    verdict: Verdict
    failure: Failure
    closed: Signal
    page: Page
    sandboxes: SandboxUsage
    load: Load
    server_down: bool
    def __init__(self, slot: _Optional[int] = ..., step: _Optional[int] = ..., tools: _Optional[bytes] = ..., join: _Optional[_Union[Join, _Mapping]] = ..., ready: _Optional[_Union[Ready, _Mapping]] = ..., broken: _Optional[str] = ..., leave: _Optional[_Union[Signal, _Mapping]] = ..., started: _Optional[_Union[Started, _Mapping]] = ..., full: _Optional[_Union[Signal, _Mapping]] = ..., output: _Optional[_Union[Output, _Mapping]] = ..., verdict: _Optional[_Union[Verdict, _Mapping]] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ..., closed: _Optional[_Union[Signal, _Mapping]] = ..., page: _Optional[_Union[Page, _Mapping]] = ..., sandboxes: _Optional[_Union[SandboxUsage, _Mapping]] = ..., load: _Optional[_Union[Load, _Mapping]] = ..., server_down: bool = ...) -> None: ...

class Load(_message.Message):
    __slots__ = ("allowance", "memory_limit", "memory_available", "memory_when_empty", "memory_of_all", "memory_of_one", "scored", "deployed", "cores", "host_cpu", "own_cpu", "descriptors", "descriptor_limit")
    ALLOWANCE_FIELD_NUMBER: _ClassVar[int]
    MEMORY_LIMIT_FIELD_NUMBER: _ClassVar[int]
    MEMORY_AVAILABLE_FIELD_NUMBER: _ClassVar[int]
    MEMORY_WHEN_EMPTY_FIELD_NUMBER: _ClassVar[int]
    MEMORY_OF_ALL_FIELD_NUMBER: _ClassVar[int]
    MEMORY_OF_ONE_FIELD_NUMBER: _ClassVar[int]
    SCORED_FIELD_NUMBER: _ClassVar[int]
    DEPLOYED_FIELD_NUMBER: _ClassVar[int]
    CORES_FIELD_NUMBER: _ClassVar[int]
    HOST_CPU_FIELD_NUMBER: _ClassVar[int]
    OWN_CPU_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTORS_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTOR_LIMIT_FIELD_NUMBER: _ClassVar[int]
    allowance: str
    memory_limit: int
    memory_available: int
    memory_when_empty: int
    memory_of_all: int
    memory_of_one: int
    scored: int
    deployed: int
    cores: int
    host_cpu: int
    own_cpu: int
    descriptors: int
    descriptor_limit: int
    def __init__(self, allowance: _Optional[str] = ..., memory_limit: _Optional[int] = ..., memory_available: _Optional[int] = ..., memory_when_empty: _Optional[int] = ..., memory_of_all: _Optional[int] = ..., memory_of_one: _Optional[int] = ..., scored: _Optional[int] = ..., deployed: _Optional[int] = ..., cores: _Optional[int] = ..., host_cpu: _Optional[int] = ..., own_cpu: _Optional[int] = ..., descriptors: _Optional[int] = ..., descriptor_limit: _Optional[int] = ...) -> None: ...

class Join(_message.Message):
    __slots__ = ("worker", "bundle", "host", "pid", "slots", "held", "version", "follows", "stands_in_for")
    WORKER_FIELD_NUMBER: _ClassVar[int]
    BUNDLE_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    FOLLOWS_FIELD_NUMBER: _ClassVar[int]
    STANDS_IN_FOR_FIELD_NUMBER: _ClassVar[int]
    worker: str
    bundle: str
    host: str
    pid: int
    slots: int
    held: _containers.RepeatedScalarFieldContainer[int]
    version: str
    follows: bool
    stands_in_for: int
    def __init__(self, worker: _Optional[str] = ..., bundle: _Optional[str] = ..., host: _Optional[str] = ..., pid: _Optional[int] = ..., slots: _Optional[int] = ..., held: _Optional[_Iterable[int]] = ..., version: _Optional[str] = ..., follows: bool = ..., stands_in_for: _Optional[int] = ...) -> None: ...

class FetchRequest(_message.Message):
    __slots__ = ("bundle", "version")
    BUNDLE_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    bundle: str
    version: str
    def __init__(self, bundle: _Optional[str] = ..., version: _Optional[str] = ...) -> None: ...

class FetchResponse(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

class Page(_message.Message):
    __slots__ = ("catalog_digest", "start", "tasks")
    CATALOG_DIGEST_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    TASKS_FIELD_NUMBER: _ClassVar[int]
    catalog_digest: str
    start: int
    tasks: _containers.RepeatedCompositeFieldContainer[Task]
    def __init__(self, catalog_digest: _Optional[str] = ..., start: _Optional[int] = ..., tasks: _Optional[_Iterable[_Union[Task, _Mapping]]] = ...) -> None: ...

class Ready(_message.Message):
    __slots__ = ("digest", "catalog_digest", "catalog", "cores", "catalog_hash")
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    CATALOG_DIGEST_FIELD_NUMBER: _ClassVar[int]
    CATALOG_FIELD_NUMBER: _ClassVar[int]
    CORES_FIELD_NUMBER: _ClassVar[int]
    CATALOG_HASH_FIELD_NUMBER: _ClassVar[int]
    digest: str
    catalog_digest: str
    catalog: Catalog
    cores: int
    catalog_hash: str
    def __init__(self, digest: _Optional[str] = ..., catalog_digest: _Optional[str] = ..., catalog: _Optional[_Union[Catalog, _Mapping]] = ..., cores: _Optional[int] = ..., catalog_hash: _Optional[str] = ...) -> None: ...

class Started(_message.Message):
    __slots__ = ("steps",)
    STEPS_FIELD_NUMBER: _ClassVar[int]
    steps: _containers.RepeatedCompositeFieldContainer[Step]
    def __init__(self, steps: _Optional[_Iterable[_Union[Step, _Mapping]]] = ...) -> None: ...

class DescribeRequest(_message.Message):
    __slots__ = ("bundle", "start")
    BUNDLE_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    bundle: str
    start: int
    def __init__(self, bundle: _Optional[str] = ..., start: _Optional[int] = ...) -> None: ...

class DescribeResponse(_message.Message):
    __slots__ = ("bundle", "catalog", "more", "catalog_digest")
    BUNDLE_FIELD_NUMBER: _ClassVar[int]
    CATALOG_FIELD_NUMBER: _ClassVar[int]
    MORE_FIELD_NUMBER: _ClassVar[int]
    CATALOG_DIGEST_FIELD_NUMBER: _ClassVar[int]
    bundle: str
    catalog: Catalog
    more: bool
    catalog_digest: str
    def __init__(self, bundle: _Optional[str] = ..., catalog: _Optional[_Union[Catalog, _Mapping]] = ..., more: bool = ..., catalog_digest: _Optional[str] = ...) -> None: ...

class StatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StatusResponse(_message.Message):
    __slots__ = ("bundles", "workers", "draining", "total_capacity", "journal_error", "at", "incidents", "strays")
    BUNDLES_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    TOTAL_CAPACITY_FIELD_NUMBER: _ClassVar[int]
    JOURNAL_ERROR_FIELD_NUMBER: _ClassVar[int]
    AT_FIELD_NUMBER: _ClassVar[int]
    INCIDENTS_FIELD_NUMBER: _ClassVar[int]
    STRAYS_FIELD_NUMBER: _ClassVar[int]
    bundles: _containers.RepeatedCompositeFieldContainer[BundleStatus]
    workers: _containers.RepeatedCompositeFieldContainer[WorkerStatus]
    draining: bool
    total_capacity: int
    journal_error: str
    at: float
    incidents: _containers.RepeatedCompositeFieldContainer[Incident]
    strays: Usage
    def __init__(self, bundles: _Optional[_Iterable[_Union[BundleStatus, _Mapping]]] = ..., workers: _Optional[_Iterable[_Union[WorkerStatus, _Mapping]]] = ..., draining: bool = ..., total_capacity: _Optional[int] = ..., journal_error: _Optional[str] = ..., at: _Optional[float] = ..., incidents: _Optional[_Iterable[_Union[Incident, _Mapping]]] = ..., strays: _Optional[_Union[Usage, _Mapping]] = ...) -> None: ...

class Incident(_message.Message):
    __slots__ = ("kind", "bundle", "count", "first_ago", "latest_ago", "detail", "episode")
    KIND_FIELD_NUMBER: _ClassVar[int]
    BUNDLE_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    FIRST_AGO_FIELD_NUMBER: _ClassVar[int]
    LATEST_AGO_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    EPISODE_FIELD_NUMBER: _ClassVar[int]
    kind: str
    bundle: str
    count: int
    first_ago: float
    latest_ago: float
    detail: str
    episode: str
    def __init__(self, kind: _Optional[str] = ..., bundle: _Optional[str] = ..., count: _Optional[int] = ..., first_ago: _Optional[float] = ..., latest_ago: _Optional[float] = ..., detail: _Optional[str] = ..., episode: _Optional[str] = ...) -> None: ...

class BundleStatus(_message.Message):
    __slots__ = ("name", "capacity", "usage", "jobs", "failing", "source_full", "retiring", "idle_timeout", "advice", "version", "earlier_versions", "condition", "failing_task_count", "failing_tasks", "replay", "sized_by", "episode_memory")
    class EarlierVersionsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    CAPACITY_FIELD_NUMBER: _ClassVar[int]
    USAGE_FIELD_NUMBER: _ClassVar[int]
    JOBS_FIELD_NUMBER: _ClassVar[int]
    FAILING_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FULL_FIELD_NUMBER: _ClassVar[int]
    RETIRING_FIELD_NUMBER: _ClassVar[int]
    IDLE_TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    ADVICE_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    EARLIER_VERSIONS_FIELD_NUMBER: _ClassVar[int]
    CONDITION_FIELD_NUMBER: _ClassVar[int]
    FAILING_TASK_COUNT_FIELD_NUMBER: _ClassVar[int]
    FAILING_TASKS_FIELD_NUMBER: _ClassVar[int]
    REPLAY_FIELD_NUMBER: _ClassVar[int]
    SIZED_BY_FIELD_NUMBER: _ClassVar[int]
    EPISODE_MEMORY_FIELD_NUMBER: _ClassVar[int]
    name: str
    capacity: int
    usage: Usage
    jobs: _containers.RepeatedCompositeFieldContainer[JobStatus]
    failing: str
    source_full: bool
    retiring: bool
    idle_timeout: float
    advice: str
    version: str
    earlier_versions: _containers.ScalarMap[str, int]
    condition: str
    failing_task_count: int
    failing_tasks: _containers.RepeatedCompositeFieldContainer[FailingTask]
    replay: bool
    sized_by: str
    episode_memory: int
    def __init__(self, name: _Optional[str] = ..., capacity: _Optional[int] = ..., usage: _Optional[_Union[Usage, _Mapping]] = ..., jobs: _Optional[_Iterable[_Union[JobStatus, _Mapping]]] = ..., failing: _Optional[str] = ..., source_full: bool = ..., retiring: bool = ..., idle_timeout: _Optional[float] = ..., advice: _Optional[str] = ..., version: _Optional[str] = ..., earlier_versions: _Optional[_Mapping[str, int]] = ..., condition: _Optional[str] = ..., failing_task_count: _Optional[int] = ..., failing_tasks: _Optional[_Iterable[_Union[FailingTask, _Mapping]]] = ..., replay: bool = ..., sized_by: _Optional[str] = ..., episode_memory: _Optional[int] = ...) -> None: ...

class FailingTask(_message.Message):
    __slots__ = ("name", "first_ago", "latest_reason")
    NAME_FIELD_NUMBER: _ClassVar[int]
    FIRST_AGO_FIELD_NUMBER: _ClassVar[int]
    LATEST_REASON_FIELD_NUMBER: _ClassVar[int]
    name: str
    first_ago: float
    latest_reason: str
    def __init__(self, name: _Optional[str] = ..., first_ago: _Optional[float] = ..., latest_reason: _Optional[str] = ...) -> None: ...

class JobStatus(_message.Message):
    __slots__ = ("name", "weight", "cap", "usage")
    NAME_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    CAP_FIELD_NUMBER: _ClassVar[int]
    USAGE_FIELD_NUMBER: _ClassVar[int]
    name: str
    weight: float
    cap: int
    usage: Usage
    def __init__(self, name: _Optional[str] = ..., weight: _Optional[float] = ..., cap: _Optional[int] = ..., usage: _Optional[_Union[Usage, _Mapping]] = ...) -> None: ...

class Usage(_message.Message):
    __slots__ = ("slots", "idle", "oldest_idle", "queued", "held", "oldest_wait", "scored", "mean_reward", "masked", "seconds", "recent_seconds", "calls", "replays", "lent", "last_episodes", "last_minutes", "recent_reward")
    class SlotsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class SecondsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    class RecentSecondsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    IDLE_FIELD_NUMBER: _ClassVar[int]
    OLDEST_IDLE_FIELD_NUMBER: _ClassVar[int]
    QUEUED_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    OLDEST_WAIT_FIELD_NUMBER: _ClassVar[int]
    SCORED_FIELD_NUMBER: _ClassVar[int]
    MEAN_REWARD_FIELD_NUMBER: _ClassVar[int]
    MASKED_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    RECENT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    CALLS_FIELD_NUMBER: _ClassVar[int]
    REPLAYS_FIELD_NUMBER: _ClassVar[int]
    LENT_FIELD_NUMBER: _ClassVar[int]
    LAST_EPISODES_FIELD_NUMBER: _ClassVar[int]
    LAST_MINUTES_FIELD_NUMBER: _ClassVar[int]
    RECENT_REWARD_FIELD_NUMBER: _ClassVar[int]
    slots: _containers.ScalarMap[str, int]
    idle: int
    oldest_idle: float
    queued: int
    held: int
    oldest_wait: float
    scored: int
    mean_reward: float
    masked: _containers.RepeatedCompositeFieldContainer[Masked]
    seconds: _containers.ScalarMap[str, float]
    recent_seconds: _containers.ScalarMap[str, float]
    calls: int
    replays: int
    lent: int
    last_episodes: MaskRate
    last_minutes: MaskRate
    recent_reward: float
    def __init__(self, slots: _Optional[_Mapping[str, int]] = ..., idle: _Optional[int] = ..., oldest_idle: _Optional[float] = ..., queued: _Optional[int] = ..., held: _Optional[int] = ..., oldest_wait: _Optional[float] = ..., scored: _Optional[int] = ..., mean_reward: _Optional[float] = ..., masked: _Optional[_Iterable[_Union[Masked, _Mapping]]] = ..., seconds: _Optional[_Mapping[str, float]] = ..., recent_seconds: _Optional[_Mapping[str, float]] = ..., calls: _Optional[int] = ..., replays: _Optional[int] = ..., lent: _Optional[int] = ..., last_episodes: _Optional[_Union[MaskRate, _Mapping]] = ..., last_minutes: _Optional[_Union[MaskRate, _Mapping]] = ..., recent_reward: _Optional[float] = ...) -> None: ...

class MaskRate(_message.Message):
    __slots__ = ("ended", "masked", "first_ago")
    ENDED_FIELD_NUMBER: _ClassVar[int]
    MASKED_FIELD_NUMBER: _ClassVar[int]
    FIRST_AGO_FIELD_NUMBER: _ClassVar[int]
    ended: int
    masked: int
    first_ago: float
    def __init__(self, ended: _Optional[int] = ..., masked: _Optional[int] = ..., first_ago: _Optional[float] = ...) -> None: ...

class Masked(_message.Message):
    __slots__ = ("kind", "count", "latest_reason", "latest_episode", "latest_ago")
    KIND_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    LATEST_REASON_FIELD_NUMBER: _ClassVar[int]
    LATEST_EPISODE_FIELD_NUMBER: _ClassVar[int]
    LATEST_AGO_FIELD_NUMBER: _ClassVar[int]
    kind: str
    count: int
    latest_reason: str
    latest_episode: str
    latest_ago: float
    def __init__(self, kind: _Optional[str] = ..., count: _Optional[int] = ..., latest_reason: _Optional[str] = ..., latest_episode: _Optional[str] = ..., latest_ago: _Optional[float] = ...) -> None: ...

class WorkerStatus(_message.Message):
    __slots__ = ("id", "bundle", "host", "pid", "slots", "held", "health", "version", "silent_for", "sandboxes")
    ID_FIELD_NUMBER: _ClassVar[int]
    BUNDLE_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    HEALTH_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    SILENT_FOR_FIELD_NUMBER: _ClassVar[int]
    SANDBOXES_FIELD_NUMBER: _ClassVar[int]
    id: str
    bundle: str
    host: str
    pid: int
    slots: int
    held: int
    health: str
    version: str
    silent_for: float
    sandboxes: SandboxUsage
    def __init__(self, id: _Optional[str] = ..., bundle: _Optional[str] = ..., host: _Optional[str] = ..., pid: _Optional[int] = ..., slots: _Optional[int] = ..., held: _Optional[int] = ..., health: _Optional[str] = ..., version: _Optional[str] = ..., silent_for: _Optional[float] = ..., sandboxes: _Optional[_Union[SandboxUsage, _Mapping]] = ...) -> None: ...

class SandboxUsage(_message.Message):
    __slots__ = ("count", "processes", "memory", "most_memory", "disk", "most_disk")
    COUNT_FIELD_NUMBER: _ClassVar[int]
    PROCESSES_FIELD_NUMBER: _ClassVar[int]
    MEMORY_FIELD_NUMBER: _ClassVar[int]
    MOST_MEMORY_FIELD_NUMBER: _ClassVar[int]
    DISK_FIELD_NUMBER: _ClassVar[int]
    MOST_DISK_FIELD_NUMBER: _ClassVar[int]
    count: int
    processes: int
    memory: float
    most_memory: float
    disk: float
    most_disk: float
    def __init__(self, count: _Optional[int] = ..., processes: _Optional[int] = ..., memory: _Optional[float] = ..., most_memory: _Optional[float] = ..., disk: _Optional[float] = ..., most_disk: _Optional[float] = ...) -> None: ...

class WarmRequest(_message.Message):
    __slots__ = ("bundle", "split", "tasks", "copies")
    BUNDLE_FIELD_NUMBER: _ClassVar[int]
    SPLIT_FIELD_NUMBER: _ClassVar[int]
    TASKS_FIELD_NUMBER: _ClassVar[int]
    COPIES_FIELD_NUMBER: _ClassVar[int]
    bundle: str
    split: str
    tasks: _containers.RepeatedCompositeFieldContainer[Task]
    copies: int
    def __init__(self, bundle: _Optional[str] = ..., split: _Optional[str] = ..., tasks: _Optional[_Iterable[_Union[Task, _Mapping]]] = ..., copies: _Optional[int] = ...) -> None: ...

class WarmResponse(_message.Message):
    __slots__ = ("episodes",)
    EPISODES_FIELD_NUMBER: _ClassVar[int]
    episodes: int
    def __init__(self, episodes: _Optional[int] = ...) -> None: ...

class DrainRequest(_message.Message):
    __slots__ = ("timeout",)
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    timeout: float
    def __init__(self, timeout: _Optional[float] = ...) -> None: ...

class DrainResponse(_message.Message):
    __slots__ = ("open",)
    OPEN_FIELD_NUMBER: _ClassVar[int]
    open: int
    def __init__(self, open: _Optional[int] = ...) -> None: ...

class CancelRequest(_message.Message):
    __slots__ = ("episode", "job")
    EPISODE_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    episode: str
    job: str
    def __init__(self, episode: _Optional[str] = ..., job: _Optional[str] = ...) -> None: ...

class CancelResponse(_message.Message):
    __slots__ = ("cancelled",)
    CANCELLED_FIELD_NUMBER: _ClassVar[int]
    cancelled: int
    def __init__(self, cancelled: _Optional[int] = ...) -> None: ...

class ReloadRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ReloadResponse(_message.Message):
    __slots__ = ("changes",)
    CHANGES_FIELD_NUMBER: _ClassVar[int]
    changes: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, changes: _Optional[_Iterable[str]] = ...) -> None: ...

class ListEpisodesRequest(_message.Message):
    __slots__ = ("episode", "bundle", "job", "failed", "since", "limit", "task", "min_reward", "max_reward", "until")
    EPISODE_FIELD_NUMBER: _ClassVar[int]
    BUNDLE_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    FAILED_FIELD_NUMBER: _ClassVar[int]
    SINCE_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    MIN_REWARD_FIELD_NUMBER: _ClassVar[int]
    MAX_REWARD_FIELD_NUMBER: _ClassVar[int]
    UNTIL_FIELD_NUMBER: _ClassVar[int]
    episode: str
    bundle: str
    job: str
    failed: bool
    since: float
    limit: int
    task: str
    min_reward: float
    max_reward: float
    until: float
    def __init__(self, episode: _Optional[str] = ..., bundle: _Optional[str] = ..., job: _Optional[str] = ..., failed: bool = ..., since: _Optional[float] = ..., limit: _Optional[int] = ..., task: _Optional[str] = ..., min_reward: _Optional[float] = ..., max_reward: _Optional[float] = ..., until: _Optional[float] = ...) -> None: ...

class ListEpisodesResponse(_message.Message):
    __slots__ = ("episode", "events")
    EPISODE_FIELD_NUMBER: _ClassVar[int]
    EVENTS_FIELD_NUMBER: _ClassVar[int]
    episode: str
    events: _containers.RepeatedCompositeFieldContainer[Event]
    def __init__(self, episode: _Optional[str] = ..., events: _Optional[_Iterable[_Union[Event, _Mapping]]] = ...) -> None: ...

class ListTasksRequest(_message.Message):
    __slots__ = ("bundle", "job", "since", "until", "by_job", "period", "limit", "by_digest")
    BUNDLE_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    SINCE_FIELD_NUMBER: _ClassVar[int]
    UNTIL_FIELD_NUMBER: _ClassVar[int]
    BY_JOB_FIELD_NUMBER: _ClassVar[int]
    PERIOD_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    BY_DIGEST_FIELD_NUMBER: _ClassVar[int]
    bundle: str
    job: str
    since: float
    until: float
    by_job: bool
    period: float
    limit: int
    by_digest: bool
    def __init__(self, bundle: _Optional[str] = ..., job: _Optional[str] = ..., since: _Optional[float] = ..., until: _Optional[float] = ..., by_job: bool = ..., period: _Optional[float] = ..., limit: _Optional[int] = ..., by_digest: bool = ...) -> None: ...

class ListTasksResponse(_message.Message):
    __slots__ = ("results", "total", "findings")
    class FindingsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    FINDINGS_FIELD_NUMBER: _ClassVar[int]
    results: _containers.RepeatedCompositeFieldContainer[TaskResult]
    total: int
    findings: _containers.ScalarMap[str, int]
    def __init__(self, results: _Optional[_Iterable[_Union[TaskResult, _Mapping]]] = ..., total: _Optional[int] = ..., findings: _Optional[_Mapping[str, int]] = ...) -> None: ...

class TaskResult(_message.Message):
    __slots__ = ("bundle", "split", "task", "job", "since", "scored", "masked", "mean", "spread", "lowest", "highest", "finding", "failure", "digest")
    BUNDLE_FIELD_NUMBER: _ClassVar[int]
    SPLIT_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    SINCE_FIELD_NUMBER: _ClassVar[int]
    SCORED_FIELD_NUMBER: _ClassVar[int]
    MASKED_FIELD_NUMBER: _ClassVar[int]
    MEAN_FIELD_NUMBER: _ClassVar[int]
    SPREAD_FIELD_NUMBER: _ClassVar[int]
    LOWEST_FIELD_NUMBER: _ClassVar[int]
    HIGHEST_FIELD_NUMBER: _ClassVar[int]
    FINDING_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    bundle: str
    split: str
    task: str
    job: str
    since: float
    scored: int
    masked: int
    mean: float
    spread: float
    lowest: float
    highest: float
    finding: str
    failure: Failure
    digest: str
    def __init__(self, bundle: _Optional[str] = ..., split: _Optional[str] = ..., task: _Optional[str] = ..., job: _Optional[str] = ..., since: _Optional[float] = ..., scored: _Optional[int] = ..., masked: _Optional[int] = ..., mean: _Optional[float] = ..., spread: _Optional[float] = ..., lowest: _Optional[float] = ..., highest: _Optional[float] = ..., finding: _Optional[str] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ..., digest: _Optional[str] = ...) -> None: ...

class Event(_message.Message):
    __slots__ = ("at", "seeded", "placed", "started", "called", "answered", "assumed_resend", "requeued", "scoring", "ended", "rebuilding", "texts")
    AT_FIELD_NUMBER: _ClassVar[int]
    SEEDED_FIELD_NUMBER: _ClassVar[int]
    PLACED_FIELD_NUMBER: _ClassVar[int]
    STARTED_FIELD_NUMBER: _ClassVar[int]
    CALLED_FIELD_NUMBER: _ClassVar[int]
    ANSWERED_FIELD_NUMBER: _ClassVar[int]
    ASSUMED_RESEND_FIELD_NUMBER: _ClassVar[int]
    REQUEUED_FIELD_NUMBER: _ClassVar[int]
    SCORING_FIELD_NUMBER: _ClassVar[int]
    ENDED_FIELD_NUMBER: _ClassVar[int]
    REBUILDING_FIELD_NUMBER: _ClassVar[int]
    TEXTS_FIELD_NUMBER: _ClassVar[int]
    at: float
    seeded: Seeded
    placed: Placed
    started: Signal
    called: Step
    answered: Answered
    assumed_resend: bool
    requeued: Failure
    scoring: Signal
    ended: Verdict
    rebuilding: Signal
    texts: Texts
    def __init__(self, at: _Optional[float] = ..., seeded: _Optional[_Union[Seeded, _Mapping]] = ..., placed: _Optional[_Union[Placed, _Mapping]] = ..., started: _Optional[_Union[Signal, _Mapping]] = ..., called: _Optional[_Union[Step, _Mapping]] = ..., answered: _Optional[_Union[Answered, _Mapping]] = ..., assumed_resend: bool = ..., requeued: _Optional[_Union[Failure, _Mapping]] = ..., scoring: _Optional[_Union[Signal, _Mapping]] = ..., ended: _Optional[_Union[Verdict, _Mapping]] = ..., rebuilding: _Optional[_Union[Signal, _Mapping]] = ..., texts: _Optional[_Union[Texts, _Mapping]] = ...) -> None: ...

class Texts(_message.Message):
    __slots__ = ("system_prompt", "prompt", "output", "reply")
    SYSTEM_PROMPT_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    REPLY_FIELD_NUMBER: _ClassVar[int]
    system_prompt: str
    prompt: str
    output: str
    reply: str
    def __init__(self, system_prompt: _Optional[str] = ..., prompt: _Optional[str] = ..., output: _Optional[str] = ..., reply: _Optional[str] = ...) -> None: ...

class Seeded(_message.Message):
    __slots__ = ("seed", "fingerprint", "replay", "version", "transcript_room")
    SEED_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    REPLAY_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    TRANSCRIPT_ROOM_FIELD_NUMBER: _ClassVar[int]
    seed: Seed
    fingerprint: str
    replay: bool
    version: str
    transcript_room: int
    def __init__(self, seed: _Optional[_Union[Seed, _Mapping]] = ..., fingerprint: _Optional[str] = ..., replay: bool = ..., version: _Optional[str] = ..., transcript_room: _Optional[int] = ...) -> None: ...

class Placed(_message.Message):
    __slots__ = ("worker", "slot")
    WORKER_FIELD_NUMBER: _ClassVar[int]
    SLOT_FIELD_NUMBER: _ClassVar[int]
    worker: str
    slot: int
    def __init__(self, worker: _Optional[str] = ..., slot: _Optional[int] = ...) -> None: ...

class Answered(_message.Message):
    __slots__ = ("step", "digest", "is_error", "kept", "text_hash")
    STEP_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    IS_ERROR_FIELD_NUMBER: _ClassVar[int]
    KEPT_FIELD_NUMBER: _ClassVar[int]
    TEXT_HASH_FIELD_NUMBER: _ClassVar[int]
    step: int
    digest: bytes
    is_error: bool
    kept: int
    text_hash: int
    def __init__(self, step: _Optional[int] = ..., digest: _Optional[bytes] = ..., is_error: bool = ..., kept: _Optional[int] = ..., text_hash: _Optional[int] = ...) -> None: ...
