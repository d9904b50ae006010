"""Nodes for a hand-built LangGraph `StateGraph`."""

import copy
import operator
from collections import deque
from functools import partial
from typing import Annotated, Any, TypedDict, Unpack, cast

from guardrail.errors import InputError, unknown
from guardrail.guard import Guard
from guardrail.rules.rule import Ability
from guardrail.sessions.apis import tool_results
from guardrail.sessions.session import HostConfig, HostOptions
from guardrail.trajectory.messages import first_field, get, parse_message
from guardrail.util.threads import in_thread

from . import needs
from .graphs.models import ModelSwitcher
from .graphs.steps import GraphGuard, GraphRecord

with needs("langgraph"):
    from langchain_core.messages import ToolMessage, convert_to_messages
    from langchain_core.prompt_values import PromptValue
    from langchain_core.runnables import RunnableBinding, RunnableLambda
    from langgraph._internal._constants import CONFIG_KEY_READ
    from langgraph.channels import LastValue
    from langgraph.config import get_config
    from langgraph.graph import END, StateGraph
    from langgraph.managed.is_last_step import RemainingStepsManager
    from langgraph.runtime import get_runtime
    from langgraph.types import Command, Overwrite, Send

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
        if source == model and to == end:
            return END_NODE
        return to

    def choices(source: str, are_nodes: bool, chosen: Any) -> list[Any]:
        """What a conditional edge chose: nodes or keys of its path map, and perhaps Sends."""
        if not isinstance(chosen, list | tuple):
            chosen = [chosen]
        result = []
        for to in chosen:
            if isinstance(to, Send) and to.node == model:
                result.append(Send(NODE, {"guardrail_relay": to}))
            elif are_nodes and not isinstance(to, Send):
                result.append(target(source, to))
            else:
                result.append(to)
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

    def moved(source: str) -> str:
        return ALLOWED_NODE if source == model else source

    graph.add_node(ALLOWED_NODE, lambda _: None, input_schema=graph.nodes[model].input_schema)
    graph.edges = {(moved(source), to) for source, to in graph.edges}
    graph.waiting_edges = {(tuple(map(moved, sources)), to) for sources, to in graph.waiting_edges}
    graph.branches[ALLOWED_NODE] = graph.branches.pop(model, {})
    graph.add_edge(model, REVIEW_NODE)


class WithheldCalls(TypedDict):
    """A tool node runs every call of the last reply. So while it runs, the reply lacks its denied calls."""

    reply: Any  # as the model gave it
    denied: dict[str, str]  # a result for each call's id


def call_ids(message: Any) -> list[str]:
    """The ids of the calls in `message`, which is LangChain's or a dict."""
    if isinstance(message, dict):
        return [request.id for request in parse_message(message).requests]
    return [call["id"] for call in get(message, "tool_calls") or ()]


def without_denied(withheld: WithheldCalls) -> Any:
    """The reply of `withheld` with only its allowed calls."""
    reply = withheld["reply"]
    denied = withheld["denied"]
    changes = {
        field: [part for part in parts if (get(part, "call_id") or get(part, "id")) not in denied]
        for field in ("tool_calls", "content")
        if isinstance(parts := get(reply, field), list)
    }
    if isinstance(reply, dict):
        return {**reply, **changes}
    return reply.model_copy(update=changes)


def with_denied(messages: list[Any], withheld: WithheldCalls) -> list[Any]:
    """`messages` with the whole reply of `withheld` again, and the results of its denied calls after it."""
    allowed = call_ids(without_denied(withheld))
    for at in reversed(range(len(messages))):
        if call_ids(messages[at]) == allowed:
            return [*messages[:at], withheld["reply"], *denied_results(withheld), *messages[at + 1 :]]
    return messages


def denied_results(withheld: WithheldCalls) -> list[Any]:
    """The messages that answer the denied calls of `withheld`, in the form of its reply."""
    reply = withheld["reply"]
    denied = withheld["denied"]
    if isinstance(reply, dict):
        if reply.get("tool_calls"):
            return tool_results("chat", denied)
        return tool_results("anthropic", denied)
    return [ToolMessage(text, tool_call_id=call_id, status="error") for call_id, text in denied.items()]


class GuardNodeState(TypedDict, total=False):
    """As the nodes' input, this adds its keys to the graph. They stay out of the graph's output."""

    messages: list[Any]
    guardrail: dict[str, Any]
    guardrail_steps_left: Annotated[int, RemainingStepsManager]
    guardrail_sends: Annotated[list[Send], operator.add]  # to the model, held until the guard has run
    guardrail_last_sends: list[Send]  # the latest, without the state's messages, to send an answer back
    guardrail_withheld: WithheldCalls | None


