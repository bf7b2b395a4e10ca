"""Writes a request's grammar, whose formats are XGrammar's structural tags, in llguidance's Lark."""

import json
import re
from typing import Any

from llguidance.gbnf_to_lark import gbnf_to_lark

from tensorgate.backends.text_generation.grammars import Calls, CallSyntax, Grammar
from tensorgate.core.tasks.generation import Json
from tensorgate.errors import InvalidArgument, brief

_HEADER = '%llguidance {"no_forcing": true}\nTEXT: /(?s:.*)/\n'
"""Forcing would allow fixed text only in the tokens that the tokenizer makes of it."""
_JSON_OPTIONS = {
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
    "coerce_one_of": True,
    "lenient": True,
}
"""A small model that may write any white space can go on with it for ever."""
_END_OF_PARAMETER = "\n</parameter>\n"


def translate(grammar: Grammar) -> str:
    lark = _Lark()
    try:
        ways = [lark.format(grammar.answer)] if grammar.answer else []
        ways += [lark.calls(grammar.calls)] if grammar.calls else []
    except (TypeError, ValueError, LookupError, AttributeError) as error:
        raise InvalidArgument(f"the response format is malformed: {brief(str(error), 200)}") from None
    text = _HEADER + "\n".join([f"start: {_either(ways)}", *lark.rules])
    return json.dumps({"grammars": [{"name": "main", "lark_grammar": text}, *lark.others]})


class _Lark:
    """Each method returns an expression, and adds the rules that it refers to."""

    def __init__(self) -> None:
        self.rules: list[str] = []
        self.others: list[Json] = []

    def format(self, given: Json) -> str:
        if given.get("excludes"):
            raise InvalidArgument("on a GGUF file, a format takes no `excludes`; OpenVINO's engine does")
        match given:
            case {"type": "json_schema", "json_schema": schema} if given.get("style", "json") == "json":
                return self._json(schema)
            case {"type": "qwen_xml_parameter", "json_schema": dict(schema)}:
                return self._parameters(schema)
            case {"type": "regex", "pattern": str(pattern)}:
                return _regex(pattern)
            case {"type": "const_string", "value": str(text)}:
                return _literal(text)
            case {"type": "any_text"}:
                return "TEXT"
            case {"type": "grammar", "grammar": str(text)}:
                return self._ebnf(text)
            case {"type": "sequence", "elements": [*elements]}:
                return " ".join(map(self.format, elements))
            case {"type": "or", "elements": [*elements]}:
                return _either([*map(self.format, elements)])
            case {"type": "tag"}:
                return _literal(given["begin"]) + self._inside(given)
            case {"type": "tags_with_separator", "tags": [*tags], "separator": str(separator)}:
                tag = self._rule(_either([_literal(each["begin"]) + self._inside(each) for each in tags]))
                run = _joined(tag, separator, not given.get("stop_after_first"))
                return run if given.get("at_least_one") else f"({run})?"
            case {"type": "triggered_tags", "tags": [*tags], "triggers": [*triggers]}:
                found = [(each["begin"], self._inside(each)) for each in tags]
                once, at_once = given.get("stop_after_first"), given.get("at_least_one")
                return self._triggered(triggers, found, not once, bool(at_once))
        raise InvalidArgument(
            f"the format {brief(str(given.get('type')))} is malformed, or is one that a GGUF file cannot be "
            "held to; OpenVINO's engine takes all of XGrammar's"
        )

    def calls(self, calls: Calls) -> str:
        found = [(each.begin, self._arguments(each)) for each in calls.tools]
        if calls.trigger is not None and not calls.before:
            return self._triggered([calls.trigger], found, calls.many)
        call = self._rule(_either([_literal(begin) + rest for begin, rest in found]))
        run = _joined(call, calls.separator, calls.many) + _literal(calls.after)
        if calls.trigger is None:
            return _literal(calls.before) + run
        return self._triggered([calls.trigger], [(calls.before, run)], calls.many)

    def _arguments(self, call: CallSyntax) -> str:
        if call.arguments == "xml":
            return self._parameters(call.schema) + _literal(call.end.removeprefix("\n"))
        return self._json(call.schema) + _literal(call.end)

    def _inside(self, tag: Json) -> str:
        """What follows a tag's `begin`."""
        ends = [tag["end"]] if isinstance(tag["end"], str) else tag["end"]
        if tag["content"] == {"type": "any_text"}:
            return self._until(ends)
        return f"{self.format(tag['content'])} {_either([*map(_literal, ends)])}"

    def _triggered(
        self, triggers: list[str], tags: list[tuple[str, str]], many: bool, at_once: bool = False
    ) -> str:
        """Free text, in which a trigger must go on as one of the `tags`: its beginning, and the rest."""
        after_text = []
        for trigger in triggers:
            rests = [
                _literal(begin[len(trigger) :]) + rest for begin, rest in tags if begin.startswith(trigger)
            ]
            if not rests:
                raise ValueError(f"no tag begins with the trigger {trigger!r}")
            after_text.append(f"{self._until([trigger])} {_either(rests)}")
        later = self._rule(_either(after_text))
        if at_once:
            first = _either([_literal(begin) + rest for begin, rest in tags])
            return f"{first} {later}* TEXT" if many else first
        return f"{later}* TEXT" if many else _either([later, "TEXT"])

    def _json(self, schema: Any) -> str:
        schema = {} if schema is True else schema
        closed = schema if '"allOf"' in json.dumps(schema) else _closed(schema)
        return self._rule(f"%json {json.dumps(closed | {'x-guidance': _JSON_OPTIONS})}")

    def _parameters(self, schema: Json) -> str:
        """As Qwen3-Coder writes them: a string as it is, and any other value as JSON."""
        definitions: Json = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
        parameters = []
        for name, each in schema.get("properties", {}).items():
            value = self._value(each if isinstance(each, dict) else {}, definitions)
            opening = _literal(f"<parameter={name}>\n")
            parameters.append(f"({opening}{value}){'' if name in schema.get('required', ()) else '?'}")
        return " ".join(parameters)

    def _value(self, schema: Json, definitions: Json) -> str:
        """Of one parameter, with the tag that closes it."""
        if listed := schema.get("enum") or ([schema["const"]] if "const" in schema else []):
            texts = (each if isinstance(each, str) else json.dumps(each) for each in listed)
            return _either([_literal(text + _END_OF_PARAMETER) for text in texts])
        ways = [schema, *schema.get("anyOf", ()), *schema.get("oneOf", ())]
        if any("string" in way.get("type", ()) for way in ways):
            return self._until([_END_OF_PARAMETER])
        return self._json(schema | definitions) + _literal(_END_OF_PARAMETER)

    def _ebnf(self, text: str) -> str:
        try:
            lark = gbnf_to_lark(text)
        except Exception as error:  # it raises no narrower class
            raise ValueError(error) from None
        self.others.append({"name": (name := f"other{len(self.others)}"), "lark_grammar": lark})
        return self._rule(f"@{name}")

    def _until(self, ends: list[str]) -> str:
        return self._rule(f"TEXT {_either([*map(_literal, ends)])}", "[lazy]")

    def _rule(self, body: str, attributes: str = "") -> str:
        self.rules.append(f"r{len(self.rules)}{attributes}: {body}")
        return f"r{len(self.rules) - 1}"


