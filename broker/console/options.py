"""A command's options are one pydantic model. Each field is a flag, an `EPISODE_BROKER_*` variable and a TOML key.

A flag beats a variable, which beats the file, which beats the field's default.
"""

import argparse
import difflib
import ipaddress
import tomllib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
)
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from broker.console import other_configs
from broker.console.variables import ENV_PREFIX as ENV_PREFIX
from broker.console.variables import read_variable, suits_another_command, token_file_setting, variable_for
from broker.episodes import MAX_NAME_LENGTH, MIB, BrokerError

MAX_CONFIG_BYTES = MIB
_MAX_COUNT = 1_000_000


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise ValueError("it must be HOST:PORT")
    return host.strip("[]"), int(port)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _check_address(address: str) -> str:
    split_address(address)
    return address


def _not_a_boolean(value: object) -> object:
    """pydantic would read TOML's `true` as 1."""
    if isinstance(value, bool):
        raise ValueError("it must be a number")
    return value


def _beside_config(path: Path, info: ValidationInfo) -> Path:
    folder: Path = (info.context or {}).get(info.field_name, Path())
    return (folder / _with_home(path)).absolute()


def _with_home(path: Path) -> Path:
    try:
        return path.expanduser()
    except RuntimeError:
        raise ValueError("it is in the home of a user who does not exist") from None


Address = Annotated[str, AfterValidator(_check_address)]
Seconds = Annotated[float, Field(gt=0, le=1e9), BeforeValidator(_not_a_boolean)]
SecondsOrZero = Annotated[float, Field(ge=0, le=1e9), BeforeValidator(_not_a_boolean)]
Count = Annotated[int, Field(ge=0, le=_MAX_COUNT), BeforeValidator(_not_a_boolean)]
Positive = Annotated[int, Field(ge=1, le=_MAX_COUNT), BeforeValidator(_not_a_boolean)]
Name = Annotated[str, Field(min_length=1, max_length=MAX_NAME_LENGTH)]
File = Annotated[Path, AfterValidator(_beside_config)]
lower_case = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


def option(default: Any, metavar: str, description: str) -> Any:
    """A field that is also a flag. A switch has no metavar."""
    return Field(default, title=metavar, description=description)


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, str_strip_whitespace=True)

    @field_validator("*", mode="before")
    @classmethod
    def _has_no_nul(cls, value: object) -> object:
        """No path, address or argument can hold one."""
        if isinstance(value, str) and "\0" in value:
            raise ValueError("it must not hold a NUL character")
        return value


class LogOptions(Options):
    log_level: Annotated[Literal["debug", "info", "warning", "error"], lower_case] = option(
        "info", "LEVEL", "debug, info, warning or error"
    )
    log_json: bool = option(False, "", "write logs as JSON lines")


class JsonOptions(Options):
    # pydantic's models have a method named json.
    as_json: bool = Field(False, alias="json", title="", description="print JSON")


Model = TypeVar("Model", bound=Options)


def flags(model: type[Options]) -> dict[str, FieldInfo]:
    return {name: field for name, field in _fields(model).items() if field.description}


def _fields(model: type[Options]) -> dict[str, FieldInfo]:
    return {field.alias or name: field for name, field in model.model_fields.items()}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_flags(parser: argparse.ArgumentParser, model: type[Options], tokens: Sequence[str] = ()) -> None:
    """`tokens` are those that the command presents to a broker, best first, such as `admin_token`."""
    parser.set_defaults(tokens=tokens)
    parser.add_argument("--config", metavar="FILE", help="a TOML file with any of these flags as keys")
    for name, field in flags(model).items():
        flag = _flag(name)
        if field.title:
            default = f"{field.default:g}" if isinstance(field.default, float) else field.default
            shown = "" if default in (None, "") else f" (default: {default})"
            parser.add_argument(flag, metavar=field.title, help=f"{field.description}{shown}")
        else:
            parser.add_argument(flag, action=argparse.BooleanOptionalAction, help=field.description)


def config_path(arguments: argparse.Namespace) -> Path | None:
    given = arguments.config or read_variable("config")
    try:
        return _with_home(Path(given)).absolute() if given else None
    except ValueError as error:
        raise BrokerError(f"cannot read the config {given}: {error}. Check the path.") from None


def read_options(model: type[Model], arguments: argparse.Namespace) -> Model:
    path = config_path(arguments)
    values = _from_config(model, path, arguments) if path else {}
    folders = dict.fromkeys(values, path.parent) if path else {}
    origins: dict[str, str] = {}
    for name in flags(model):
        weakest_first = _from_variable(model, name, arguments.tokens) | {_flag(name): getattr(arguments, name)}
        for origin, value in weakest_first.items():
            if value is not None:
                values[name] = value
                origins[name] = origin
                folders.pop(name, None)  # only a path from the file is relative to the file

    def origin_of(key: str) -> str:
        return origins.get(key.replace("-", "_")) or f"{path}: {key}"

    return validated(model, values, origin_of, folders)


