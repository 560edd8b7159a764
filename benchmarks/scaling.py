"""Measure time and memory on large inputs: the data path, the scoring gallery and the negative pool."""

import multiprocessing
import resource
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path
from time import perf_counter, process_time

import numpy as np
import torch
from harness.common import (
    COMPUTE_DTYPE,
    CPU,
    CommandParser,
    make_placeholder_pairs,
    print_header,
    print_row,
    use_empty_cache,
)
from torch import Tensor, nn
from torch.nn import functional as F
from webdataset.writer import TarWriter

from vlarmor.attacks.negatives.faiss_index import NearestNeighborIndex
from vlarmor.attacks.negatives.miner import NegativeMiner
from vlarmor.attacks.negatives.pool import EmbeddedPool
from vlarmor.attacks.settings import NegativeSettings
from vlarmor.data import DataSettings, ShardSet, load_pairs
from vlarmor.data.shards.stream import ShardStream
from vlarmor.demo.dataset import load_scenes
from vlarmor.evaluation import RetrievalEvaluator
from vlarmor.evaluation.retrieval_set import RetrievalSet
from vlarmor.models import Encoded, Fused, FusionModel, Preprocess, hash_weights, load_model
from vlarmor.workflow import generate
from vlarmor.workflow.entry_point import cli_context

_ALBEF_WIDTH, _ALBEF_PARAMETER_COUNT = 768, 210_000_000


def _get_peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def _write_source_tar(directory: Path, sample_count: int) -> None:
    scenes = load_scenes("test")
    with (directory / "source.tar").open("wb") as stream, TarWriter(stream, encoder=False) as tar:
        for index in range(sample_count):
            image, captions = scenes.images[index % len(scenes)], scenes.get_captions(index % len(scenes))
            tar.write({"__key__": f"{index}", "png": image.read(), "txt": captions[0].encode()})


def _generate_shards(directory: Path, _sample_count: int) -> None:
    generate("compact-cnn", str(directory / "source.tar"), directory / "shards", "noise")


