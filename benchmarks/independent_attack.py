"""Check a run's `worst-case-image` row against a per-query attack that shares no code with the suite.

python benchmarks/independent_attack.py measured/ --model M --data test.json
"""

import argparse
from collections.abc import Callable

import torch
from torch import Tensor

from vlarmor.data import DataSettings, load_pairs
from vlarmor.data.images import open_image
from vlarmor.evaluation import Results
from vlarmor.models import RetrievalModel, load_model

Margin = Callable[[Tensor, Tensor], Tensor]
"""Maps image embeddings (n, d) and query indices (n,) to the best negative's score minus the best true match's."""
BATCH_SIZE = 16
TEMPERATURE = 0.01


def find_survivors(
    model: RetrievalModel, images: Tensor, queries: Tensor, compute_margin: Margin, eps_255: int, steps: int
) -> list[int]:
    """Return the `queries` that no iterate of momentum PGD on their uint8 `images` breaks. Iterates are rounded."""
    clean = images.float()
    delta, momentum = torch.empty_like(clean).uniform_(-eps_255, eps_255), torch.zeros_like(clean)
    for step in range(steps + 1):
        pixels = ((clean + delta).round().clamp(0, 255) / 255).requires_grad_()
        margins = compute_margin(model.encode_images(pixels).embedding, queries)
        (gradient,) = torch.autograd.grad(margins.sum(), pixels)
        momentum = 0.75 * momentum + gradient / gradient.abs().mean((1, 2, 3), keepdim=True)
        delta = (delta + eps_255 * (1 - step / (steps + 1)) * momentum.sign()).clamp(-eps_255, eps_255)
        clean, delta, momentum, queries = (values[margins < 0] for values in (clean, delta, momentum, queries))
        if not len(queries):
            break
    return queries.tolist()


def check_run(arguments: argparse.Namespace) -> None:
    """Attack the queries that are correct in the run's `worst-case-image` row, and print the recall that remains."""
    model = load_model(arguments.model, "cpu")
    if model.fusion_encoder is not None:
        raise SystemExit("--model must be a dual encoder")
    trial = next(trial for trial in Results.read(arguments.run).trials if trial.attack == "worst-case-image")
    pairs = load_pairs(DataSettings(path=arguments.data, split=arguments.split, limit=trial.counts.images))
    pixels = model.preprocess.canvas(map(open_image, pairs.images))
    images = torch.cat([model.encode_images(batch).embedding for batch in pixels.split(BATCH_SIZE)])
    texts, caption_to_image = model.encode_texts(pairs.captions).embedding, torch.tensor(pairs.caption_to_image)
    is_match = torch.arange(len(pairs))[:, None] == caption_to_image
    negative_scores = (images @ texts.T).masked_fill(is_match, -2).amax(0)

    def compute_tr_margin(embeddings: Tensor, queries: Tensor) -> Tensor:
        """Return the exact margin, with the gradient of a smooth one."""
        scores = embeddings @ texts.T
        negatives, positives = scores.masked_fill(is_match[queries], -2), scores.masked_fill(~is_match[queries], -2)
        smooth = (negatives / TEMPERATURE).logsumexp(1) - (positives / TEMPERATURE).logsumexp(1)
        return (negatives.amax(1) - positives.amax(1)).detach() + (smooth - smooth.detach())

    def compute_ir_margin(embeddings: Tensor, queries: Tensor) -> Tensor:
        return negative_scores[queries] - (embeddings * texts[queries]).sum(1)

    for direction, image_indices, compute_margin in (
        ("tr", torch.arange(len(pairs)), compute_tr_margin),
        ("ir", caption_to_image, compute_ir_margin),
    ):
        image_indices = image_indices[image_indices < (arguments.images or len(pairs))]
        hits = [index for index in range(len(image_indices)) if getattr(trial.attacked, direction)[index] == 0]
        survivor_count = 0
        for start in range(0, len(hits), BATCH_SIZE):
            batch = torch.tensor(hits[start : start + BATCH_SIZE])
            inputs = pixels[image_indices[batch]], batch, compute_margin
            survivor_count += len(find_survivors(model, *inputs, trial.threat_model.eps_255, arguments.steps))
        before, after = (100 * count / len(image_indices) for count in (len(hits), survivor_count))
        print(f"{direction}: R@1 is {before:.1f} in the run, and {after:.1f} after this attack", flush=True)


def main() -> None:
    """Parse the command line and run the check."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="The output directory of `vlarmor measure` for the same model and data.")
    parser.add_argument("--model", required=True)
    parser.add_argument("--data", required=True)
    parser.add_argument("--split")
    parser.add_argument("--images", type=int, help="Check only the queries of this many leading images.")
    parser.add_argument("--steps", type=int, default=100)
    torch.manual_seed(0)
    check_run(parser.parse_args())


if __name__ == "__main__":
    main()
