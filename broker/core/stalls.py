"""Finds a Gym server that verifies in groups, and has not said so.

Its verifies hold the slots that the rest of their group waits for. From outside that looks like a slow verifier, whose
capacity should hold. So a job's slots are lent only when every one of them has been scoring for long, while others
wait: for twice as long as the quickest verify so far, within a twentieth and a quarter of `call-timeout`.
"""

import logging
from collections import defaultdict

from broker.core.bundles import Served
from broker.pool.pool import Pool
from broker.pool.queue import Account
from broker.pool.state import Bundle, Slot, SlotState

_TIMES_THE_QUICKEST = 2
_LEAST_PATIENCE = 1 / 20
_MOST_PATIENCE = 1 / 4
"""As parts of `call-timeout`."""
_WARNING = (
    "every slot of a job has been scoring for %.0f s, so more are let in, in case the server verifies in groups. "
    "If it does, raise --capacity, or give its verify request a field _ng_group_id, which spares this wait."
)

log = logging.getLogger(__name__)


def lend_stalled_slots(pool: Pool, served: Served, now: float) -> None:
    bundle = served.pooled
    patience = _patience(bundle)
    for account, slots in _long_scoring(bundle, now - patience).items():
        if len(slots) == account.held and pool.is_wanted(bundle, account.job):
            log.warning(_WARNING, patience, extra={"bundle": served.name, "job": account.job.name})
            pool.lend(slots, now)


def _patience(bundle: Bundle) -> float:
    timeout = bundle.limits.call_timeout
    usual = _TIMES_THE_QUICKEST * (bundle.quickest_scoring or 0)
    return min(max(usual, timeout * _LEAST_PATIENCE), timeout * _MOST_PATIENCE)


def _long_scoring(bundle: Bundle, begun_by: float) -> dict[Account, list[Slot]]:
    found: dict[Account, list[Slot]] = defaultdict(list)
    for episode, since in bundle.busy.since.items():
        if since > begun_by:
            break
        slot = episode.slot
        if slot and slot.state is SlotState.SCORING and not slot.is_lent:
            found[episode.account].append(slot)
    return found
