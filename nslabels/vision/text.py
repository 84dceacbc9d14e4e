"""Zero-shot classification: a linear head from class names, by an open_clip model's text tower."""

import io
import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch.nn import functional

from nslabels import fs
from nslabels.errors import NslabelsError, listing, require
from nslabels.progress import Reporter
from nslabels.store import Store
from nslabels.vision import models
from nslabels.vision.class_names import imagenet_names
from nslabels.vision.hub import Repository
from nslabels.vision.open_clip_models import OpenClipModel

TEMPLATES = (
    "a photo of a {}.",
    "{}",
    "an image showing {}.",
    "a close-up photo of the {}.",
    "a low resolution photo of a {}.",
    "this is a picture of {}.",
)
# A prompt can cost a third as much as an image, so many classes get fewer templates each.
_MAX_PROMPTS = 300
_BATCH_SIZE = 32
_MIN_MEANINGFUL = 0.75  # of the classes
_PLACEHOLDERS = {"class", "cls", "label", "category", "type", "group", "cluster", "grade", "level", "stage", "sku"}
_WORDNET_ID = re.compile(r"n\d{8}")


def readable(name: str) -> str:
    """Return a class name as plain lower-case words: `AnnualCrop` is "annual crop"."""
    if _WORDNET_ID.fullmatch(name):
        name = imagenet_names().get(name, name)
    name = re.sub(r"^n\d{8}[-_ ]| \(n\d{8}\)$", "", name)
    name = re.sub(r"^\d+[._]\s*(?=[^\W\d_])", "", name)  # a serial number, as in 001.Black_footed_Albatross
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", " ", name)
    name = re.sub(r"[_-]", " ", name).replace("/", " or ")
    return " ".join(name.lower().split())


def names_have_meaning(classes: Sequence[str]) -> bool:
    """Return whether words tell most of these classes apart. They don't for `c0` and `c1`, numbers or codes."""
    words = [_words(name) for name in classes]
    counts = Counter(words)
    meaningful = sum(1 for some in words if some and counts[some] == 1)
    return len(classes) > 1 and meaningful >= _MIN_MEANINGFUL * len(classes)


def _words(name: str) -> tuple[str, ...]:
    """Return the parts of a name that could be words: in another script, or of three letters or more with a vowel."""
    if re.fullmatch(r"(?=.*\d)[0-9a-fA-F-]+", name):  # a hash or a UUID
        return ()
    parts = re.findall(r"[^\W\d]+", readable(name))
    return tuple(
        part
        for part in parts
        if not part.isascii() or (len(part) >= 3 and re.search("[aeiouy]", part) and part not in _PLACEHOLDERS)
    )