def add_guardrail(
    graph: Graph,
    guard: Guard,
    *,
    model: str,
    end: str = END,
    drop_block: bool = False,
    switch_model: bool = False,
    **options: Unpack[HostOptions],
) -> None:
    """Add the node `guardrail` on each way into the model, and `guardrail_end` after a final answer.

    Args:
        graph: A graph that has all of its edges, and `messages` in its state.
        guard: The guard to apply.
        model: The name of the node that calls the model.
        end: The name of the node that a final answer goes to.
        drop_block: Whether the model is already set to let Anthropic drop unbound thinking. A node cannot
            change the model's request, so without this an edit that would unbind thinking is held.
        switch_model: Whether the model's node calls a `switchable` model. Without this, a policy that
            chooses the model is refused.
        options: See `HostOptions`. Those that are functions are given LangGraph's `Runtime`.
    """
    for name in {model, end} - {END, *graph.nodes}:
        raise InputError(unknown("node", name, graph.nodes))
    if "messages" not in graph.channels:
        raise InputError("the graph's state has no `messages` key")
    if not switch_model:
        host = "LangGraph without a `switchable` model and `switch_model=True`"
        guard.require(host, ["switch_model"], options.get("workspace"))
    cannot: list[Ability] = []
    if not drop_block:
        cannot.append("drop_block")
    if not switch_model:
        cannot.append("switch_model")
    config = HostConfig(guard, "LangGraph", options, cannot)
    if not has_edges(graph, model):
        guard.require(f"a node {model!r} with no edges of its own", ["review"], options.get("workspace"))
    guard.check_tools(
        name for spec in graph.nodes.values() for name in get(spec.runnable, "tools_by_name") or ()
    )
    nodes = GuardNodes(config, graph, model, end)
    reroute(graph, model, end)
    for name, run in ((NODE, nodes.before_model), (END_NODE, nodes.before_end)):
        graph.add_node(name, _runnable(run), input_schema=GuardNodeState, destinations=(model, end))
    if guard.policy.reviews_calls:
        review = _runnable(nodes.review)
        graph.add_node(REVIEW_NODE, review, input_schema=GuardNodeState, destinations=(ALLOWED_NODE, NODE))
        insert_review(graph, model)
    graph.add_conditional_edges(model, nodes.check_was_guarded, [END_NODE])


def switchable(chat_model: Any, guard: Guard) -> RunnableLambda[Any, Any]:
    """Return a runnable that calls the model which the policy has chosen, and otherwise `chat_model`.

    Args:
        chat_model: A LangChain chat model, with or without bound tools. Call the result in its place, with
            a list of messages, in the node that `add_guardrail` is given as `model`.
        guard: The guard that `add_guardrail` is given.
    """
    switcher = ModelSwitcher(guard.policy.agent_models)
    is_bound = isinstance(chat_model, RunnableBinding)
    own = chat_model.bound if is_bound else chat_model

    def choose(messages: Any) -> Any:
        read_state = get_config()["configurable"][CONFIG_KEY_READ]  # the node's input lacks our key
        record = read_state(["guardrail"], False).get("guardrail", {})
        given = messages.to_messages() if isinstance(messages, PromptValue) else convert_to_messages(messages)
        model, sent = switcher.prepare(own, given, record)
        if is_bound and type(model) is type(own):
            model = chat_model.model_copy(update={"bound": model})
        elif is_bound and (tools := chat_model.kwargs.get("tools")):
            model = model.bind_tools(tools)  # the other arguments are in the first provider's form

        def recover(failed: dict[str, Any]) -> Any:
            return switcher.after_error(own, record, failed["error"]) or choose(messages)

        call = RunnableLambda(lambda _: sent) | model
        if not (record.get("model") or record.get("retries")):
            return call
        guarded = call.with_fallbacks([RunnableLambda(recover)], exception_key="error")
        return RunnableLambda(lambda _: {}) | guarded

    return RunnableLambda(choose)