def _closed(schema: Any) -> Any:
    """As in XGrammar, an object that lists its properties gets no others unless it says so."""
    if not isinstance(schema, dict):
        return schema
    closed, listed = dict(schema), schema.get("properties")
    if listed is not None:
        if schema.keys() & {"anyOf", "oneOf", "$ref"}:  # those may list more
            return schema
        if {*schema.get("required", ())} <= listed.keys():
            closed.setdefault("additionalProperties", False)
    for key in schema.keys() & {"properties", "$defs", "definitions"}:
        closed[key] = {name: _closed(each) for name, each in schema[key].items()}
    for key in schema.keys() & {"anyOf", "oneOf", "prefixItems"}:
        closed[key] = [*map(_closed, schema[key])]
    for key in schema.keys() & {"items", "additionalProperties"}:
        closed[key] = _closed(schema[key])
    return closed


def _joined(rule: str, separator: str, many: bool) -> str:
    return f"{rule} ({_literal(separator)}{rule})*" if many else rule


def _either(ways: list[str]) -> str:
    return f"({' | '.join(ways)})"


def _literal(text: str) -> str:
    if not isinstance(text, str):
        raise TypeError(f"{text!r} is not a string")
    return f" {json.dumps(text, ensure_ascii=False)} "


def _regex(pattern: str) -> str:
    """It must match the whole text, so anchors at its ends add nothing."""
    pieces = re.findall(r"\\.|.", pattern.removeprefix("^"), re.DOTALL)
    escaped = {"/": r"\/", "\n": r"\n", "\r": r"\r", "\\": "\\\\"}
    return (
        f"/(?:{''.join(escaped.get(each, each) for each in pieces[: -1 if pieces[-1:] == ['$'] else None])})/"
    )
