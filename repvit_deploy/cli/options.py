"""Generate a command's flags from its options model."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from pydantic.fields import FieldInfo
from typer import Option

from repvit_deploy.core.options.base import Flag, Options, SourceOptions, format_flag_name

Command = Callable[..., None]
JsonOption = Annotated[Path | None, Option("--json", help="Write the report as JSON.", metavar="FILE")]
MarkdownOption = Annotated[Path | None, Option(help="Write the report as Markdown.", metavar="FILE")]
VerboseOption = Annotated[bool, Option("--verbose", "-v", help="Show each check, and why an add or a BN is unfused.")]


def add_option_flags(options_class: type[Options]) -> Callable[[Command], Command]:
    """Return a decorator that replaces `**options` in a command's signature with the fields of `options_class`.

    The fields that all commands share, those of `SourceOptions`, come last.
    """

    def update_signature(command: Command) -> Command:
        signature = inspect.signature(command)
        parameters = [
            parameter for parameter in signature.parameters.values() if parameter.kind is not parameter.VAR_KEYWORD
        ]
        field_names = sorted(options_class.model_fields, key=lambda name: name in SourceOptions.model_fields)
        parameters += [_create_parameter(name, options_class.model_fields[name]) for name in field_names]
        vars(command).update(__signature__=signature.replace(parameters=parameters))
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return update_signature


def _create_parameter(name: str, field: FieldInfo) -> inspect.Parameter:
    flag = next(item for item in field.metadata if isinstance(item, Flag))
    flag_names = [format_flag_name(name)]
    if flag.short_name:
        flag_names.append(flag.short_name)
    option = Option(*flag_names, help=flag.help, metavar=flag.metavar)
    default = None if field.default == () else field.default
    annotation: Any = Annotated[flag.cli_type or field.annotation, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
