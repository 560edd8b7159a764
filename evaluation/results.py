"""The schema of results.json: the rank of every query, and the metrics that derive from the ranks."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field

from ..attacks.registry import EditKind
from ..data.shards.manifest import CfsaMetadata, Counts
from ..data.threat_model import ThreatModel
from ..models.deployment import DeploymentChecks
from ..runtime.files import read_versioned_json, write_json
from ..runtime.settings import wrap_validation_errors
from ..runtime.storage import StoragePath, resolve_path

FORMAT_VERSION = 1
RESULTS_FILE = "results.json"
WORST_CASE, WORST_CASE_IMAGE = "worst-case", "worst-case-image"
WORST_CASE_TEXT, WORST_CASE_JOINT, ATTACKED_UPLOAD = "worst-case-text", "worst-case-joint", "attacked-upload"
WORST_CASE_ROWS = {"image": WORST_CASE_IMAGE, "text": WORST_CASE_TEXT, "joint": WORST_CASE_JOINT, "word": WORST_CASE}
"""The `attack` of the trial of each worst-case attacker."""

Stage = Literal["before", "after"]
Setting = Literal["transfer", "replay", "white_box"]
Direction = Literal["tr", "ir"]
QueryOutcome = Literal["robust", "repaired", "broken", "regressed", "clean_miss"]
"""At rank 1 under attack: a hit at every stage, only after hardening, at none or only before; or no clean hit."""
Base64Text = Annotated[str, Field(pattern=r"^[A-Za-z0-9+/=]+$")]


class Ranks(BaseModel):
    """The number of negatives ranked above each query's best true match. Rank 0 is a hit at k = 1."""

    tr: list[int]
    """Image to text, one per image."""
    ir: list[int]
    """Text to image, one per caption."""


class TrialKey(BaseModel):
    """The fields that identify the evaluation of one model on one shard set."""

    model: str
    stage: Stage
    setting: Setting
    attack: str
    source: str
    """The model on which the examples were generated."""
    arm: str | None = None
    """The attack's label in a study."""
    variant: str | None = None
    """How an additional measurement differs from the run's threat model, such as `JPEG 75` or `eps 4/255`."""


class SuiteAttackResult(BaseModel):
    """One attack of a worst-case suite, with the cumulative recall after it."""

    attack: str
    modality: str
    steps: int | None
    images: int
    """The number of images that it attacked: those that still had a hit."""
    tr: float
    ir: float
    """R@1 in percent under this attack and all preceding ones."""


class Trial(TrialKey):
    """The per-query ranks of one model on one shard set, with their provenance."""

    model_sha256: str
    base_sha256: str | None = None
    """For a hardened model, the weight hash of its base model."""
    source_sha256: str
    shards_sha256: str
    data: str
    data_sha256: str
    threat_model: ThreatModel
    edits: list[EditKind] = []
    """The kinds of caption edit that the attacker may make. If it is empty with a word budget, any word."""
    cfsa: CfsaMetadata | None
    counts: Counts
    skipped: int
    attack_settings: dict[str, Any] | None = None
    """The settings that determine the attack's strength. Two trials are paired only if these are equal."""
    training_image_count: int | None = None
    """The number of gallery images that the model or an ancestor was trained or validated on, or None if unchecked."""
    merged_image_count: int = 0
    merged_caption_count: int = 0
    """Copies of an image, and repeats of a caption, which count as one item with their first occurrence."""
    rerank_depth: int | None = None
    precision: str | None = None
    seconds_an_image: float | None = None
    peak_bytes: int | None = None
    """`precision`, `seconds_an_image` and `peak_bytes` describe the attack's generation run."""
    position: float | None = None
    """The coordinate on a study's axis."""
    owner: list[int]
    """The image index of each caption."""
    clean: Ranks
    attacked: Ranks
    noise: Ranks | None = None
    """The ranks under random noise of the same eps."""
    members: list[SuiteAttackResult] = []
    depth: int | None = None
    """For a worst case: its attacks, and the largest k for which it is valid."""
    unseen: bool | None = None
    """For transfer in a hardening run: whether training used neither this surrogate nor this attack."""

    @property
    def may_falsify_captions(self) -> bool:
        """Whether the attacker may substitute a word that makes a caption false."""
        return bool(self.threat_model.words) and (not self.edits or "word" in self.edits)


class SpamTrial(TrialKey):
    """The ranks of uploaded images for their target queries, in a clean gallery of `gallery_size` images."""

    model_sha256: str
    threat_model: ThreatModel
    queries_per_image: int
    gallery_size: int
    query_to_image: list[int]
    """For each target query, the index of its upload."""
    clean: list[int]
    attacked: list[int]
    """For each target query, the number of images ranked above the upload, without and with its perturbation."""


