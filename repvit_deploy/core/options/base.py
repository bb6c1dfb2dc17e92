"""The option types, and the options of every command that loads a checkpoint."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from typing_extensions import Self

from repvit_deploy.core.class_list import ClassList, parse_class_list
from repvit_deploy.core.errors import UserError
from repvit_deploy.core.spec import (
    ActivationName,
    Device,
    FoldIdentity,
    HeadOption,
    Size,
    TaskOption,
    check_shape,
    parse_size,
)

DEFAULT_MAX_DROP = 1.0
DEFAULT_TARGET = "ort"
BUILTIN_TARGETS = "ort, openvino, ncnn or trt"  # for help text only: the backend registry validates --target
AnyPath = str | PathLike[str]


@dataclass(frozen=True)
class Flag:
    """The command-line form of an option. `cli_type` is the type that the CLI accepts, if it is not the field's."""

    help: str
    metavar: str | None = None
    cli_type: Any = None
    short_name: str | None = None


def format_flag_name(field: str) -> str:
    return f"--{field.replace('_', '-')}"


def convert_to_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


Count = Annotated[int, Field(ge=1)]
Confidence = Annotated[float, Field(ge=0, lt=1)]
Points = Annotated[float, Field(ge=0)]
Seconds = Annotated[float, Field(ge=0, le=86400)]
Milliseconds = Annotated[float, Field(gt=0)]
Threads = Annotated[int, Field(ge=1, le=1024)]
DeviceOption = Annotated[Device | None, Flag("By default, the GPU if there is one.")]
TimingThreads = Annotated[Threads | None, Flag("CPU threads to time with. By default, one for each core.", "N")]
TimingSeconds = Annotated[Seconds, Flag("Time for at least this long.", "S")]


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True, allow_inf_nan=False)

    @classmethod
    def parse(cls, keywords: dict[str, Any]) -> Self:
        """Validate the `keywords` of an API function. A value that is None or empty selects the default."""
        if unknown_names := keywords.keys() - cls.model_fields.keys():
            raise TypeError(f"unknown options: {', '.join(sorted(unknown_names))}")
        try:
            return cls(**{name: value for name, value in keywords.items() if value not in (None, "", [], ())})
        except ValidationError as error:
            details = error.errors()[0]
            rule = details["msg"].removeprefix("Input ").replace("greater than or equal to", "at least")
            rule = rule.replace("less than or equal to", "at most")
            raise UserError(f"{format_flag_name(str(details['loc'][0]))} {rule}, not {details['input']!r}.") from error


class SourceOptions(Options):
    """The options of every command that loads a checkpoint. None selects the run's setting, or the checkpoint's."""

    code: Annotated[
        list[Path] | None,
        BeforeValidator(convert_to_list),
        Flag("A .py file with the model's own classes, or a fork's directory. Repeatable.", "PATH"),
    ] = None
    arch: Annotated[str | None, Flag("For bare weights: a timm model, or a class or factory in --code.", "NAME")] = None
    weights: Annotated[str | None, Flag("The checkpoint entry to load. By default, the EMA.", "KEY")] = None
    head: Annotated[HeadOption | None, Flag("YOLO26's output. By default, raw.")] = None
    fold_identity: Annotated[
        FoldIdentity | None, Flag("Residual adds to fold. By default, auto: those that add no work.")
    ] = None
    normalize: Annotated[str | None, Flag("Input normalization: imagenet, none, or MEAN/STD.", "SPEC")] = None
    activation: Annotated[ActivationName | None, Flag("For a RepViT built from bare weights. By default, gelu.")] = None
    task: Annotated[
        TaskOption | None, Flag("Whether a single output vector holds class scores. By default, inferred.")
    ] = None
    data: Annotated[
        Path | None,
        Flag(
            "An image directory, a video, a YOLO data.yaml, a COCO JSON file, or an annotation tool's export.", "PATH"
        ),
    ] = None
    trust: Annotated[bool, Flag("Let the checkpoint run any code.")] = False
    out: Annotated[
        Path | None, Flag("The run directory. By default, deploy/<name>-<hash>.", "DIR", short_name="-o")
    ] = None


class LoadOptions(SourceOptions):
    imgsz: Annotated[
        Size | None,
        BeforeValidator(parse_size),
        Flag("640, or height x width as 480x640. By default, the checkpoint's.", "SIZE", str | None),
    ] = None
    batch: Annotated[Count | None, Flag("The batch size. By default, 1.", "N", int | None)] = None
    classes: Annotated[
        ClassList | None,
        BeforeValidator(parse_class_list),
        Flag("Keep only these classes, by name or index, such as dog,person.", "LIST", str | None),
    ] = None

    @model_validator(mode="after")
    def _check_shape_limits(self) -> Self:
        check_shape(self.batch or 1, self.imgsz or (1, 1))
        return self
