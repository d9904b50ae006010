"""Changes a graph's edges so that they pass through the guard's nodes."""

from functools import partial
from typing import Any

from guardrail.errors import InputError

from ..extras import needs

with needs("langgraph"):
    from langchain_core.runnables import RunnableLambda
    from langgraph.graph import StateGraph
    from langgraph.types import Send

NODE = "guardrail"  # before the model
END_NODE = "guardrail_end"  # after a final answer
REVIEW_NODE = "guardrail_review"  # after the model, under a policy with `before` rules
ALLOWED_NODE = "guardrail_allowed"  # after that, unless every call is denied; it has the model's edges
Graph = StateGraph[Any, Any, Any, Any]


def has_edges(graph: Graph, node: str) -> bool:
    """Whether an edge of `graph` leaves `node`. If none does, it ends the graph or returns a Command."""
    return bool(graph.branches.get(node)) or node in dict(graph.edges)


def reroute(graph: Graph, model: str, end: str) -> None:
    """Lead each edge of `graph` into `model` to NODE, and each from `model` to `end` to END_NODE."""

    def target(source: str, to: Any) -> Any:
        if to == model:
            return NODE
        return END_NODE if source == model and to == end else to

    def choices(source: str, are_nodes: bool, chosen: Any) -> list[Any]:
        """What a conditional edge chose: nodes or keys of its path map, and perhaps Sends."""
        result = []
        for to in chosen if isinstance(chosen, list | tuple) else [chosen]:
            if not isinstance(to, Send):
                result.append(target(source, to) if are_nodes else to)
            else:
                result.append(Send(NODE, {"guardrail_relay": to}) if to.node == model else to)
        return result

    for name, spec in graph.nodes.items():
        if any(target(name, to) != to for to in spec.ends or ()):
            raise InputError(f"the node {name!r} routes with a Command; have it go to {NODE!r} instead")
    if not has_edges(graph, model) and not graph.nodes[model].ends:
        graph.add_edge(model, NODE)
    graph.edges = {(source, target(source, to)) for source, to in graph.edges}
    graph.waiting_edges = {(sources, target("", to)) for sources, to in graph.waiting_edges}
    for source, branches in graph.branches.items():
        for name, branch in branches.items():
            ends = branch.ends and {key: target(source, to) for key, to in branch.ends.items()}
            path = branch.path | RunnableLambda(partial(choices, source, not ends))
            branches[name] = branch._replace(path=path, ends=ends)


def insert_review(graph: Graph, model: str) -> None:
    """Lead `model` only to REVIEW_NODE, and give its edges in `graph` to a new node, ALLOWED_NODE."""
    graph.add_node(ALLOWED_NODE, lambda _: None, input_schema=graph.nodes[model].input_schema)
    graph.edges = {(ALLOWED_NODE if source == model else source, to) for source, to in graph.edges}
    graph.waiting_edges = {
        (tuple(ALLOWED_NODE if source == model else source for source in sources), to)
        for sources, to in graph.waiting_edges
    }
    graph.branches[ALLOWED_NODE] = graph.branches.pop(model, {})
    graph.add_edge(model, REVIEW_NODE)
