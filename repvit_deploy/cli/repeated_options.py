"""Reject an option that takes one value and receives several. The parser would silently use the last."""

from copy import copy
from typing import Any

from typer.core import TyperCommand, TyperOption

from repvit_deploy.core.errors import UserError, escape_newlines


class StrictCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        provided_values = self._collect_option_values(ctx, list(args))
        remaining_args = super().parse_args(ctx, args)  # first, so that --help and usage errors take precedence
        for option in filter(_is_single_valued, self.params):
            values = list(dict.fromkeys(provided_values.get(option.name or "", ())))
            if len(values) > 1:
                value_list = ", ".join(f"'{escape_newlines(value)}'" for value in values)
                raise UserError(f"{option.opts[0]} takes one value in {self.name}, and got {value_list}.")
        return remaining_args

    def _collect_option_values(self, ctx: Any, args: list[str]) -> dict[str, Any]:
        """Parse `args` as if every option that takes a value were repeatable."""
        command = copy(self)
        command.params = [copy(parameter) for parameter in self.params]
        for option in filter(_is_single_valued, command.params):
            option.multiple = True
        values, _, _ = command.make_parser(ctx).parse_args(args)
        return values


def _is_single_valued(parameter: object) -> bool:
    return isinstance(parameter, TyperOption) and not (parameter.multiple or parameter.is_flag or parameter.count)