class SpamRow(TrialKey):
    """The percentage of a spam trial's target queries for which the upload is in the top `k`."""

    queries_per_image: int
    k: int
    images: int
    clean_rate: float
    """Without the perturbation."""
    rate: float
    rate_low: float
    rate_high: float


class MetricRow(TrialKey):
    """A trial's rates in percent for one `direction` and `k`. An ASR is None if there is no clean hit."""

    direction: Direction
    k: int
    images: int
    clean_recall: float
    robust_recall: float
    asr: float | None
    asr_low: float | None
    asr_high: float | None
    asr_common: float | None
    """The ASR on the queries that are clean hits both before and after hardening. None for an unpaired trial."""
    clean_recall_low: float | None = None
    clean_recall_high: float | None = None
    robust_recall_low: float | None = None
    robust_recall_high: float | None = None
    asr_common_low: float | None = None
    asr_common_high: float | None = None


class Estimate(BaseModel):
    """A point estimate with its 95% confidence interval."""

    value: float
    low: float
    high: float


class MetricDelta(TrialKey):
    """The metrics after hardening minus those before, in percentage points, on the same resamples."""

    direction: Direction
    k: int
    clean_recall: Estimate
    robust_recall: Estimate
    asr: Estimate | None
    asr_common: Estimate | None


class Finding(BaseModel, frozen=True):
    """A failed sanity check. `text` is a predicate whose subject is `model`."""

    kind: str
    model: str
    text: str

    @property
    def sentence(self) -> str:
        """`model` and `text` as a complete sentence."""
        return f"{self.model} {self.text}."


class RetrievalExample(BaseModel):
    """A base64 `png`, its first `caption`, the retrieved caption (`answer`) and whether it is a match (`right`)."""

    png: Base64Text
    caption: str
    answer: str
    right: bool


class Example(BaseModel):
    """The retrieval outcome of one sample, clean and attacked."""

    name: str
    stage: Stage
    attack: str
    clean: RetrievalExample
    attacked: RetrievalExample


class SearchPanel(BaseModel):
    """The gallery indices `top` of the first results for `query`, and whether each is a true match."""

    stage: Stage
    is_attacked: bool
    query: str
    is_perturbed: bool
    """Whether the attacker perturbed the query's true image."""
    rank: int
    top: list[int]
    matches: list[bool]


class SearchExample(BaseModel):
    """One text query, whose true image is `image_index`, clean and attacked at each stage."""

    outcome: QueryOutcome
    image_index: int
    panels: Annotated[list[SearchPanel], Field(min_length=1)]


class SearchExamples(BaseModel):
    """A sample of the text queries under the row `attack`, in proportion to `outcome_counts`."""

    attack: str
    outcome_counts: dict[QueryOutcome, int]
    examples: list[SearchExample]
    thumbnails: dict[int, Base64Text]
    """A JPEG of each clean image that the examples show, by gallery index."""


class TrainingHistory(BaseModel):
    """The method, duration, losses and validation recalls of a hardening run."""

    method: str
    seconds: float
    losses: list[dict[str, float]]
    """The losses by name, one dict per step."""
    validation: list[dict[str, float]]
    """One dict per validation, with its `step` and the mean `clean` and `robust` R@1."""


class Results(BaseModel):
    """The `trials` of a run, and the metric `rows`, paired `changes` and `findings` that derive from them."""

    format_version: int = FORMAT_VERSION
    notes: list[str] = []
    """Caveats for interpreting the metrics."""
    axis: str | None = None
    """For a study, the quantity that each trial's `position` measures."""
    findings: list[Finding] = []
    rows: list[MetricRow]
    changes: list[MetricDelta] = []
    trials: list[Trial]
    training: TrainingHistory | None = None
    deployment: DeploymentChecks | None = None
    """From the record of the hardened model."""
    examples: list[Example] = []
    searches: SearchExamples | None = None
    spam_trials: list[SpamTrial] = []
    spam_rows: list[SpamRow] = []
    command: str | None = None
    """The command that reproduces the measurement."""

    def write(self, output_directory: StoragePath) -> None:
        """Write results.json to `output_directory`."""
        write_json(output_directory / RESULTS_FILE, self.model_dump(mode="json"), indent=None)

    @classmethod
    def read(cls, path: StoragePath | str) -> Self:
        """Read the results file or run directory at `path`. Raises VlarmorError for invalid or unsupported content."""
        path = resolve_path(path)
        path = path / RESULTS_FILE if path.is_dir() else path
        with wrap_validation_errors(path):
            return cls.model_validate(read_versioned_json(path, FORMAT_VERSION))
