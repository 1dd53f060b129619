"""The page of one episode."""

from broker.journal.episodes import list_episodes
from broker.journal.store import Store
from broker.monitor.conversation import conversation_of
from broker.monitor.explorer.episodes import address_of_task
from broker.monitor.explorer.markup import Page, element, link
from broker.wire import broker_pb2 as pb


def transcript_page(store: Store, episode: str) -> Page:
    found = next(list_episodes(store, pb.ListEpisodesRequest(episode=episode)), None) if episode else None
    if found is None:
        return Page(404, "No such episode", [element("p", "Another broker played it, or it has been forgotten.")])
    seed = found.events[0].seeded.seed
    conversation = conversation_of(found)
    facts = element("dl", classes="facts")
    for name, fact in conversation.facts.items():
        shown = link(fact, address_of_task(seed)) if name == "task" else fact
        facts.extend([element("dt", name), element("dd", shown)])
    turns = element("ul", classes="conversation")
    for turn in conversation.turns:
        said = element("pre", "\n".join(turn.lines))
        cells = (element("time", turn.after), element("b", turn.speaker), said)
        turns.append(element("li", *cells, classes=f"by-{turn.speaker}"))
    return Page(200, "Transcript", [facts, turns], seed.bundle)
