"""Runs a model's chat template in Jinja's sandbox, and finds what each answer adds to its text.

The library holds this text, and gives it to a python3 of its own: see jinja_process.cpp. The two exchange lines of
JSON. The first line has the templates, and each later one a conversation.
"""

from __future__ import annotations

import datetime
import fcntl
import json
import os
import pprint  # noqa: F401  # a filter imports it, when no file can be opened any more
import re
import resource
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

try:
    import jinja2.ext
    import jinja2.sandbox
except ImportError:
    sys.exit(3)

Message = dict[str, Any]
Span = tuple[int, int]

LIFELINE = 3
"""A pipe that nothing is written to. It ends when the library's process does."""
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
DICT_ATTRIBUTES = frozenset(dir({}))


class Refusal(Exception):
    """Its text reads on from the place of a record."""


class Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):  # type: ignore[misc, unused-ignore]
    """It decides as its base does, and sooner for what templates do most."""

    verdicts: dict[tuple[type, str], bool] = {}

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute not in DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        # The base wraps a string's format() and format_map().
        if self.verdicts.get((type(obj), attribute)) and not attribute.startswith("format"):
            value = getattr(obj, attribute, self)
            if value is not self:
                return value
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        safe: bool = super().is_safe_attribute(obj, attr, value)
        if type(obj) in (str, dict, jinja2.utils.Namespace, jinja2.runtime.LoopContext):
            self.verdicts[type(obj), attr] = safe
        return safe


class GenerationTag(jinja2.ext.Extension):  # type: ignore[misc, unused-ignore]
    """{% generation %} encloses what a template wants scored. The pieces are noted, and left as they are."""

    tags = {"generation"}
    pieces: list[str] = []

    def parse(self, parser: Any) -> Any:
        line = next(parser.stream).lineno
        inside = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.CallBlock(self.call_method("note"), [], [], inside, lineno=line)

    def note(self, caller: Callable[[], str]) -> str:
        piece = caller()
        self.pieces.append(piece)
        return piece


def make_sandbox(today: Callable[[], datetime.datetime]) -> Sandbox:
    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def tojson(value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None,
               sort_keys: bool = False) -> str:
        text = json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
        return text.replace("\\ufdd0", "\ufdd0") if ensure_ascii else text  # see kTextGuard

    sandbox = Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, jinja2.ext.loopcontrols])
    sandbox.filters["tojson"] = tojson
    sandbox.globals.update(raise_exception=raise_exception, strftime_now=lambda form: today().strftime(form))
    return sandbox


def shared_length(a: str, b: str) -> int:
    return len(a) if b.startswith(a) else len(os.path.commonprefix([a, b]))


class Template:
    def __init__(self, sandbox: Sandbox, source: str) -> None:
        self.compiled: Any = sandbox.from_string(source)
        self.marked = re.search(r"{%[-+]?\s*generation\b", source) is not None
        # A format that has calls and no list of tools, as DeepSeek's, expects that in the system message.
        self.needed = ["documents"] if "tool_calls" in source else ["documents", "tools"]


