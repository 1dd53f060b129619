"""A method as a tool: its schema from its type hints and docstring, and the model's arguments checked against that."""

import inspect
import typing
from collections.abc import Callable
from typing import Annotated, Any

import docstring_parser
from pydantic import ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema

from broker.console.text import describe
from broker.episodes import Tool, why_uncallable
from broker.sources.classes.mistakes import mistake
from broker.sources.protocol import BadArguments, parse_arguments

_SHOWN_PROBLEMS = 5


class _WithoutTitles(GenerateJsonSchema):
    """They only repeat the names, in every prompt."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class Signature:
    def __init__(self, name: str, method: Callable[..., object]) -> None:
        """`method` is bound. Raises `BrokerError`."""
        if problem := why_uncallable(name, by_gym=True):
            raise mistake(method, problem)
        documented = docstring_parser.parse(inspect.getdoc(method) or "")
        described = {each.arg_name: each.description for each in documented.params}
        parameters = inspect.signature(method).parameters.values()
        # By number, since pydantic keeps some names for itself.
        self._names = {f"field_{number}": each.name for number, each in enumerate(parameters)}
        try:
            hints = typing.get_type_hints(method, include_extras=True)
            fields = [_field(method, each, hints, described.get(each.name)) for each in parameters]
            config = ConfigDict(extra="forbid", allow_inf_nan=False)
            self._model = create_model(name, __config__=config, **dict(zip(self._names, fields, strict=True)))
            schema = self._model.model_json_schema(schema_generator=_WithoutTitles)
        except (NameError, PydanticUserError) as error:
            cause = describe(error).splitlines()[0].partition(". Set ")[0]
            fix = "Use types that JSON has, such as str, int, list[str], a Literal or a pydantic model"
            raise mistake(method, f'the type hints of tool "{name}" give no schema: {cause}. {fix}.') from None
        del schema["title"]
        self.tool = Tool(name, (documented.description or "").strip(), schema)

    def keywords(self, arguments: bytes) -> dict[str, Any]:
        """Raises `BadArguments`."""
        try:
            given = self._model.model_validate(parse_arguments(arguments))
        except ValidationError as errors:
            problems = [f"{'.'.join(map(str, each['loc']))[:200]}: {each['msg']}." for each in errors.errors()]
            raise BadArguments(" ".join(["The arguments do not fit.", *problems[:_SHOWN_PROBLEMS]])) from None
        return {name: getattr(given, field) for field, name in self._names.items()}


def _field(
    method: Callable[..., object], given: inspect.Parameter, hints: dict[str, Any], described: str | None
) -> Any:
    if given.kind not in (given.POSITIONAL_OR_KEYWORD, given.KEYWORD_ONLY):
        raise mistake(method, f'a model cannot give a tool "{given}". Make each argument a plain, named one.')
    if given.name not in hints:
        raise mistake(method, f'the argument "{given.name}" has no type hint. Write it as "{given.name}: str", say.')
    details = Field(alias=given.name, description=described) if described else Field(alias=given.name)
    return Annotated[hints[given.name], details], ... if given.default is given.empty else given.default
