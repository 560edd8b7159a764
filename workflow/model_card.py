"""Adding the results of a run to the card of an exported model."""

from pathlib import Path

from ..evaluation.reporting.attackers import build_attacker_tables, build_spam_tables
from ..evaluation.reporting.summary import format_summary
from ..evaluation.results import Results
from ..models.card import add_measurement, format_results
from ..models.loading import find_record_directory
from ..models.specs import RECORD_FILE, parse_spec
from ..runtime.distributed import run_on_main_process
from ..runtime.errors import VlarmorError
from ..runtime.files import get_cache_path, hash_json
from ..runtime.logging import get_logger
from ..runtime.markdown import escape_markdown, format_table
from ..runtime.storage import StoragePath, is_url, resolve_path

logger = get_logger(__name__)


def _format_measurement(results: Results) -> str:
    trial = results.trials[0]
    has_attack = any(trial.attack != "none" for trial in results.trials)
    summary = format_summary(results) if has_attack else []
    paragraphs = [
        escape_markdown(" ".join([*summary, *(finding.sentence for finding in results.findings), *results.notes])),
        *(
            f"{escape_markdown(table.title)}:\n\n{format_table(table.header, table.rows)}"
            for table in [*build_attacker_tables(results), *build_spam_tables(results)]
            if has_attack
        ),
        format_results([row.model_dump() for row in results.rows if row.k == 1 and not row.variant]),
    ]
    return "\n\n".join(
        [f"### {trial.counts.images} images of {escape_markdown(trial.data)}", *filter(None, paragraphs)]
    )


def update_model_card(directory: StoragePath, results: Results) -> None:
    """Add `results` to the card of the export in `directory`. They replace earlier ones of the same tests and data."""
    tests = [(trial.stage, trial.attack, trial.data_sha256, trial.threat_model.eps) for trial in results.trials]
    run_on_main_process(lambda: add_measurement(directory, hash_json(tests)[:12], _format_measurement(results)))


def add_results_to_export(spec: str, results: Results) -> None:
    """Call `update_model_card` if `spec` names an export outside the cache. A failed write is a warning."""

    def update_export() -> None:
        directory = resolve_path(spec) if is_url(spec) else find_record_directory(*parse_spec(spec))
        if directory is None or (isinstance(directory, Path) and directory.is_relative_to(get_cache_path())):
            return
        try:
            if (directory / RECORD_FILE).exists():
                update_model_card(directory, results)
                logger.info(f"Added to the model card in {directory}")
        except (OSError, VlarmorError) as error:
            logger.warning(f"The results were not added to the model card in {directory}: {error}")

    run_on_main_process(update_export)
