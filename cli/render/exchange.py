"""What `import` and `export` wrote."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

from nslabels.cli.output import QUERY, Commands, short_path
from nslabels.cli.render.evaluation import describe_threshold
from nslabels.errors import counted

if TYPE_CHECKING:
    from nslabels.exchange.export import Exported, ExportedModel
    from nslabels.exchange.import_ import Imported


def import_(result: Imported) -> Commands:
    added = f" {result.added:,} of them are new to the pool." if result.added else ""
    print(
        f"Wrote iteration {result.iteration}: {counted(result.images, 'image')} labelled by {result.teacher}, "
        f"over {counted(result.classes, 'class')}.{added}"
    )
    return [QUERY]


def export(result: Exported | ExportedModel) -> Commands:
    if result.format == "onnx":
        _print_model(cast("ExportedModel", result))
    else:
        kind = "image" if result.format in ("folders", "webdataset") else "row"
        print(f"Wrote {counted(cast('Exported', result).rows, kind)} to {short_path(result.path)}.")
    return []


def _print_model(result: ExportedModel) -> None:
    print(
        f"Wrote {result.model} to {short_path(result.path)}: {counted(result.classes, 'class')}, "
        f"{result.bytes / 1e6:,.1f} MB, "
        f"{result.latency_ms:,.1f} ms an image on one thread."
    )
    print(
        f"Agreement with the {'fp32' if result.int8 else 'stored'} model on {counted(result.images, 'image')}: "
        f"{result.agreement:.1%} of the labels, and a mean total variation of {result.total_variation:.4f}."
    )
    if int8 := result.int8:
        speed = int8.fp32_latency_ms / result.latency_ms
        layers = f"{int8.layers:.0%} of its layers compute in int8" if int8.layers else "Only its weights are in int8"
        print(f"{layers}. It has {result.bytes / int8.fp32_bytes:.0%} of fp32's size, and {speed:.1f}x its speed.")
        print(f"It changes {int8.changed:,} of {int8.confident:,} confident labels.")
        if int8.val_images:
            print(
                f"On {counted(int8.val_images, 'val image')}: {int8.val_accuracy:.1%}, and "
                f"{int8.fp32_val_accuracy:.1%} in fp32."
            )
    if result.threshold:
        print(describe_threshold(result.threshold))
    print(f"\nTo use it, with only `pip install onnxruntime pillow`:\n\n{result.usage}")
