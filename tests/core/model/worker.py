"""A worker as the proto describes one. Its reward shows any call that is lost, doubled or out of order."""

from dataclasses import dataclass, field

from broker.episodes import Kind, Tool
from broker.wire import broker_pb2 as pb
from broker.wire import codec

TASKS = 4
TOOLS = codec.encode_tools([Tool("add")])


def reward_for(index, amounts, edition=0):
    total = 0
    for amount in amounts:
        total = total * 3 + amount
    return total + index / 10 + 1000 * edition


@dataclass
class Deployment:
    index: int
    edition: int
    doing: pb.Command | None
    started: bool = False
    steps: list = field(default_factory=list)
    output: pb.Report | None = None
    outcome: pb.Report | None = None

    @property
    def reward(self):
        return reward_for(self.index, [int(step.call.arguments) for step in self.steps], self.edition)


class Worker:
    def __init__(self, world, name, bundle, version="", follows=False, stands_in_for=0):
        self.world = world
        self.name = name
        self.bundle = bundle
        self.version = version
        self.follows = follows
        self.stands_in_for = stands_in_for
        self.pid = next(world.numbers)
        self.deployments = {}
        self.busy = {}
        """The slots that have something to finish, in order."""
        self.aggregates = []
        """The commands that it has been given."""
        self.load = {}
        """What it reports of its host. With nothing, it does not follow that."""
        self.wire = None
        self.ready = False
        self.reported = []

    def connect(self):
        self.wire = self.world.dial(self)
        self.ready = False
        self.reported = []
        role = {"version": self.version, "follows": self.follows, "stands_in_for": self.stands_in_for, "pid": self.pid}
        self.wire.up.append(
            pb.Report(join=pb.Join(worker=self.name, bundle=self.bundle, held=self.deployments, **role))
        )

    def report(self, report):
        if self.wire and self.ready:
            self.wire.up.append(report)
            self.reported.append(report)

    def report_load(self):
        deployed = sum(each.started for each in self.deployments.values())
        self.wire.up.append(pb.Report(load=pb.Load(**self.load, deployed=deployed)))

    def receive(self, command):
        kind = command.WhichOneof("kind")
        deployment = self.deployments.get(command.slot)
        if kind == "welcome":
            self._get_ready(command.welcome)
        elif kind == "dismiss":
            self.world.end(self)
        elif kind == "stand_in":
            if not any(
                (each.stands_in_for, each.version) == (self.pid, command.stand_in) for each in self.world.workers
            ):
                self.world.add_worker(self.bundle, version=command.stand_in, stands_in_for=self.pid)
        elif kind == "start_again":
            self.world.end(self)
            self.world.add_worker(self.bundle, follows=True).pid = self.pid
        elif kind == "measure":
            self.report_load()
        elif kind == "aggregate":
            self.aggregates.append(command)
        elif deployment:
            self._take(deployment, command, kind)
        elif kind == "start":
            self.deployments[command.slot] = Deployment(command.start.index, self.world.editions[self.version], command)
            self.busy[command.slot] = None
            self.world.deploys += 1
        elif kind == "close":
            self.report(pb.Report(slot=command.slot, closed={}))
        else:
            self.report(pb.Report(slot=command.slot, failure=pb.Failure(kind=Kind.LOST)))

    def finish(self, slot, trouble=None):
        """Ends what the slot is doing. `trouble` is a kind of failure, or "full"."""
        deployment = self.deployments[slot]
        kind = deployment.doing.WhichOneof("kind")
        deployment.doing = None
        del self.busy[slot]
        if kind == "close":
            del self.deployments[slot]
            report = pb.Report(closed={})
        elif trouble == "full" and kind == "start":
            report = deployment.outcome = pb.Report(full={})
        elif trouble not in (None, "full"):
            report = deployment.outcome = pb.Report(failure=pb.Failure(kind=trouble, reason="it broke."))
        elif kind == "start":
            deployment.started = True
            report = pb.Report(tools=TOOLS, started={})
        elif kind == "step":
            output = pb.Output(text=str(deployment.reward))
            report = deployment.output = pb.Report(step=len(deployment.steps), output=output)
        else:
            components = dict.fromkeys(self.world.components[:1], deployment.reward)
            report = deployment.outcome = pb.Report(verdict=pb.Verdict(reward=deployment.reward, components=components))
        report.slot = slot
        self.report(report)

    def _get_ready(self, welcome):
        if self.load:
            self.report_load()
        for slot in welcome.fenced:
            self.deployments.pop(slot, None)
            self.busy.pop(slot, None)
        self.ready = True
        self.version = self.version or welcome.version
        tasks = [pb.Task(split="all", index=index) for index in range(TASKS)]
        catalog = pb.Catalog(tasks=tasks, components=self.world.declared, in_groups=self.world.in_groups)
        digest = f"edition {self.world.editions[self.version]}"
        self.wire.up.append(pb.Report(ready=pb.Ready(digest=digest, catalog=catalog)))

    def _take(self, deployment, command, kind):
        if kind == "close":
            self._begin(deployment, command)
        elif kind == "start" and deployment.started:
            self.report(pb.Report(slot=command.slot, tools=TOOLS, started=pb.Started(steps=deployment.steps)))
        elif kind == "step" and command.step.number == len(deployment.steps) and deployment.output:
            assert command.step.call == deployment.steps[-1].call, "two calls were given one step"
            self.report(deployment.output)
        elif kind == "step" and deployment.outcome and deployment.outcome.HasField("verdict"):
            deployment.outcome = pb.Report(slot=command.slot, failure=pb.Failure(kind=Kind.UNCERTAIN_CALL))
            self.report(deployment.outcome)
        elif deployment.outcome:
            self.report(deployment.outcome)
        elif not deployment.doing:
            self._begin(deployment, command)
            if kind == "step":
                self._run(deployment, command.step)

    def _begin(self, deployment, command):
        deployment.doing = command
        self.busy[command.slot] = None

    def _run(self, deployment, step):
        assert step.number == len(deployment.steps) + 1, "a step was skipped"
        made = self.world.calls_made
        if call := made.get((step.client, step.request)):  # else it is from a transcript
            already = [made.get((earlier.client, earlier.request)) for earlier in deployment.steps]
            assert call not in already, "a call ran twice"
        deployment.steps.append(step)
        deployment.output = None