def class_prompts(descriptions: Mapping[str, str | None]) -> list[list[str]]:
    """Return each class's prompts: its description if it has one, else its name in each template."""
    templates = TEMPLATES[: max(1, _MAX_PROMPTS // len(descriptions))]
    counts = Counter(map(readable, descriptions))
    prompts = []
    for name, description in descriptions.items():
        words = readable(name) if counts[readable(name)] == 1 else name
        if not description:
            prompts.append([template.format(words) for template in templates])
        elif _words(name):
            prompts.append([description, f"a photo of a {words}, {description}"])
        else:
            prompts.append([description])
    return prompts


def zero_shot_head(
    store: Store,
    name: str,
    prompts: Mapping[str, str | None],
    features: NDArray[Any] | None = None,
    reporter: Reporter | None = None,
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Return the weight (classes, width) and bias of a linear head on the pooled features of the model `name`.

    `prompts` gives each class, in order, with its description or None. A class's text embedding is the mean over
    its prompts (prompt ensembling, as in CLIP).

    open_clip scales each image's embedding to length 1, which a linear head can't do. That never changes the top
    class, but it sets the temperature. So the logits are open_clip's for an embedding of length 1 or, given
    `features` (n, width) of some images, for one of their median length.
    """
    require(len(prompts) > 1, "Name at least two classes.")
    model = models.resolve(store, name).open_clip
    if model is None:
        raise NslabelsError(
            f"{name} has no text tower, so it can't classify by class names. "
            "Name an open_clip model, such as hf-hub:timm/ViT-B-16-SigLIP."
        )
    texts = _class_embeddings(model, class_prompts(prompts), reporter or Reporter())
    _require_distinct(list(prompts), texts)

    weight, bias = model.projection()
    scale = model.tensors("logit_scale")["logit_scale"].exp()
    if features is not None:
        embeddings = functional.linear(torch.tensor(np.asarray(features, np.float32)), weight, bias)
        scale = scale / embeddings.norm(dim=1).median()
    # What all classes share changes no probability, and without it the logits are small enough for half precision.
    texts = scale * (texts - texts.mean(0))
    return (texts @ weight).numpy(), (texts @ bias).numpy()


def _require_distinct(classes: list[str], texts: torch.Tensor) -> None:
    _, groups, counts = texts.round(decimals=4).unique(dim=0, return_inverse=True, return_counts=True)
    alike = [name for name, count in zip(classes, counts[groups], strict=True) if count > 1]
    require(not alike, f"The text tower can't tell some classes apart: {listing(alike)}. Give each a description.")


def _class_embeddings(model: OpenClipModel, prompts: list[list[str]], reporter: Reporter) -> torch.Tensor:
    """Return a unit vector for each class's prompts. The text tower is loaded only for those not in the cache."""
    home = fs.cache_folder() / "text"
    weights = model.weights_file.resolve()
    identity = [str(weights), fs.stamp(str(weights)), model.model_cfg]
    files = [home / f"{xxhash.xxh3_128_hexdigest(json.dumps([identity, some]).encode())}.npy" for some in prompts]
    vectors = {}
    for index, file in enumerate(files):
        with suppress(OSError, ValueError, EOFError):
            vectors[index] = torch.from_numpy(np.load(file))

    if missing := [index for index in range(len(prompts)) if index not in vectors]:
        encoded = _encode(model, [prompt for index in missing for prompt in prompts[index]], reporter)
        for index, some in zip(missing, encoded.split([len(prompts[index]) for index in missing]), strict=True):
            vectors[index] = functional.normalize(some.mean(0), dim=0)
            data = io.BytesIO()
            np.save(data, vectors[index].numpy())
            with suppress(OSError):  # a home folder that is read-only or full costs only time
                fs.write(str(files[index]), data.getvalue())
    return torch.stack([vectors[index] for index in range(len(prompts))])


@torch.no_grad()
def _encode(model: OpenClipModel, texts: list[str], reporter: Reporter) -> torch.Tensor:
    """Return a unit vector for each text."""
    task = "Reading class names"
    reporter.advance(task, 0, len(texts))
    tower = _text_tower(model)
    tokens = _tokenize(model, texts, tower.context_length)
    if tower.attn_mask is not None and tower.pool_type == "argmax" and tower.cls_emb is None:
        # A causal tower reads its answer at the end-of-text token, so the padding after that is wasted work.
        tokens = tokens[:, : int(tokens.argmax(1).max()) + 1]
    vectors = []
    for start in range(0, len(texts), _BATCH_SIZE):
        vectors.append(tower(tokens[start : start + _BATCH_SIZE]))
        reporter.advance(task, start + len(vectors[-1]), len(texts))
    return functional.normalize(torch.cat(vectors))


def _text_tower(model: OpenClipModel) -> Any:
    """Return open_clip's text tower, having read only its own weights and initialised none."""
    import open_clip  # takes a second, which cached classes save

    config = model.model_cfg
    text_cfg = config.get("text_cfg", {})
    require(
        text_cfg and not text_cfg.get("hf_model_name") and text_cfg.get("text_arch", "clip") == "clip",
        f"The text tower of {model.repository.name} is not a CLIP or SigLIP one, and only those are supported.",
    )
    with torch.device("meta"):
        both = open_clip.CustomTextCLIP(
            config["embed_dim"], {"layers": 1}, text_cfg, quick_gelu=config.get("quick_gelu", False)
        )
    tower = both.text.eval()
    tower.output_tokens = False
    # CustomTextCLIP's checkpoints have the tower's tensors under `text.`, and CLIP's at the top.
    found = model.tensors("text.", *tower.state_dict())
    tower.load_state_dict({name.removeprefix("text."): tensor for name, tensor in found.items()}, assign=True)
    if tower.attn_mask is not None:
        tower.attn_mask = tower.build_causal_mask()
    return tower


def _tokenize(model: OpenClipModel, texts: list[str], length: int) -> torch.Tensor:
    """Return token ids (texts, length). Hub tokenizers are read with `tokenizers`, as transformers is slow to load."""
    from open_clip.tokenizer import SimpleTokenizer, get_clean_fn
    from tokenizers import Tokenizer

    text_cfg = model.model_cfg["text_cfg"]
    options = text_cfg.get("tokenizer_kwargs") or {}
    require(
        not (text_cfg.get("tokenizer_mode") or text_cfg.get("tokenizer_type") or options.get("strip_sep_token")),
        f"The tokenizer of {model.repository.name} is not supported. Name a CLIP or SigLIP model.",
    )
    if not text_cfg.get("hf_tokenizer_name"):
        tokens: torch.Tensor = SimpleTokenizer(context_length=length, clean=options.get("clean", "lower"))(texts)
        return tokens

    repository = model.repository if model.repository.local else Repository(text_cfg["hf_tokenizer_name"], local=False)
    tokenizer = Tokenizer.from_file(str(repository.file("tokenizer.json")))
    pad = repository.read_json("tokenizer_config.json")["pad_token"]
    pad = pad["content"] if isinstance(pad, dict) else pad
    tokenizer.enable_truncation(length)
    tokenizer.enable_padding(length=length, pad_id=tokenizer.token_to_id(pad), pad_token=pad)
    clean = get_clean_fn(options.get("clean", "whitespace"))
    return torch.tensor([tokenizer.encode(clean(text)).ids for text in texts])
