"""A JSON Schema of config files as people write them: partial, with dotted keys, and with each setting's short forms.

It checks names and types. What takes several settings to know is left to `load_config`.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any, get_args, get_origin

from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import core_schema

from filterloop.config.defaults import DEPENDENT_DEFAULTS
from filterloop.config.fields import FIELDS, marked, section_of
from filterloop.config.schema import Config
from filterloop.config.section import PER_ROUND, WHOLE_LOOP, Section
from filterloop.recipes import RECIPES

Schema = dict[str, Any]

_DEFINITIONS = "#/definitions/"
_NULL, _TEXT, _NUMBER = {"type": "null"}, {"type": "string"}, {"type": "number"}
_FILES: list[Schema] = [_TEXT, {"type": "array", "items": _TEXT}, _NUMBER, _NULL]

# The short forms are listed by the name of the validator that turns them into the setting's own type.
_SHORT_FORMS: dict[str, Callable[[Schema], list[Schema]]] = {
    "as_list": lambda own: [own["items"]],
    "_as_destinations": lambda own: [own["items"], _NULL],
    "as_files": lambda own: [_TEXT],
    "as_optional_files": lambda own: [_TEXT],
    "as_files_or_held_out": lambda own: [_TEXT],
    "_from_name": lambda own: [],
    "_as_text": lambda own: [{"type": "integer"}],
    "_as_words": lambda own: [_TEXT, {"type": "array", "items": {"type": ["string", "integer"]}}],
    "_named_sets": lambda own: [*_FILES, {"type": "object", "additionalProperties": {"anyOf": _FILES}}],
    "_without_unset": lambda own: [],
}


class _AsWritten(GenerateJsonSchema):
    def function_before_schema(self, schema: core_schema.BeforeValidatorFunctionSchema) -> Schema:
        own = super().function_before_schema(schema)
        short_forms = _SHORT_FORMS.get(getattr(schema["function"]["function"], "__name__", ""))
        # For an unknown validator, an editor should rather accept too much than flag a value that works.
        others = short_forms(own) if short_forms else [{}]
        return {"anyOf": [own, *others]} if others else own

    def tuple_schema(self, schema: core_schema.TupleSchema) -> Schema:
        """Write tuples as in draft 7, which editors know best."""
        own = super().tuple_schema(schema)
        return {"items" if name == "prefixItems" else name: value for name, value in own.items()}

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> Schema:
        """Leave out a block's default, which an editor would paste in whole."""
        own = super().default_schema(schema)
        return {name: value for name, value in own.items() if name != "default" or "$ref" not in own}

    def field_is_required(self, field: Any, total: bool) -> bool:
        return False  # it may come from `extends` or `--set`

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def json_schema() -> Schema:
    root = Config.model_json_schema(ref_template=_DEFINITIONS + "{model}", schema_generator=_AsWritten)
    definitions = root.pop("$defs")
    for section in {section for field in FIELDS.values() if (section := section_of(field))}:
        takes_a_name = hasattr(section, "_from_name")
        # Null is a heading whose settings are all commented out.
        types = ["object", "null", "string"] if takes_a_name else ["object", "null"]
        definitions[section.__name__].update(type=types, patternProperties=dict(_dotted(section)))
    for block, name in (key.split(".") for key in DEPENDENT_DEFAULTS):
        del definitions[type(FIELDS[block].default).__name__]["properties"][name]["default"]
    dotted = dict(_dotted(Config))
    definitions["Round"] = _round(root["properties"])
    root["properties"]["per_round"] = {
        "description": Config.model_fields["per_round"].description,
        "type": ["object", "null"],
        "patternProperties": {"^[0-9]+$": _reference("Round"), **_in_rounds(r"^[0-9]+\.")},
        "additionalProperties": False,
    }
    del dotted[_under("per_round")]
    dotted |= {r"^per_round\.[0-9]+$": _reference("Round"), **_in_rounds(r"^per_round\.[0-9]+\.")}
    root["properties"]["extends"] = {
        "description": "A recipe or another file, whose settings come first.",
        "anyOf": [{"enum": list(RECIPES)}, _TEXT, _NULL],
    }
    heading = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "filterloop config"}
    return heading | root | heading | {"patternProperties": dotted, "definitions": definitions}


def _round(blocks: dict[str, Schema]) -> Schema:
    return {
        "type": ["object", "null"],
        "properties": {name: blocks[name] for name in marked(PER_ROUND)},
        "patternProperties": _in_rounds("^"),
        "additionalProperties": False,
    }


def _in_rounds(start: str) -> dict[str, Schema]:
    """Return the keys that can be set for one round, each after the pattern `start`."""
    blocks = {_exactly(name): {"$ref": f"#/properties/{name}"} for name in marked(PER_ROUND)}
    allowed, barred = (
        tuple(f"^{re.escape(key)}" for key in keys)
        for keys in ([f"{b}." for b in marked(PER_ROUND)], marked(WHOLE_LOOP))
    )
    keys = {key: value for key, value in _dotted(Config) if key.startswith(allowed) and not key.startswith(barred)}
    return {start + key[1:]: value for key, value in (keys if start == "^" else blocks | keys).items()}


def _dotted(section: type[Section], prefix: str = "") -> Iterator[tuple[str, Schema]]:
    """Yield keys such as `train.loss.kl` as patterns, which are checked but do not crowd an editor's suggestions."""
    for name, field in section.model_fields.items():
        key, inner = prefix + name, section_of(field)
        if prefix:
            yield _exactly(key), _reference(f"{section.__name__}/properties/{name}")
        if get_origin(field.annotation) is dict and inner:
            yield _exactly(f"{key}.NAME"), _reference(inner.__name__)
            yield from _dotted(inner, f"{key}.NAME.")
        elif inner:
            yield from _dotted(inner, f"{key}.")
        elif dict in map(get_origin, (field.annotation, *get_args(field.annotation))):
            yield _under(key), {}


def _exactly(key: str) -> str:
    return f"^{re.escape(key).replace('NAME', '[^.]+')}$"


def _under(key: str) -> str:
    return _exactly(key)[:-1] + r"\."


def _reference(place: str) -> Schema:
    return {"$ref": _DEFINITIONS + place}
