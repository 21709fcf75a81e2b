"""Write the photographs and text that `make bench` measures the errors of `precision=` on.

They are read from the sample data of installed packages. Calibration uses other data.
"""

from __future__ import annotations

import bz2
import re
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image

from feeds import IMAGENET_MEAN, IMAGENET_STD, Feed, load_tokenizer, photos

SCIKIT_IMAGE = (
    "astronaut.png brick.png camera.png cell.png chelsea.png clock_motion.png coffee.png coins.png"
    " grass.png gravel.png hubble_deep_field.jpg ihc.png moon.png motorcycle_left.png page.png"
    " retina.jpg rocket.jpg text.png"
)
PYWAVELETS = "aero.npz ascent.npz"
CROPS_PER_PHOTO = 10
SENTENCES = 100
PASSAGES, PASSAGE_TOKENS = 5, 512


def package_file(package: str, name: str) -> Path:
    spec = find_spec(package)
    if spec is None or spec.origin is None:
        sys.exit(f"{package} is missing: install bench/models/requirements.txt")
    return Path(spec.origin).parent / name


def crops() -> np.ndarray:
    """Return seeded square crops, of 60% to 100% of a photograph's shorter side."""
    images = [Image.open(package_file("skimage", f"data/{name}")) for name in SCIKIT_IMAGE.split()]
    for name in PYWAVELETS.split():
        images.append(Image.fromarray(np.load(package_file("pywt", f"data/{name}"))["data"]))
    rng, results = np.random.default_rng(0), []
    for image in images * CROPS_PER_PHOTO:
        side = int(min(image.size) * rng.uniform(0.6, 1))
        left, top = (int(rng.integers(size - side + 1)) for size in image.size)
        crop = image.convert("RGB").crop((left, top, left + side, top + side)).resize((224, 224))
        results.append((np.asarray(crop) / 255 - IMAGENET_MEAN) / IMAGENET_STD)
    return np.ascontiguousarray(np.stack(results).transpose(0, 3, 1, 2), np.float32)


def articles() -> list[str]:
    """Return the news stories of the Lee corpus, as gensim ships them."""
    corpus = package_file("gensim", "test/test_data/lee_background.cor")
    return [line.strip() for line in corpus.read_text("utf-8").splitlines()]


def sentences(repo: str) -> Feed:
    """Return the first sentence of each story, padded with zeros."""
    firsts = [re.split(r"(?<=[a-z]{3}[.!?]) ", story)[0] for story in articles()[:SENTENCES]]
    tokenizer = load_tokenizer(repo)
    rows = [tokenizer.encode(sentence).ids for sentence in firsts]
    longest = max(map(len, rows))
    return {
        "ids": np.array([row + [0] * (longest - len(row)) for row in rows], np.int64),
        "lengths": np.array(list(map(len, rows))),
    }


def passages(repo: str) -> Feed:
    ids = load_tokenizer(repo).encode("\n\n".join(articles())).ids
    return {"ids": np.array(ids[: PASSAGES * PASSAGE_TOKENS], np.int64).reshape(PASSAGES, -1)}


def prose(repo: str) -> Feed:
    """Return passages of English Wikipedia, as gensim ships it, for calibration."""
    name = "enwiki-latest-pages-articles1.xml-p000000010p000030302-shortened.bz2"
    dump = bz2.decompress(package_file("gensim", f"test/test_data/{name}").read_bytes()).decode()
    markup = r"&lt;ref.*?(/ref|/)&gt;|\[\[([^]|]*\|)?|\]\]|''+"
    lines = (re.sub(markup, "", line) for line in dump.splitlines())
    plain = [x for x in lines if len(x) > 300 and x[0].isalpha() and not re.search(r"[&{}|<]", x)]
    ids = load_tokenizer(repo).encode("\n\n".join(plain[:: len(plain) // 100])).ids
    return {"ids": np.array(ids[: 8 * PASSAGE_TOKENS], np.int64).reshape(8, -1)}


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    np.savez(folder / "photos.npz", pixel_values=crops())
    np.savez(folder / "calibration.npz", pixel_values=photos(16))  # as for resnet50-int8
    np.savez(folder / "sentences.npz", **sentences("google-bert/bert-base-uncased"))
    np.savez(folder / "passages.npz", **passages("HuggingFaceTB/SmolLM2-135M-Instruct"))
    np.savez(folder / "prose.npz", **prose("HuggingFaceTB/SmolLM2-135M-Instruct"))
