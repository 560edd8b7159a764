"""Score hardened dual encoders in about a minute each, by margins that vary less than recall does on few images."""

import argparse

import torch
from torch import Tensor

from vlarmor.attacks.image.pgd import LinfBall, ProjectedGradientAscent
from vlarmor.data import load_pairs
from vlarmor.data.images import open_image
from vlarmor.data.pairs import Pairs
from vlarmor.models import RetrievalModel, load_model
from vlarmor.models.batching import encode_captions

ATTACK_STEPS = 4
ATTACK_TEMPERATURE = 0.2
BATCH_SIZE = 16


@torch.no_grad()
def compute_margins(model: RetrievalModel, pairs: Pairs, image_count: int, eps: float) -> tuple[Tensor, Tensor]:
    """Return the clean and the attacked image-to-text margin of the first `image_count` images of `pairs`.

    A margin is the best true caption's cosine minus the best other one's, in standard deviations of the clean cosines.
    """
    texts = encode_captions(model, pairs.captions).embedding
    pixels = model.preprocess.canvas(map(open_image, pairs.images[:image_count])).to(model.device) / 255
    is_match = (torch.arange(len(pixels))[:, None] == torch.tensor(pairs.caption_to_image)).to(model.device)
    images = torch.cat([model.encode_images(batch).embedding for batch in pixels.split(BATCH_SIZE)])
    std = (images @ texts.T).std(1).mean()

    def compute_margin(embeddings: Tensor, mask: Tensor, temperature: float = 1e-3) -> Tensor:
        logits = embeddings @ texts.T / (std * temperature)
        return temperature * (
            logits.where(mask, -torch.inf).logsumexp(1) - logits.where(~mask, -torch.inf).logsumexp(1)
        )

    def attack_batch(clean: Tensor, mask: Tensor) -> Tensor:
        adversarial, _ = ProjectedGradientAscent(ATTACK_STEPS, eps, momentum=0.5, decay=True).run(
            lambda point: -compute_margin(model.encode_images(point).embedding, mask, ATTACK_TEMPERATURE),
            LinfBall(clean, eps),
            clean,
        )
        return compute_margin(model.encode_images(adversarial).embedding, mask)

    attacked = map(attack_batch, pixels.split(BATCH_SIZE), is_match.split(BATCH_SIZE))
    return compute_margin(images, is_match), torch.cat(list(attacked))


def main() -> None:
    """Print one row of mean margins per model."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--data", required=True, help="validation pairs, whose captions are the gallery")
    parser.add_argument("--images", type=int, default=32, help="the number of images to attack")
    parser.add_argument("--eps-255", type=int, default=2)
    arguments = parser.parse_args()
    pairs = load_pairs(arguments.data)
    print("| Model | Clean margin | Attacked margin |\n| --- | --- | --- |")
    for spec in arguments.models:
        clean, attacked = compute_margins(load_model(spec), pairs, arguments.images, arguments.eps_255 / 255)
        print(f"| {spec} | {clean.mean():.2f} | {attacked.mean():.2f} |")


if __name__ == "__main__":
    main()
