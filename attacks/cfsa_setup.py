"""The preparation of CFSA: selecting the layers to attack, and calibrating the gate."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, Self

import torch

from ..data.pairs import Pairs
from ..data.shards.manifest import ArtifactReference, CfsaMetadata
from ..models.adapters.ensemble import Ensemble
from ..models.base import FusionModel, RetrievalModel, hash_weights, share_digests
from ..models.embeddings import Embedder
from ..models.loading import load_model
from ..runtime.cache import Tensors
from ..runtime.distributed import single_process_scope
from ..runtime.errors import VlarmorError
from ..runtime.logging import get_logger
from ..runtime.progress import track_progress
from .objectives.hidden_state import has_hidden_states
from .resources import AttackResources, compute_text_input_digests
from .settings import CfsaSettings
from .state import AttackState
from .text.search import find_content_word_spans
from .timing import StageTimer

logger = get_logger(__name__)


@dataclass(frozen=True)
class CfsaSetup:
    """The layers whose hidden states CFSA attacks, and the model that they belong to."""

    layers: Literal["fusion", "borrowed", "towers", "embeddings", "skipped"]
    fusion_model: FusionModel | None = None
    second_surrogate: ArtifactReference | None = None
    """Identifies `fusion_model` if that is not the surrogate."""

    @classmethod
    def from_surrogate(cls, surrogate: RetrievalModel, members: list[ArtifactReference], layers: str) -> Self:
        """Select layers of the frozen `surrogate` for `layers`, which is `auto`, `towers` or `skip`.

        `members` identifies the members of an ensemble, of which `auto` uses the first with a fusion encoder.
        """
        if layers == "skip":
            return cls("skipped")
        if layers == "auto" and surrogate.fusion_encoder is not None:
            return cls("fusion", surrogate.fusion_encoder)
        if layers == "auto" and isinstance(surrogate, Ensemble):
            for member, reference in zip(surrogate.members, members, strict=True):
                if member.fusion_encoder is not None:
                    return cls("borrowed", member.fusion_encoder, reference)
        return cls("towers" if has_hidden_states(surrogate) else "embeddings")

    @classmethod
    def from_second_surrogate(cls, spec: str, like: RetrievalModel) -> Self:
        """Load the fusion encoder of `spec`, frozen, on the device and in the dtype of `like`.

        Raises VlarmorError if the model has none.
        """
        model = load_model(spec, like.device)
        share_digests(model, spec)
        if model.fusion_encoder is None:
            raise VlarmorError(f"attack.cfsa.layers: {model.name} has no fusion encoder")
        reference = ArtifactReference(name=model.name, sha256=hash_weights(model))
        return cls("borrowed", model.fusion_encoder.to_frozen(like.dtype), reference)

    def build_metadata(
        self, surrogate: RetrievalModel, tau: float | None, calibrate_tau: Callable[[], float]
    ) -> CfsaMetadata:
        """Return the manifest entry. If `tau` is None, it is -1 for a hardened `surrogate`, else `calibrate_tau()`."""
        if self.layers == "skipped":
            return CfsaMetadata(layers="skipped")
        if self.layers == "towers":
            logger.info(f"CFSA uses the towers' own layers of {surrogate.name}, which extends the paper's method.")
        if self.layers == "embeddings":
            logger.warning(
                f"{surrogate.name} does not return hidden states for both encoders, so CFSA attacks its embeddings."
            )
        if tau is None and surrogate.is_hardened:
            # The model is most robust on the pool, which it was trained on. A gate calibrated there would stay closed
            # on new images, and the weaker attack would overestimate robustness.
            tau = -1.0
        return CfsaMetadata(
            layers=self.layers,
            second_surrogate=self.second_surrogate,
            tau=calibrate_tau() if tau is None else tau,
            calibrated=tau is None,
        )


def _fingerprint_editor(resources: AttackResources, pairs: Pairs) -> object:
    """Return the digests of the editor's local files, and its edits of a few captions, which identify a hub model."""
    if resources.caption_editor is None:
        return None
    requests = [(caption, span) for caption in pairs.get_captions(0) for span in find_content_word_spans(caption)]
    return compute_text_input_digests(resources.settings), resources.caption_editor(requests)


class GateCalibrator:
    """Calibrates tau, and retains the first-stage states, because the calibration pairs are often attacked next."""

    def __init__(self, settings: CfsaSettings, timer: StageTimer) -> None:
        self._settings, self._timer = settings, timer
        self._states: dict[str, tuple[AttackState, Counter[str]]] = {}
        """By batch digest: the state, and the seconds per stage that it took."""

    def calibrate_tau(
        self,
        resources: AttackResources,
        pool: Pairs,
        identity: dict[str, Any],
        run_first_stage: Callable[[Pairs], Iterable[tuple[Pairs, AttackState]]],
    ) -> float:
        """Return the tau that `gate_rate` of the first `calibration_size` images of `pool` exceed.

        `run_first_stage` yields each batch with its state, and its time counts as setup. The result is cached under
        the attack's `identity` and a fingerprint of the caption editor of `resources`.
        """
        pairs = pool.take_first(self._settings.calibration_size)

        def compute_tau() -> Tensors:
            with track_progress("Calibrating the gate", len(pairs)) as advance:
                snapshot = self._timer.seconds.copy()
                for batch, state in run_first_stage(pairs):
                    self._states[batch.digest] = state, self._timer.reassign_seconds(snapshot, "setup")
                    snapshot = self._timer.seconds.copy()
                    advance(len(batch))
            scores = torch.cat([state.compute_similarity() for state, _ in self._states.values()])
            return {"tau": torch.tensor(float(scores.quantile(1 - self._settings.gate_rate)), dtype=torch.float64)}

        with single_process_scope():
            embedder, inputs = (
                Embedder(resources.surrogate, identity["surrogate"]),
                [identity, _fingerprint_editor(resources, pairs)],
            )
            return float(embedder.get_or_compute("gates", inputs, pool.captions, compute_tau)["tau"])

    def pop_state(self, pairs: Pairs) -> AttackState | None:
        """Remove and return the state retained for the batch `pairs`, if any, and add its stage times to the timer."""
        if not self._states or pairs.digest not in self._states:  # The digest reads every image.
            return None
        state, seconds = self._states.pop(pairs.digest)
        self._timer.seconds.update(seconds)
        return state

    def clear_states(self) -> None:
        """Discard the retained states, which are invalid once the surrogate's weights change."""
        self._states.clear()
