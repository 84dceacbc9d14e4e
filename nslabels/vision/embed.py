"""`embed`: a backbone's features for every image that lacks them."""

import time
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, replace

import torch

from nslabels.errors import counted, require
from nslabels.options.inference import EmbedOptions
from nslabels.progress import Reporter
from nslabels.sources.lazy import read_unread
from nslabels.store import Store, features, tables
from nslabels.store.failures import Failure
from nslabels.store.features import TO_EMBED, FeatureRows, FeatureTable, FeatureWriter
from nslabels.store.images import Images
from nslabels.store.reader import ImageReader
from nslabels.store.tables import Ids
from nslabels.vision.backbone import Backbone, load_backbone
from nslabels.vision.cache import ImageCaches
from nslabels.vision.device import pick_precision
from nslabels.vision.distributed import Ranks, launch
from nslabels.vision.encoder import Encoder
from nslabels.vision.image_job import ImageJob


@dataclass(frozen=True, kw_only=True)
class Embedded:
    model: str
    img_size: int
    layers: dict[str, int]  # each one's width
    table: str
    images: int  # that have features now
    embedded: int  # of those, how many this command made
    failed: int
    precision: str  # this and the next are those of the table's first rows
    runtime: str
    device: str
    ranks: int
    seconds: float
    notes: list[str]


def embed(options: EmbedOptions) -> Embedded:
    """Cache a backbone's features for the images of every split. What the store has already is not made again."""
    store = Store.open(options.store)
    reporter = Reporter(options.progress)
    with launch(embed, options) as ranks:
        device = ranks.device(options.device)
        precision = pick_precision(options.precision, device)
        ranks.require_store(store)
        ranks.run_on_rank0(lambda: read_unread(store, None, reporter))
        store.catalog.refresh()
        backbone = load_backbone(store, options.model, device, options.img_size, check_weights=True)
        ids = ranks.run_on_rank0(lambda: Images(store).ids(TO_EMBED))
        before = features.find(store, backbone.key)
        had = int(before.has(ids).sum()) if before else 0
        started = time.perf_counter()
        table = ensure_features(
            store,
            backbone,
            device,
            precision,
            ranks,
            reporter,
            batch_size=options.batch_size,
            compile=options.compile,
            int8=options.int8 if options.precision == "auto" else bool(options.int8),
        )
        seconds = time.perf_counter() - started
        ranks.run_on_rank0(table.build_index)
    asked = "int8" if options.int8 else options.precision
    kept = table.record.precision
    if had and kept != asked and (asked in ("fp32", "int8") or (kept == "int8" and options.int8 is False)):
        new = f" New ones are in {kept} too, so that all can be compared." if kept in ("fp32", "int8") else ""
        reporter.note(f"{counted(had, 'image')} had features already, which stay in {kept}.{new}")
    count = int(table.has(ids).sum())
    return Embedded(
        model=backbone.name,
        img_size=table.record.img_size,
        layers=table.layers,
        table=store.uri(table.record.table),
        images=count,
        embedded=count - had,
        failed=len(ids) - count,
        precision=table.record.precision,
        runtime=table.record.runtime,
        device=str(device),
        ranks=ranks.size,
        seconds=seconds,
        notes=reporter.notes,
    )


def ensure_features(
    store: Store,
    backbone: Backbone,
    device: torch.device,
    precision: str,
    ranks: Ranks,
    reporter: Reporter,
    ids: Ids | None = None,
    *,
    batch_size: int | None = None,
    compile: bool | None = None,
    int8: bool | None = False,
    caches: ImageCaches | None = None,
) -> FeatureTable:
    """Return a backbone's features, after making those that `ids` lack: by default the images of every split.

    An image that can't be read is recorded as a failure and stays missing, which `FeatureTable.has` tells.
    `int8` is as for an `Encoder`, and counts only for a new table. Every rank must call this.
    """
    ranks.require_same("backbone", backbone.key)

    def plan() -> tuple[int, Ids]:
        store.catalog.refresh()
        images = Images(store)
        wanted = images.ids(TO_EMBED) if ids is None else tables.distinct(ids)
        writer = FeatureWriter(store, backbone.record, precision)
        require(len(wanted) or not writer.empty, "There are no images to embed. Add some with `nslabels add FOLDER`.")
        writer.publish([])  # a job that was killed at its first commit has left the table unrecorded
        return images.version, writer.missing(wanted)

    failed: set[int | None] = set()
    while True:  # more than once only if another command was embedding some of the same images
        version, missing = ranks.run_on_rank0(plan)
        store.catalog.refresh()
        table = features.find(store, backbone.key)
        if table and len(missing) <= len(failed) and failed.issuperset(missing.tolist()):
            return table
        if table:  # new rows are to be like the first, whichever command adds them
            precision = "fp32" if table.record.precision == "fp32" else precision
            int8 = table.record.precision == "int8"
        ranks.all_gather(lambda: backbone.network is None)  # if one rank can't load the weights, all get its error
        encoder = Encoder(
            backbone.extractor(),
            backbone.preprocessing,
            device,
            precision,
            reporter,
            name=backbone.name,
            batch_size=batch_size,
            compile=compile,
            int8=int8,
            caches=caches,
        )
        failed |= {
            failure.id for failure in _write(Images(store, version), backbone, encoder, missing, ranks, reporter)
        }


def _write(
    images: Images, backbone: Backbone, encoder: Encoder, ids: Ids, ranks: Ranks, reporter: Reporter
) -> list[Failure]:
    files = ImageReader(images)

    def encode(some: Ids) -> Generator[tuple[FeatureRows, list[Failure]], None, None]:
        with closing(encoder.encode(files, some)) as batches:
            yield from ((FeatureRows(batch.ids, batch.rows), batch.failures) for batch in batches)

    encoder.prepare(files, ids)
    writer = FeatureWriter(images.store, replace(backbone.record, runtime=encoder.runtime), encoder.precision)
    return ImageJob("Embedding", images.store, encode, writer, ranks, reporter).run(ids, encoder.edges(ids))
