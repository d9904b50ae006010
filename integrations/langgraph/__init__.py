"""Nodes for a hand-built LangGraph `StateGraph`."""

import copy
import operator
from collections import deque
from typing import Annotated, Any, TypedDict, Unpack

from guardrail.errors import InputError, unknown
from guardrail.guard import Guard
from guardrail.sessions.config import HostConfig, HostOptions
from guardrail.trajectory.content import get
from guardrail.util.threads import in_thread

from ..extras import needs
from ..graphs.models import ModelSwitcher
from ..graphs.steps import GraphGuard
from .denials import WithheldCalls, call_ids, denied_results, with_denied, without_denied
from .edges import ALLOWED_NODE, END_NODE, NODE, REVIEW_NODE, Graph, has_edges, insert_review, reroute

with needs("langgraph"):
    from langchain_core.messages import convert_to_messages
    from langchain_core.prompt_values import PromptValue
    from langchain_core.runnables import RunnableBinding, RunnableLambda
    from langgraph._internal._constants import CONFIG_KEY_READ
    from langgraph.channels import LastValue
    from langgraph.config import get_config
    from langgraph.graph import END
    from langgraph.managed.is_last_step import RemainingStepsManager
    from langgraph.runtime import get_runtime
    from langgraph.types import Command, Overwrite, Send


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
    cannot = [name for name, can in (("drop_block", drop_block), ("switch_model", switch_model)) if not can]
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
    own, arguments = (chat_model.bound, chat_model.kwargs) if is_bound else (chat_model, {})

    def choose(messages: Any) -> Any:
        read_state = get_config()["configurable"][CONFIG_KEY_READ]  # the node's input lacks our key
        record = read_state(["guardrail"], False).get("guardrail", {})
        given = messages.to_messages() if isinstance(messages, PromptValue) else convert_to_messages(messages)
        model, sent = switcher.prepare(own, given, record)
        if type(model) is type(own):
            model = chat_model.model_copy(update={"bound": model}) if is_bound else model
        elif tools := arguments.get("tools"):  # the other arguments are in the first provider's form
            model = model.bind_tools(tools)
        return RunnableLambda(lambda _: sent) | model

    return RunnableLambda(choose)


class GuardNodes:
    """The functions that `add_guardrail` adds to `graph`. `model` and `end` are as it was given them."""

    def __init__(self, config: HostConfig, graph: Graph, model: str, end: str):
        self.config, self.model, self.end = config, model, end
        self._guard = GraphGuard(config)
        self._has_reducer = not isinstance(graph.channels["messages"], LastValue)
        self._answers_reach_node = not has_edges(graph, model)  # so that only the message tells a final one
        self._model_calls: deque[tuple[str, int]] = deque(maxlen=1024)  # the guard's visit, the graph's step

    def before_model(self, state: GuardNodeState) -> Command[Any]:
        if send := get(state, "guardrail_relay"):  # a node that a Send reaches does not get the state
            return Command(update={"guardrail_sends": [send]}, goto=NODE)
        final = self._answers_reach_node and _is_reply(state["messages"])
        return self._step(state, final)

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
        """An edge that leads nowhere. It warns if an undeclared Command went straight to the model."""
        metadata = get_config()["metadata"]
        if metadata.get("langgraph_node") == self.model:  # and not `update_state`
            visit, step = state.get("guardrail", {}).get("visit", ""), metadata["langgraph_step"]
            if not visit or any(seen == visit and at != step for seen, at in self._model_calls.copy()):
                advice = f"a node that goes there with a Command must go to {NODE!r} instead"
                self.config.warn(f"{self.model!r} ran without the guard before it; {advice}")
            self._model_calls.append((visit, step))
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
            update |= self._replace(new, 0 if withheld else step.kept)
        goto: Any = {"model": self.model, "end": self.end, "wait": NODE}[step.route]
        sends, last_sends = state.get("guardrail_sends", []), state.get("guardrail_last_sends", [])
        if sends or (last_sends and not final):
            update["guardrail_sends"] = Overwrite([])
            update["guardrail_last_sends"] = [_swap_messages(send, old, []) or send for send in sends]
        if step.route == "model" and sends:
            goto = [self._edited(send, old, new) if new is not old else send for send in sends]
        elif step.route == "model" and last_sends and final:
            goto = [_swap_messages(send, [], new) or send for send in last_sends]
        return Command(update=update, goto=goto)

    def _replace(self, messages: list[Any], kept: int = 0) -> dict[str, Any]:
        """The update that makes `messages` the state's, of which the first `kept` are there already."""
        if not self._has_reducer:
            return {"messages": messages}
        return {"messages": messages[kept:] if kept else Overwrite(messages)}

    def _edited(self, send: Send, old: list[Any], new: list[Any]) -> Send:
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
    (arg if isinstance(arg, dict) else vars(arg))["messages"] = [*messages[:start], *new]
    return Send(send.node, arg, timeout=send.timeout)


def _is_reply(messages: list[Any]) -> bool:
    return bool(messages) and (get(messages[-1], "role") or get(messages[-1], "type")) in ("ai", "assistant")


def _runnable(node: Any) -> RunnableLambda[Any, Any]:
    async def in_a_thread(state: GuardNodeState) -> Any:
        return await in_thread(node, state)

    return RunnableLambda(node, in_a_thread)