class Chat:
    """One conversation under one template."""

    def __init__(self, template: Template, variables: dict[str, Any], messages: list[Message]) -> None:
        self.template, self.variables, self.messages = template, variables, messages

    def pieces(self, count: int, prompt: bool) -> Iterator[str]:
        variables = {**self.variables, "messages": self.messages[:count], "add_generation_prompt": prompt}
        GenerationTag.pieces.clear()
        compiled = self.template.compiled
        pieces: Iterator[str] = compiled.root_render_func(compiled.new_context(variables, shared=True))
        return pieces

    def text(self, count: int, prompt: bool = False) -> str:
        """Of the first `count` messages."""
        return "".join(self.pieces(count, prompt))

    def marked_text(self, count: int) -> tuple[str, list[Span]]:
        """The same, with what its generation tags enclose."""
        written: list[str] = []
        noted: list[tuple[int, str]] = []
        length = 0
        for piece in self.pieces(count, False):
            while GenerationTag.pieces:
                noted.append((length, GenerationTag.pieces.pop(0)))
            written.append(piece)
            length += len(piece)
        text = "".join(written)
        # Inside a macro, a piece comes out later than it was made.
        found = [(text.find(piece, at), len(piece)) for at, piece in noted]
        return text, [(at, at + size) for at, size in found if at >= 0 and size > 0]

    def writes(self, text: str, count: int, prompt: bool) -> bool:
        try:
            return self.text(count, prompt) == text
        except (jinja2.TemplateError, TypeError):
            return False

    def require_message(self, index: int, text: str, count: int, prompt: bool, scored: bool) -> None:
        """Many templates pass over in silence what they have no place for. Another value then gives the same text."""
        message = self.messages[index]

        def require(what: str, key: str, other: Any) -> None:
            messages = [*self.messages[:index], message | {key: other}, *self.messages[index + 1:]]
            if Chat(self.template, self.variables, messages).writes(text, count, prompt):
                raise Refusal(f"has {what} in message {index + 1}, which the chat template leaves out")

        if calls := message.get("tool_calls"):
            last = calls[-1]["function"]
            require("a tool call", "tool_calls", [*calls[:-1], calls[-1] | {"function": last | {"name": "_other_"}}])
        if message["role"] == "assistant" and not scored:
            return
        for what, key, part in parts_of(message):
            if part not in text:
                require(what, key, message[key].replace(part, f"x{part}x"))

    def require_variables(self, text: str, count: int, prompt: bool) -> None:
        for key in self.template.needed:
            without = Chat(self.template, self.variables | {key: None}, self.messages)
            if self.variables[key] and without.writes(text, count, prompt):
                raise Refusal(f'has "{key}", which the chat template leaves out')

    def require_all(self, text: str, prompt: bool) -> None:
        count = len(self.messages)
        self.require_variables(text, count, prompt)
        for index in range(count):
            self.require_message(index, text, count, prompt, not prompt)

    def prompt(self) -> str:
        text = self.text(len(self.messages), True)
        self.require_all(text, True)
        return text

    def answer_span(self, index: int, prompt: str, text: str, end_of_turn: str) -> Span:
        """What an answer adds to its prompt, through the end of its turn. `text` ends with that answer."""
        start = shared_length(prompt, text)
        # A prompt may end in an opening that the answer lacks, such as <think>.
        if start < len(prompt) and start < shared_length(self.text(index), prompt):
            raise Refusal(f"has an answer in message {index + 1}, before which the chat template writes other text "
                          "than it does to ask for that answer")
        end = text.rfind(end_of_turn, start) if end_of_turn else -1
        return start, end + len(end_of_turn) if end >= 0 else max(len(text.rstrip()), start)

    def documents(self, scored: list[int], end_of_turn: str) -> list[tuple[str, list[Span]]]:
        """Texts with the parts to score. An answer is in the latest one that has it as the model will write it."""
        count = len(self.messages)
        render = self.marked_text if self.template.marked else lambda count: (self.text(count), [])
        whole, marks = render(count)
        answers = [index for index in range(count) if self.messages[index]["role"] == "assistant"]
        if marks and scored == answers and all(
                part in whole for index in answers for _, _, part in parts_of(self.messages[index])):
            self.require_all(whole, False)
            return [(whole, merged(marks))]

        documents: list[tuple[str, list[Span], list[Span]]] = [(whole, marks, [])]
        for index, earlier in zip(scored[::-1], [*scored[-2::-1], -1], strict=False):
            text, marks = documents[0][:2] if index + 1 == count else render(index + 1)
            prompt = self.text(index, True)
            start, end = self.answer_span(index, prompt, text, end_of_turn)
            self.require_message(index, text, index + 1, False, True)
            for other in range(earlier + 1, index):
                self.require_message(other, prompt, index, True, False)
            if index == scored[-1]:
                self.require_variables(prompt, index, True)
            home = next((each for each in documents if each[0].startswith(text[:end])), None)
            if home is None:
                documents.append(home := (text, marks, []))
            # One pair of tags may enclose several answers, and the results of their calls between them.
            own = [(max(a, start), min(b, len(text))) for a, b in home[1] if a < end and b > start]
            home[2].extend(own or [(start, end)])
        return [(text, merged(spans)) for text, _, spans in reversed(documents)]


def parts_of(message: Message) -> Iterator[tuple[str, str, str]]:
    """The texts that a template has to write: what each is called, its key, and itself."""
    content = message.get("content") or ""
    if message["role"] != "assistant":
        yield f"a {message['role']}'s text", "content", content.strip()
        return
    *thoughts, said = re.split("</?think>", content)
    yield from (("reasoning", "content", part.strip()) for part in thoughts)
    yield from ((f'"{key}"', key, message[key].strip()) for key in REASONING_KEYS if message.get(key))
    if not message.get("tool_calls"):  # some formats have no words beside a call
        yield "an answer", "content", said.strip()


def merged(spans: list[Span]) -> list[Span]:
    result: list[Span] = []
    for start, end in sorted(spans):
        if result and start <= result[-1][1]:
            start, end = result[-1][0], max(end, result.pop()[1])
        result.append((start, end))
    return result