class GuardNodes:
    """The functions that `add_guardrail` adds to `graph`. `model` and `end` are as it was given them."""

    def __init__(self, config: HostConfig, graph: Graph, model: str, end: str):
        self.config = config
        self.model = model
        self.end = end
        self._guard = GraphGuard(config)
        self._has_reducer = not isinstance(graph.channels["messages"], LastValue)
        self._answers_reach_node = not has_edges(graph, model)  # so that only the message tells a final one
        self._model_calls: deque[tuple[str, int]] = deque(maxlen=1024)  # the guard's visit, the graph's step

    def before_model(self, state: GuardNodeState) -> Command[Any]:
        if send := get(state, "guardrail_relay"):  # a node that a Send reaches does not get the state
            return Command(update={"guardrail_sends": [send]}, goto=NODE)
        is_reply = first_field(next(reversed(state["messages"]), None), "role", "type") in ("ai", "assistant")
        return self._step(state, final=self._answers_reach_node and is_reply)

    def before_end(self, state: GuardNodeState) -> Command[Any]:
        return self._step(state, final=True)

    def review(self, state: GuardNodeState) -> Command[Any]:
        *earlier, reply = state["messages"]
        if not call_ids(reply):
            return Command(goto=ALLOWED_NODE)
        denied, record = self._guard.review(state, get_runtime())
        update: dict[str, Any] = {"guardrail": record}
        withheld = WithheldCalls(reply=reply, denied=denied)
        if denied.keys() >= set(call_ids(reply)):
            update |= self._replace([*earlier, reply, *denied_results(withheld)])
            return Command(update=update, goto=NODE)
        if denied:
            update |= {"guardrail_withheld": withheld, **self._replace([*earlier, without_denied(withheld)])}
        return Command(update=update, goto=ALLOWED_NODE)

    def check_was_guarded(self, state: GuardNodeState) -> list[str]:
        """An edge from the model to nowhere. It warns if an undeclared Command went straight to the model."""
        metadata = get_config()["metadata"]
        if metadata.get("langgraph_node") == self.model:  # and not `update_state`
            visit = state.get("guardrail", {}).get("visit", "")
            step = metadata["langgraph_step"]
            if not visit or any(seen == visit and at != step for seen, at in self._model_calls.copy()):
                advice = f"a node that goes there with a Command must go to {NODE!r} instead"
                self.config.warn(f"{self.model!r} ran without the guard before it; {advice}")
            self._model_calls.append((visit, step))
            for reply in state["messages"][-1:]:
                self._guard.before_calls(cast(GraphRecord, state.get("guardrail", {})), reply)
        return []

    def _step(self, state: GuardNodeState, final: bool) -> Command[Any]:
        old = new = state["messages"]
        update: dict[str, Any] = {}
        if withheld := state.get("guardrail_withheld"):
            new = with_denied(old, withheld)
            update = {"guardrail_withheld": None, **self._replace(new)}
        step = self._guard.step({**state, "messages": new}, get_runtime(), final=final)
        if step.record:
            update["guardrail"] = step.record
        if step.messages:
            new = step.messages
            kept = 0 if withheld else step.kept
            update |= self._replace(new, kept)
        goto: Any = {"model": self.model, "end": self.end, "wait": NODE}[step.route]
        sends = state.get("guardrail_sends", [])
        last_sends = state.get("guardrail_last_sends", [])
        if sends or (last_sends and not final):
            update["guardrail_sends"] = Overwrite([])
            update["guardrail_last_sends"] = [_swap_messages(send, old, []) or send for send in sends]
        if step.route == "model" and sends:
            goto = [self._edited(send, old, new) for send in sends]
        elif step.route == "model" and last_sends and final:
            goto = [_swap_messages(send, [], new) or send for send in last_sends]
        return Command(update=update, goto=goto)

    def _replace(self, messages: list[Any], kept: int = 0) -> dict[str, Any]:
        """The update that makes `messages` the state's, of which the first `kept` are there already."""
        if not self._has_reducer:
            return {"messages": messages}
        if kept:
            return {"messages": messages[kept:]}
        return {"messages": Overwrite(messages)}

    def _edited(self, send: Send, old: list[Any], new: list[Any]) -> Send:
        if new is old:
            return send
        if edited := _swap_messages(send, old, new):
            return edited
        self.config.warn(f"a Send gave {self.model!r} other messages than the state's, so it missed an edit")
        return send


def _swap_messages(send: Send, old: list[Any], new: list[Any]) -> Send | None:
    """`send` with `new` in place of `old` at the end of its messages. None if they do not end with `old`."""
    messages = get(send.arg, "messages")
    if not isinstance(messages, list):
        return None
    start = len(messages) - len(old)
    # Only contents are compared: the state's reducer may have given the messages other ids.
    if start < 0 or [get(one, "content") for one in messages[start:]] != [get(one, "content") for one in old]:
        return None
    arg = copy.copy(send.arg)
    fields = arg if isinstance(arg, dict) else vars(arg)
    fields["messages"] = [*messages[:start], *new]
    return Send(send.node, arg, timeout=send.timeout)


def _runnable(node: Any) -> RunnableLambda[Any, Any]:
    async def in_a_thread(state: GuardNodeState) -> Any:
        return await in_thread(node, state)

    return RunnableLambda(node, in_a_thread)
