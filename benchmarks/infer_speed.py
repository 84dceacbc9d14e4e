"""`infer` against timm's loader, in steady state, each side in a fresh process."""

import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, islice
from multiprocessing import get_context
from pathlib import Path
from typing import Annotated, Any

import timm
import torch
import typer

import nslabels
from benchmarks.common import TEACHERS, empty_folder, link, photos_in
from nslabels.threads import cores
from nslabels.vision.hardware import pick_device, pick_precision

Ticks = list[tuple[float, int]]  # when, and how many images were done


def timm_loader(teacher: str, channels_last: bool) -> Ticks:
    """timm's inference script, less its writing of results. On a GPU it gets AMP too."""
    device = pick_device(None)
    gpu, layout = device.type == "cuda", torch.channels_last if channels_last else torch.contiguous_format
    torch.backends.cudnn.benchmark = True
    network = timm.create_model(teacher, pretrained=True).eval().to(device, memory_format=layout)  # type: ignore[call-overload]
    loader = timm.data.create_loader(
        timm.data.create_dataset("", "photos"),
        batch_size=256 if gpu else 32,
        num_workers=cores(),
        use_prefetcher=gpu,
        pin_memory=gpu,
        device=device,
        **timm.data.resolve_model_data_config(network),
    )
    ticks, done = [], 0
    with torch.no_grad(), torch.autocast(device.type, enabled=gpu):
        for images, _ in loader:
            done += len(network(images.to(device, memory_format=layout)).softmax(1).topk(16).values.cpu())
            ticks.append((time.perf_counter(), done))
    return ticks


def ours(teacher: str, compile: bool) -> Ticks:
    """From files on disk to a committed iteration."""
    ticks: Ticks = []

    def tick(event: nslabels.Progress | nslabels.Notice) -> None:
        if isinstance(event, nslabels.Progress):
            ticks.append((time.perf_counter(), event.done))

    result = nslabels.infer(teacher=teacher, compile=compile, progress=tick)
    return [*ticks, (time.perf_counter(), result.images)]


def steady_rate(side: Callable[..., Ticks], *arguments: Any) -> float:
    """Images a second, after the first quarter."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        ticks = process.submit(side, *arguments).result()
    (end, total) = ticks[-1]
    start, done = next(tick for tick in ticks if tick[1] >= total / 4)
    return (total - done) / (end - start)


def main(
    photos: Path,
    teacher: Annotated[list[str] | None, typer.Option(help="Default: a ResNet, an EfficientNet and a ViT.")] = None,
    images: Annotated[int | None, typer.Option(help="Default: 100,000 on a GPU, else 512.")] = None,
) -> None:
    device = pick_device(None)
    files = list(islice(cycle(photos_in(photos)), images or (100_000 if device.type == "cuda" else 512)))
    print(f"{len(files):,} photos on {device} ({pick_precision('auto', device)}) with {cores()} cores")
    with empty_folder():
        link(files, Path("photos"))
        nslabels.add("photos")
        for name in teacher or TEACHERS:
            plain, tuned = (steady_rate(timm_loader, name, channels_last) for channels_last in (False, True))
            print(f"{name}: timm {plain:,.1f}/s, with channels-last {tuned:,.1f}/s", flush=True)
            for compile in (False, True):
                rate = steady_rate(ours, name, compile)
                print(
                    f"{name}: nslabels {'compiled' if compile else 'eager'} {rate:,.1f}/s, "
                    f"{rate / plain:.2f}x timm, {rate / tuned:.2f}x with channels-last",
                    flush=True,
                )


if __name__ == "__main__":
    typer.run(main)
