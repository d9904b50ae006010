"""Join the results of Harbor or tau-bench to the journals that the server wrote while they ran."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from guardrail.trajectory.dialects import ParsedMessage, parse_message
from guardrail.trajectory.readers import harbor, tau
from guardrail.trajectory.readers.records import records_in
from guardrail.trajectory.recorded import RecordedRun
from guardrail.trajectory.split import spans

Turns = list[RecordedRun]  # the runs of one conversation, which share a run id
Said = set[tuple[str, str]]  # a role and its text, or "call" and a call's id


def is_harness_results(path: Path) -> bool:
    """Whether `path` is a folder, such as a Harbor job, or a file of tau-bench's results."""
    if not path.is_file():  # a pipe can be read only once
        return path.is_dir()
    value = next((record.value for record in records_in(path)), None)
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and (tau.is_run(first) or tau.is_results(first))


def conversations_of(journals: Iterable[RecordedRun]) -> list[Turns]:
    by_id: dict[str, Turns] = defaultdict(list)
    for run in sorted(journals, key=lambda run: run.started or ""):
        by_id[run.run_id].append(run)
    return list(by_id.values())


def join(conversations: Sequence[Turns], results: Sequence[RecordedRun]) -> list[tuple[Turns, RecordedRun]]:
    """Pair conversations with `results`, one to one: by name, or for tau-bench by what was said."""
    named = {result.run_id: at for at, result in enumerate(results)}
    candidates = [
        (mine, named[name])
        for mine, turns in enumerate(conversations)
        if (name := harbor.trial_named_by(turns[0].run_id)) in named
    ]
    pairs: dict[int, int] = {}
    taken: set[int] = set()
    for mine, theirs in [*candidates, *_alike(conversations, results)]:
        if mine not in pairs and theirs not in taken:
            pairs[mine] = theirs
            taken.add(theirs)
    return [(conversations[mine], results[theirs]) for mine, theirs in sorted(pairs.items())]


def _alike(conversations: Sequence[Turns], results: Sequence[RecordedRun]) -> list[tuple[int, int]]:
    """The indexes of each conversation and simulation that share most of what was said, most alike first.

    They are never equal: the server does not see the last message, and tau-bench does not see the guard's.
    Call ids alone would not do, since some simulations make no call and some providers repeat their ids.
    """
    simulations = {
        at: _said(map(parse_message, result.messages))
        for at, result in enumerate(results)
        if (result.benchmark or "").startswith("tau")
    }
    holders: dict[tuple[str, str], list[int]] = defaultdict(list)
    for theirs, said in simulations.items():
        for item in said:
            holders[item].append(theirs)
    scored = []
    for mine, turns in enumerate(conversations if simulations else ()):
        said = _said(message for turn in turns for message in _own_messages(turn))
        for theirs, shared in Counter(at for item in said for at in holders.get(item, ())).items():
            if 2 * shared > len(simulations[theirs]):
                scored.append((-shared / len(said | simulations[theirs]), mine, theirs))
    return [(mine, theirs) for _, mine, theirs in sorted(scored)]


def _own_messages(journal: RecordedRun) -> Iterable[ParsedMessage]:
    """Each step's reply and what prompted it, without the earlier turns that the first step repeats."""
    for step in journal.guarded.steps if journal.guarded else ():
        *earlier, last = spans(step.messages)
        yield from earlier[-1].parsed[earlier[-1].replies :] if earlier else ()
        yield from last.parsed


def _said(messages: Iterable[ParsedMessage]) -> Said:
    said: Said = set()
    for message in messages:
        if message.role in ("user", "assistant") and (text := message.text.strip()):
            said.add((message.role, text))
        said.update(("call", request.id) for request in message.requests if request.id)
    return said
