"""A scatter plot of accuracy against latency."""

import io
from collections.abc import Sequence
from dataclasses import dataclass

from repvit_deploy.core.report_files import PLOT_CREATOR

_MIN_ACCURACY_SPAN = 10.0  # points
_MARKERS = "osD^vPX"


@dataclass(frozen=True)
class PlotPoint:
    name: str
    latency_ms: float
    accuracy: float
    is_filled: bool = True
    interval_ms: tuple[float, float] | None = None


def render_accuracy_plot(points: Sequence[PlotPoint], metric: str, file_format: str, title: str = "") -> bytes:
    """Render `points` in `file_format`: svg, png or pdf.

    The latency axis starts at 0 and the accuracy axis has a minimum span, so that the scale does not magnify noise.
    """
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.subplots()
    for index, point in enumerate(sorted(points, key=lambda point: point.latency_ms)):
        color = f"C{index % 10}"
        marker = _MARKERS[index % len(_MARKERS)]
        # matplotlib hides a label that starts with _, and parses $ as math.
        label = " " + point.name.replace("$", r"\$")
        face_color = color if point.is_filled else "none"
        axes.scatter(
            point.latency_ms, point.accuracy, 50, marker=marker, edgecolors=color, facecolors=face_color, label=label
        )
        if point.interval_ms:
            axes.hlines(point.accuracy, *point.interval_ms, color)
    low, high = min(point.accuracy for point in points), max(point.accuracy for point in points)
    margin = max((_MIN_ACCURACY_SPAN - (high - low)) / 2, 0.1 * (high - low))
    axes.set(xlabel="Latency of the exported file, ms", ylabel=metric, ylim=(low - margin, high + margin))
    axes.set_xlim(0, 1.1 * max(point.latency_ms for point in points))
    axes.ticklabel_format(useOffset=False)
    axes.set_title(title, size=9, loc="left", parse_math=False)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=2, fontsize=8, frameon=False)
    content = io.BytesIO()
    figure.savefig(content, format=file_format.lower(), dpi=150, metadata={"Creator": PLOT_CREATOR})
    return content.getvalue()
