"""A node for a hand-built LangGraph `StateGraph`."""

from functools import partial
from typing import Annotated, Any, TypedDict, Unpack

from guardrail.errors import InputError, unknown
from guardrail.guard import Guard
from guardrail.util.threads import in_thread

from ._extras import needs
from ._graphs import Visits
from ._setup import Options, Setup

with needs("langgraph"):
    from langchain_core.runnables import RunnableLambda
    from langgraph.channels import LastValue
    from langgraph.graph import END, StateGraph
    from langgraph.managed.is_last_step import RemainingStepsManager
    from langgraph.runtime import get_runtime
    from langgraph.types import Command, Overwrite

NODE = "guardrail"


class _State(TypedDict, total=False):
    """As the node's input, this adds its own two keys to the graph. They stay out of the graph's output."""

    messages: list[Any]
    guardrail: dict[str, Any]
    guardrail_steps_left: Annotated[int, RemainingStepsManager]


def add_guardrail(
    graph: StateGraph[Any, Any, Any, Any],
    guard: Guard,
    *,
    model: str,
    end: str = END,
    drop_block: bool = False,
    **options: Unpack[Options],
) -> None:
    """Add the node `guardrail` to a graph that has all of its edges, on each way into `model`, and on its
    way to `end`, where a final answer goes. Callable options are given LangGraph's `Runtime`.

    A node cannot change the model's request. So an edit that would unbind Anthropic's thinking is held,
    unless `drop_block` says that the model is already set to drop them.
    """
    for name in {model, end} - {END, *graph.nodes}:
        raise InputError(unknown("node", name, graph.nodes))
    if "messages" not in graph.channels:
        raise InputError("the graph's state has no `messages` key")
    visits = Visits(Setup(guard, "LangGraph", options, () if drop_block else ("drop_block",)))
    reduces = not isinstance(graph.channels["messages"], LastValue)
    _reroute(graph, model, end)

    def node(state: _State) -> Command[Any]:
        verdict = visits.visit(state, get_runtime(), final=_is_answer(state["messages"]))
        update: dict[str, Any] = {"guardrail": verdict.saved} if verdict.saved else {}
        if verdict.messages and reduces:
            update["messages"] = (
                verdict.messages[verdict.kept :] if verdict.kept else Overwrite(verdict.messages)
            )
        elif verdict.messages:
            update["messages"] = verdict.messages
        return Command(update=update, goto={"model": model, "end": end, "wait": NODE}[verdict.route])

    async def anode(state: _State) -> Command[Any]:
        return await in_thread(node, state)

    graph.add_node(NODE, RunnableLambda(node, anode), input_schema=_State, destinations=(model, end))


def _is_answer(messages: list[Any]) -> bool:
    last = messages[-1] if messages else None
    return (last.get("role") if isinstance(last, dict) else getattr(last, "type", "")) in ("ai", "assistant")


def _reroute(graph: StateGraph[Any, Any, Any, Any], model: str, end: str) -> None:
    def target(source: str, to: Any) -> Any:
        if isinstance(to, list | tuple):
            return [target(source, one) for one in to]
        return NODE if to == model or (source == model and to == end) else to

    for name, spec in graph.nodes.items():
        if any(target(name, to) != to for to in spec.ends or ()):
            raise InputError(f"the node {name!r} routes with a Command; have it go to {NODE!r} instead")
    graph.edges = {(source, target(source, to)) for source, to in graph.edges}
    graph.waiting_edges = {(sources, target("", to)) for sources, to in graph.waiting_edges}
    if not graph.branches.get(model) and not graph.nodes[model].ends and model not in dict(graph.edges):
        graph.add_edge(model, NODE)
    for source, branches in graph.branches.items():
        for name, branch in branches.items():
            if branch.ends:
                branches[name] = branch._replace(
                    ends={key: target(source, to) for key, to in branch.ends.items()}
                )
            else:
                then = RunnableLambda(partial(target, source))
                branches[name] = branch._replace(path=branch.path | then)