def _stream_shards(directory: Path, sample_count: int) -> None:
    shards = ShardSet(directory / "shards")
    shards.verify_checksums()
    for _ in islice(ShardStream([shards], 50, seed=0), sample_count // 50):
        pass


def _profile_step(step: Callable[[Path, int], None], directory: Path, sample_count: int) -> tuple[float, float]:
    """Return the CPU seconds of `step`, and the peak memory of this process in MB."""
    with cli_context():
        start = process_time()
        step(directory, sample_count)
    return process_time() - start, _get_peak_megabytes()


def measure_data_path(sizes: list[int]) -> None:
    """Print the time and memory to write and to stream shards, for each sample count in `sizes`.

    The attack is `noise`, which runs no model. The images are 64 px, in one tar file. Each step has its own process.
    """
    print_header("Samples", "Step", "CPU seconds", "Milliseconds per sample", "Peak MB")
    for sample_count in sizes:
        with tempfile.TemporaryDirectory() as directory:
            _write_source_tar(Path(directory), sample_count)
            for label, step in (("write", _generate_shards), ("stream", _stream_shards)):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
                    seconds, peak_mb = executor.submit(_profile_step, step, Path(directory), sample_count).result()
                milliseconds = 1e3 * seconds / sample_count
                print_row(f"{sample_count:,}", label, f"{seconds:.0f}", f"{milliseconds:.2f}", f"{peak_mb:,.0f}")


class _StubFusionModel(FusionModel):
    """Has ALBEF's parameter count and token shapes: 577 x 768 per image, and up to 30 x 768 per caption.

    It reads an image's index from its first pixel and from its captions' first word, so every query is re-ranked.
    """

    def __init__(self, image_count: int) -> None:
        super().__init__(Preprocess((384, 384), (0, 0, 0), (1, 1, 1)))
        self.embeddings = nn.Parameter(torch.randn(image_count, 256))
        self.unused_weights = nn.Parameter(torch.ones(_ALBEF_PARAMETER_COUNT))

    @staticmethod
    def make_image(index: int) -> Tensor:
        return torch.tensor([index % 256, index // 256, 0], dtype=torch.uint8)[:, None, None].repeat(1, 384, 384)

    def embed_images(self, pixels: Tensor, layers: bool) -> Encoded:
        low_byte, high_byte = (255 * pixels[:, :2, 0, 0]).round().long().T
        return Encoded(self.embeddings[low_byte + 256 * high_byte], torch.ones(len(pixels), 577, _ALBEF_WIDTH))

    def embed_texts(self, captions: list[str], layers: bool) -> Encoded:
        embeddings = self.embeddings[[int(caption.split()[0]) for caption in captions]]
        lengths = torch.tensor([len(caption.split()) for caption in captions])
        mask = torch.arange(int(lengths.max())) < lengths[:, None]
        return Encoded(embeddings + torch.randn_like(embeddings), torch.ones(*mask.shape, _ALBEF_WIDTH), mask)

    def fuse(self, image: Encoded, text: Encoded, image_indices: Tensor | None = None) -> Fused:
        return Fused((text.embedding @ image.embedding.T).expand(-1, 2), ())


def measure_gallery(images: int) -> None:
    """Print the peak memory to score `images` images with five captions each, with 128 candidates re-ranked.

    The default is the size of MSCOCO's test split. ALBEF would take a day on a CPU, so a stub with its parameter count
    and token shapes replaces it. This measures the memory of scoring, and not its time.
    """
    image_ids = list(range(images))
    caption_to_image = [image_id for image_id in image_ids for _ in range(5)]
    # 9 to 17 tokens, around MSCOCO's mean of 13. Every 500th caption has the maximum of 30.
    captions = [
        f"{image_id} {index}" + " a" * (28 if index % 500 == 0 else 7 + index % 9)
        for index, image_id in enumerate(caption_to_image)
    ]
    model, keys = _StubFusionModel(images).eval().requires_grad_(False), list(map(str, image_ids))
    gallery = RetrievalSet(
        keys, model.make_image, "", captions, caption_to_image, image_ids, list(range(len(captions)))
    )
    evaluator, start = RetrievalEvaluator(model, cached=False), process_time()
    ranks = evaluator.rank_set(gallery)
    seconds, peak_gb = process_time() - start, _get_peak_megabytes() / 1e3
    print(f"{len(ranks.tr):,} images by {len(ranks.ir):,} captions: peak {peak_gb:.1f} GB, {seconds:.0f} CPU seconds")


def _sample_mixtures(embeddings: Tensor, count: int) -> Tensor:
    """Return `count` unit vectors, each a random weighted sum of three rows of `embeddings`."""
    weights = torch.rand(count, 3).pow(3)
    indices = torch.randint(len(embeddings), (count, 3))
    mixtures = F.embedding_bag(indices, embeddings, mode="sum", per_sample_weights=weights)
    return F.normalize(mixtures, dim=-1, out=mixtures)


def _print_index_recall(label: str, vectors: Tensor, queries: Tensor) -> None:
    approximate = NearestNeighborIndex(vectors, CPU).find_nearest(queries, [np.empty(0, int)] * len(queries), 1000)
    exact = (queries @ vectors.T).topk(1000).indices.numpy()
    for k in (10, 1000):
        recalls = [np.isin(expected[:k], ids[:k]).mean() for expected, ids in zip(exact, approximate, strict=True)]
        print(f"Recall of the nearest {k} among {len(vectors):,} {label}: {100 * np.mean(recalls):.1f}%")


def measure_mining(model: str, train: str, test: str, captions: int, queries: int) -> None:
    """Print the approximate index's recall, and its time to build, reopen and mine, on `captions` captions.

    Each pool vector mixes three embeddings of one modality from the first 1,000 images of `train`. The queries are the
    first `queries` images of `test`, which lie outside the distribution of the captions, as they do in an attack.
    """
    encoder, image_count = load_model(model), captions // 5
    sha256, encoder = hash_weights(encoder), encoder.to_frozen(COMPUTE_DTYPE)
    real_pool, query_pool = (
        EmbeddedPool.from_pairs(encoder, sha256, load_pairs(DataSettings(path=path, limit=limit)))
        for path, limit in ((train, 1000), (test, queries))
    )
    torch.manual_seed(0)
    embeddings = _sample_mixtures(real_pool.images, image_count), _sample_mixtures(real_pool.texts, 5 * image_count)
    pool, settings = EmbeddedPool(make_placeholder_pairs(image_count), *embeddings), NegativeSettings(mode="band")
    with use_empty_cache():
        start = perf_counter()
        NegativeMiner(pool, settings, 0, CPU)
        print(f"Build: {perf_counter() - start:.1f} s")
        start = perf_counter()
        miner = NegativeMiner(pool, settings, 0, CPU)
        print(f"Reopen: {perf_counter() - start:.1f} s")
        start, caption_to_image = perf_counter(), torch.tensor(query_pool.pairs.caption_to_image)
        for index, batch in enumerate(query_pool.pairs.batches(4)):
            miner(batch, query_pool.images[4 * index : 4 * index + 4], query_pool.texts[caption_to_image // 4 == index])
        print(f"Mining: {(perf_counter() - start) / len(query_pool.pairs):.3f} s per image")
        _print_index_recall("captions", pool.texts, query_pool.images)
        _print_index_recall("images", pool.images, query_pool.texts)


def main() -> None:
    """Run the subcommand that the command line names."""
    commands = CommandParser(__doc__)
    parser = commands.add_command("data", measure_data_path)
    parser.add_argument("--sizes", type=int, nargs="+", default=[10_000, 100_000])
    parser = commands.add_command("gallery", measure_gallery)
    parser.add_argument("--images", type=int, default=5000)
    parser = commands.add_command("mining", measure_mining, "model", "train", "test")
    parser.add_argument("--captions", type=int, default=1_000_000)
    parser.add_argument("--queries", type=int, default=32)
    commands.run()


if __name__ == "__main__":
    with cli_context():
        main()
