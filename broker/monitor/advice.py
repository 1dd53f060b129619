"""One line on why a bundle's rollouts wait, and what to change. Nothing is said unless the cause is plain."""

from broker.wire import broker_pb2 as pb


def advise(bundle: pb.BundleStatus, status: pb.StatusResponse) -> str:
    if bundle.failing:
        return f"Episodes cannot start: {bundle.failing}"
    if not bundle.capacity:
        return "No worker is ready. Start one with `episode-broker worker`, or raise --workers."
    return ""
