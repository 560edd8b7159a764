import pytest

from support import write_annotations
from vlarmor.attacks import Attack, write_shards
from vlarmor.data.pairs import Pairs
from vlarmor.demo.dataset import load_scenes
from vlarmor.evaluation import Results, RetrievalEvaluator, aggregate_trials
from vlarmor.evaluation.results import Ranks
from vlarmor.workflow import generate, harden, run
from vlarmor.workflow.recipe import HardenRecipe


@pytest.fixture(scope="session")
def control_shards(albef, make_attack_settings, tmp_path_factory):
    """Twelve test scenes under the attack `none`."""
    gallery = load_scenes("test").take_first(12)
    return write_shards(Attack(albef, make_attack_settings("none")), gallery, tmp_path_factory.mktemp("control"), 5)


@pytest.fixture(scope="session")
def control_trial(clip, control_shards):
    return RetrievalEvaluator(clip).run_trial(control_shards, "before", "transfer")


@pytest.fixture(scope="session")
def make_pairs():
    """A factory of `Pairs` from (test scene index, captions) items."""
    scenes = load_scenes("test")

    def build_pairs(*items):
        named_items = (
            (f"{index}.png", scenes.images[scene_index], captions)
            for index, (scene_index, captions) in enumerate(items)
        )
        return Pairs.from_items("test", named_items)

    return build_pairs


@pytest.fixture(scope="session")
def lineage_specs(color_histogram_spec, tmp_path_factory):
    """The specs of a base model, its child hardened on 4 train scenes, and its grandchild hardened on 4 val scenes."""
    directory, specs = tmp_path_factory.mktemp("lineage"), [color_histogram_spec]
    for split in ("train", "val"):
        shards = generate(specs[-1], load_scenes(split).take_first(4), directory / f"shards-{split}", "noise")
        specs.append(harden(specs[-1], shards, directory / f"model-{split}", {"epochs": 1, "lr": 1e-5, "denoise": 0}))
    return specs


@pytest.fixture(scope="session")
def generate_margin_shards():
    """A function that attacks 24 test scenes with `margin-tr` on `model`, with any `overrides` of the settings."""

    def generate_shards(model, output_directory, **overrides):
        attack = {"name": "margin-tr", "eps": "10/255", "steps": 4, "modality": "image"} | overrides
        return generate(model, load_scenes("test").take_first(24), output_directory, attack)

    return generate_shards


@pytest.fixture(scope="session")
def markup():
    """HTML and Rich markup, which every output format must show literally."""
    return "<img src=x id=injected> <script>document.title='run'</script> [red]"


@pytest.fixture(scope="session")
def run_directory(color_histogram_spec, masked_lm, get_model_spec, markup, tmp_path_factory):
    """The output of a run without training, on 16 scenes whose captions contain `markup`."""
    output_directory, scenes = tmp_path_factory.mktemp("run"), load_scenes("test").take_first(16)
    items = (
        (name, image, [f"{scenes.get_captions(index)[0]} {markup}"])
        for index, (name, image) in enumerate(zip(scenes.names, scenes.images, strict=True))
    )
    data = write_annotations(tmp_path_factory.mktemp("data"), Pairs.from_items("markup", items))
    attack = {"name": "margin-tr", "eps": "6/255", "steps": 3, "masked_lm": masked_lm}
    evaluate = {"suite": ["margin-ir"], "steps": [3], "eps": ["2/255"], "jpeg": [30], "resize": [0.5], "examples": 2}
    evaluate |= {"edits": 6, "spam": {"images": 3, "queries_per_image": [1, 4], "steps": 4}}
    evaluate |= {"surrogates": [get_model_spec("clip")], "transfer": ["pgd"]}
    run(
        HardenRecipe(
            output=str(output_directory),
            model=color_histogram_spec,
            data={"train": data, "test": data},
            attack=attack,
            train=None,
            evaluate=evaluate,
        )
    )
    return output_directory


@pytest.fixture(scope="session")
def make_hardening_results(run_directory):
    """A factory of results in which the given numbers of the 16 queries are robust before and after hardening."""
    template = next(trial for trial in Results.read(run_directory).trials if trial.attack == "margin-tr")

    def build_results(robust_count_before, robust_count_after, setting="white_box", **overrides):
        def build_trial(stage, robust_count):
            clean, attacked = [0] * 15 + [3], [0] * robust_count + [20] * (16 - robust_count)
            ranks = {"clean": Ranks(tr=clean, ir=clean), "attacked": Ranks(tr=attacked, ir=attacked), "noise": None}
            labels = {"model": stage, "model_sha256": f"{stage}{robust_count}", "stage": stage, "setting": setting}
            return template.model_copy(update=ranks | labels | overrides)

        return aggregate_trials([build_trial("before", robust_count_before), build_trial("after", robust_count_after)])

    return build_results