def in_bytes(text: str, spans: list[Span]) -> list[int]:
    offsets = [offset for span in spans for offset in span]
    return offsets if text.isascii() else [len(text[:offset].encode()) for offset in offsets]


def spellings(messages: list[Message]) -> Iterator[list[Message]]:
    """Templates disagree on whether a call's arguments are an object, and on what stands for no content."""
    yield messages
    if not any(message.get("tool_calls") for message in messages):
        return

    def as_text(call: Message) -> Message:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    def respelled(message: Message, nothing: str | None, spell: Callable[[Message], Message]) -> Message:
        if not message.get("tool_calls"):
            return message
        return message | {"content": message.get("content") or nothing,
                          "tool_calls": [spell(call) for call in message["tool_calls"]]}

    for spell in (dict, as_text):
        for nothing in ("", None):
            yield [respelled(message, nothing, spell) for message in messages]


class Server:
    def __init__(self, setup: dict[str, Any]) -> None:
        self.date, self.most_bytes = "", setup["bytes"]
        sandbox = make_sandbox(lambda: datetime.datetime.strptime(self.date, "%d %b %Y"))
        datetime.datetime.strptime("1", "%d")  # it imports a module
        self.templates = {name: Template(sandbox, text) for name, text in setup["templates"].items()}
        self.variables = {**sandbox.globals, **setup["tokens"], "tools": None, "documents": None}

    def answer(self, request: dict[str, Any], messages: list[Message]) -> list[tuple[str, list[Span]]]:
        variables = self.variables | request["variables"]
        name = "tool_use" if variables["tools"] and "tool_use" in self.templates else "default"
        chat = Chat(self.templates[name], variables, messages)
        if "scored" not in request:
            return [(chat.prompt(), [])]
        return chat.documents(request["scored"], request["end_of_turn"])

    def writes_null(self, request: dict[str, Any], messages: list[Message], text: str) -> bool:
        if "None" not in text or all(message.get("content", "") is not None for message in messages):
            return False
        blank = [message | {"content": message.get("content") or ""} for message in messages]
        return text.count("None") > self.answer(request, blank)[-1][0].count("None")

    def reply(self, request: dict[str, Any]) -> dict[str, Any]:
        self.date = request["date"]
        faults = []
        for messages in spellings(request["messages"]):
            try:
                documents = self.answer(request, messages)
                if sum(len(text) for text, _ in documents) > self.most_bytes:
                    raise MemoryError
                if self.writes_null(request, messages, documents[-1][0]):
                    return {"fault": 'has a content of null, which the chat template writes as None; make it ""'}
                return {"documents": [[text, in_bytes(text, spans)] for text, spans in documents]}
            except Refusal as refusal:
                faults.append(str(refusal))
                if len(faults) == 1:  # another spelling would give another text than transformers does
                    break
            except MemoryError:
                raise
            except Exception as error:
                faults.append(f"is refused by the chat template: {describe(error)}")
        return {"fault": faults[0]}


def describe(error: Exception) -> str:
    kind = "" if type(error) is jinja2.TemplateError else f"{type(error).__name__}: "
    return kind + str(error)[:300]


def lower_limit(kind: int, value: int) -> None:
    limits = [limit for limit in resource.getrlimit(kind) if limit != resource.RLIM_INFINITY]
    resource.setrlimit(kind, (min([value, *limits]),) * 2)


def send(reply: dict[str, Any]) -> None:
    sys.stdout.buffer.write(json.dumps(reply, ensure_ascii=False).encode(errors="replace") + b"\n")
    sys.stdout.buffer.flush()


def main() -> None:
    # SIGIO and SIGPROF end the process wherever it is, even inside one long multiplication.
    fcntl.fcntl(LIFELINE, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(LIFELINE, fcntl.F_SETFL, os.O_ASYNC)
    os.closerange(LIFELINE + 1, 1 << 16)
    setup = json.loads(sys.stdin.buffer.readline())
    lower_limit(resource.RLIMIT_CORE, 0)
    lower_limit(resource.RLIMIT_AS, setup["memory"])
    signal.setitimer(signal.ITIMER_PROF, setup["seconds"])
    try:
        server = Server(setup)
    except MemoryError:
        raise
    except Exception as error:
        line = f" at line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
        return send({"fault": f"cannot be compiled{line}: {describe(error)}"})
    for kind in (resource.RLIMIT_NOFILE, resource.RLIMIT_NPROC, resource.RLIMIT_FSIZE):
        lower_limit(kind, 0)
    send({})
    for request in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, setup["seconds"])
        send(server.reply(json.loads(request)))


if __name__ == "__main__":
    try:
        main()
    except MemoryError:
        os._exit(4)
