"""A node for a hand-built LangGraph `StateGraph`."""

from functools import partial
from typing import Annotated, Any, TypedDict, Unpack

from guardrail.errors import InputError, unknown
from guardrail.guard import Guard
from guardrail.util.threads import in_thread

from .common.config import HostConfig, HostOptions
from .common.extras import needs
from .graphs.steps import GraphGuard

with needs("langgraph"):
    from langchain_core.runnables import RunnableLambda
    from langgraph.channels import LastValue
    from langgraph.graph import END, StateGraph
    from langgraph.managed.is_last_step import RemainingStepsManager
    from langgraph.runtime import get_runtime
    from langgraph.types import Command, Overwrite

NODE = "guardrail"


class GuardNodeState(TypedDict, total=False):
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
    **options: Unpack[HostOptions],
) -> None:
    """Add the node `guardrail` on each way into the model, and on the way from the model to the end.

    Args:
        graph: A graph that has all of its edges, and `messages` in its state.
        guard: The guard to apply.
        model: The name of the node that calls the model.
        end: The name of the node that a final answer goes to.
        drop_block: Whether the model is already set to let Anthropic drop unbound thinking. A node cannot
            change the model's request, so without this an edit that would unbind thinking is held.
        options: See `HostOptions`. Those that are functions are given LangGraph's `Runtime`.
    """
    for name in {model, end} - {END, *graph.nodes}:
        raise InputError(unknown("node", name, graph.nodes))
    if "messages" not in graph.channels:
        raise InputError("the graph's state has no `messages` key")
    graph_guard = GraphGuard(HostConfig(guard, "LangGraph", options, () if drop_block else ("drop_block",)))
    has_reducer = not isinstance(graph.channels["messages"], LastValue)
    _reroute(graph, model, end)

    def node(state: GuardNodeState) -> Command[Any]:
        step = graph_guard.step(state, get_runtime(), final=_is_answer(state["messages"]))
        update: dict[str, Any] = {"guardrail": step.record} if step.record else {}
        if step.messages and has_reducer:
            update["messages"] = step.messages[step.kept :] if step.kept else Overwrite(step.messages)
        elif step.messages:
            update["messages"] = step.messages
        return Command(update=update, goto={"model": model, "end": end, "wait": NODE}[step.route])

    async def anode(state: GuardNodeState) -> Command[Any]:
        return await in_thread(node, state)

    graph.add_node(NODE, RunnableLambda(node, anode), input_schema=GuardNodeState, destinations=(model, end))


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
