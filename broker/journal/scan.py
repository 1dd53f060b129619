"""A process that answers one question about a journal: `python -m broker.journal.scan FOLDER TYPE QUESTION`.

The question is a message of that type, in hexadecimal. Answers leave on standard output, each after its length, and an
error on standard error, as one line. Damage has an exit status of its own, and only its cause is printed.
"""

import contextlib
import struct
import sys
from collections.abc import Iterator
from pathlib import Path

from google.protobuf.message import Message

from broker.episodes import BrokerError
from broker.journal.episodes import list_episodes
from broker.journal.file import Damaged
from broker.journal.store import Store
from broker.journal.tasks import list_tasks
from broker.wire import broker_pb2 as pb

LENGTH = struct.Struct("<I")
DAMAGED = 3


def main() -> None:
    folder, type_name, question = sys.argv[1:]
    try:
        with contextlib.closing(Store(Path(folder))) as store:
            for answer in _answers(store, type_name, bytes.fromhex(question)):
                written = answer.SerializeToString()
                sys.stdout.buffer.write(LENGTH.pack(len(written)) + written)
    except Damaged as damage:
        print(damage.cause, file=sys.stderr)
        sys.exit(DAMAGED)
    except BrokerError as error:
        sys.exit(str(error))


def _answers(store: Store, type_name: str, question: bytes) -> Iterator[Message]:
    if type_name == pb.ListTasksRequest.DESCRIPTOR.name:
        return list_tasks(store, pb.ListTasksRequest.FromString(question))
    return list_episodes(store, pb.ListEpisodesRequest.FromString(question))


if __name__ == "__main__":
    main()