def _from_config(model: type[Options], path: Path, arguments: argparse.Namespace) -> dict[str, Any]:
    """From another command's config, only the way to the broker is taken."""
    table = _read_toml(path)
    config = {_field_name(key): value for key, value in table.items()}
    owner = other_configs.written_for(config.keys(), _fields(model).keys())
    if owner == "broker" and arguments.tokens:
        return other_configs.from_brokers(config, arguments.tokens)
    if owner == "this command" or arguments.config:  # only the variable names a file for every command
        return _keys(model, table, str(path))
    return other_configs.from_diallers(config) if arguments.tokens else {}


def _from_variable(model: type[Options], name: str, tokens: Sequence[str]) -> dict[str, str]:
    """The variable for a field and its value, if one is set and is meant for this command."""
    setting = token_file_setting(tokens) if name == "token_file" else name
    value = read_variable(setting) if setting else None
    if setting is None or value is None:
        return {}
    if suits_another_command(name, value) and not _accepts(model, name, value):
        return {}
    return {variable_for(setting): value}


def _accepts(model: type[Options], name: str, value: str) -> bool:
    try:
        model.model_validate({name: value})
    except ValidationError:
        return False
    return True


def validated(
    model: type[Model], values: Mapping[str, Any], origin: Callable[[str], str], folders: Mapping[str, Path]
) -> Model:
    try:
        return model.model_validate(values, context=folders)
    except ValidationError as errors:
        error = errors.errors()[0]
        *tables, name = map(str, error["loc"])
        key = ".".join([*tables, name.replace("_", "-")])
        raise BrokerError(f"{origin(key)} {problem_in(error)}.") from None


def problem_in(error: ErrorDetails) -> str:
    """The words that follow a field's name."""
    problem = error["msg"].removeprefix("Value error, ").replace("Input should", "it must")
    return "is missing" if error["type"] == "missing" else f"is {error['input']!r:.80}, but {problem}"


def read_bytes(path: Path, what: str, limit: int = MAX_CONFIG_BYTES) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(limit + 1)
    except OSError as error:
        raise BrokerError(f"cannot read {what} {path}: {error.strerror}. Check the path.") from None
    if len(content) > limit:
        raise BrokerError(f"{what} {path} is over the limit of {limit // MIB} MiB. Check the path.")
    return content


def read_text(path: Path, what: str, limit: int = MAX_CONFIG_BYTES) -> str:
    try:
        return read_bytes(path, what, limit).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise BrokerError(f"{what} {path} is not UTF-8. Save it as UTF-8.") from None


def read_token(path: Path | None, variable: str) -> str:
    """A token from its file, or else from the environment. Tokens are never flags, which other users can see."""
    text = read_text(path, "the token file") if path else read_variable(variable) or ""
    token = text.strip()
    if (path and not token) or not (token.isascii() and token.isprintable()):
        raise BrokerError(f"{path or ENV_PREFIX + variable} must hold one token: a single line of ASCII.")
    return token


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path, "the config"))
    except (ValueError, RecursionError) as error:
        raise BrokerError(f"{path} is not valid TOML: {error}.") from None


def _field_name(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def _keys(model: type[Options], table: Mapping[str, Any], where: str) -> dict[str, Any]:
    """The table with its keys as field names, whatever their case and whether they use `-` or `_`."""
    values: dict[str, Any] = {}
    fields = _fields(model)
    for key, value in table.items():
        name = _field_name(key)
        if name in values:
            raise BrokerError(f'{where}: "{key}" is set twice, in two spellings. Keep one.')
        if name not in fields:
            near = difflib.get_close_matches(name, fields, n=1)
            fix = f'Did you mean "{near[0].replace("_", "-")}"?' if near else "See --help for the settings."
            raise BrokerError(f'{where}: "{key}" is not a setting here. {fix}')
        entry = _entry_model(fields[name])
        if entry and isinstance(value, dict):
            value = {
                title: _keys(entry, inner, f"{where}: [{name}.{title}]") if isinstance(inner, dict) else inner
                for title, inner in value.items()
            }
        values[name] = value
    return values


def _entry_model(field: FieldInfo) -> type[Options] | None:
    """For a table of tables, such as `[bundles.NAME]`, the model of each inner one."""
    match get_args(field.annotation):
        case (_, type() as entry, *_) if issubclass(entry, Options):
            return entry
    return None
