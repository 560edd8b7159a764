"""Each query's worst rank over a suite of attacks."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ..attacks.registry import ATTACKS
from ..attacks.settings import AttackSettings, Modality
from ..data.pairs import Pairs
from ..data.shards.manifest import Manifest
from .corruptions import ImageCorruption
from .results import Ranks, SuiteAttackResult
from .retrieval_set import RetrievalSet, Samples, split_clean_and_adversarial
from .scoring import RetrievalEvaluator
from .settings import EvaluateSettings


def iter_suite_attacks(
    settings: EvaluateSettings, attack: AttackSettings, modality: Modality
) -> Iterator[AttackSettings]:
    """Yield the attacks of `settings.suite` that support `modality`, derived from `attack`, except margin attacks."""
    cfsa = attack.cfsa.model_copy(update={"tau": -1.0})  # A closed gate can only weaken an attack.
    for name in settings.suite:
        if not ATTACKS[name].retrieval_direction and ATTACKS[name].get_steps_for_modality(modality):
            yield attack.with_attack_name(name, modality=modality, cfsa=cfsa)


def is_unconstrained(manifest: Manifest) -> bool:
    """Return whether no CFSA gate was closed in `manifest`, so its shards can replace the suite's run of the attack."""
    return not manifest.cfsa or manifest.counts.gate_open == manifest.counts.images


class WorstCase:
    """Accumulates each query's maximum rank in the gallery `clean` over a sequence of attacks.

    An attack runs only on images that still have a query with a rank below `depth`, since no other can affect R@depth.
    """

    def __init__(
        self, evaluator: RetrievalEvaluator, clean: RetrievalSet, depth: int, corruption: ImageCorruption | None = None
    ) -> None:
        """`corruption` is applied to the attacked images. The caller applies it to `clean`."""
        self._evaluator, self._clean, self.depth, self._corruption = evaluator, clean, depth, corruption
        ranks = evaluator.rank_set(clean)
        self._tr_ranks, self._ir_ranks = np.array(ranks.tr), np.array(ranks.ir)
        self._caption_to_image = np.array(clean.caption_to_image)
        self.members: list[SuiteAttackResult] = []

    @property
    def ranks(self) -> Ranks:
        """Each query's maximum rank so far, starting from its clean rank."""
        return Ranks(tr=self._tr_ranks.tolist(), ir=self._ir_ranks.tolist())

    def add_ranks(self, ranks: Ranks, members: Sequence[SuiteAttackResult] = ()) -> None:
        """Update the ranks with `ranks` of all queries, and record the attacks `members` that gave them."""
        self._tr_ranks, self._ir_ranks = np.maximum(self._tr_ranks, ranks.tr), np.maximum(self._ir_ranks, ranks.ir)
        self.members += members

    def run_attack(
        self, settings: AttackSettings, pairs: Pairs, attack: Callable[[AttackSettings, Pairs], Samples]
    ) -> None:
        """Call `attack` with `settings` on the gallery's `pairs` that still have a hit, and add its samples."""
        tr_indices = np.flatnonzero(self._tr_ranks < self.depth)
        ir_indices = np.unique(self._caption_to_image[self._ir_ranks < self.depth])
        indices_by_direction = {"tr": tr_indices, "ir": ir_indices, None: np.union1d(tr_indices, ir_indices)}
        image_indices = indices_by_direction[ATTACKS[settings.name].retrieval_direction].tolist()
        self.add_samples(settings, attack(settings, pairs.select(image_indices)) if image_indices else [])

    def add_samples(self, settings: AttackSettings, samples: Samples) -> None:
        """Update the ranks with `samples`, given in gallery order, and record the attack `settings` in `members`."""
        if len(samples):
            attacked = split_clean_and_adversarial(samples)[1]
            attacked = self._corruption(attacked) if self._corruption else attacked
            attacked_keys = set(attacked.keys)
            image_mask = np.array([key in attacked_keys for key in self._clean.keys])
            caption_mask = image_mask[self._caption_to_image]
            for ranks in self._evaluator.rank_in_clean_gallery(attacked, self._clean):
                self._tr_ranks[image_mask] = np.maximum(self._tr_ranks[image_mask], ranks.tr)
                self._ir_ranks[caption_mask] = np.maximum(self._ir_ranks[caption_mask], ranks.ir)
        steps = ATTACKS[settings.name].apply_defaults(settings).steps
        self.record_member(settings.name, settings.modality, steps, len(samples))

    def record_member(self, attack: str, modality: str, steps: int | None, image_count: int) -> None:
        """Append an `attack` on `image_count` images to `members`, with the recall that the ranks now give."""
        tr, ir = (100 * float((ranks == 0).mean()) for ranks in (self._tr_ranks, self._ir_ranks))
        self.members.append(
            SuiteAttackResult(attack=attack, modality=modality, steps=steps, images=image_count, tr=tr, ir=ir)
        )
