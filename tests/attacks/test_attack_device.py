"""The properties of Attack that matter on a GPU and that can be tested on a CPU."""

import copy
import pickle
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode

from vlarmor.attacks import Attack
from vlarmor.evaluation import RetrievalEvaluator
from vlarmor.evaluation.retrieval_set import split_clean_and_adversarial
from vlarmor.models import batching, load_model


class SynchronizationCounter(TorchFunctionMode):
    """Counts the calls that would synchronize the host with a device, by copying a value in either direction."""

    count = 0
    TRANSFERS = ("item", "tolist", "cpu", "numpy", "nonzero", "unique", "__bool__", "__int__", "__float__", "tensor")

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        index = args[1] if name == "__getitem__" else ()
        self.count += name in self.TRANSFERS or (name == "arange" and "device" not in kwargs)
        self.count += name == "as_tensor" and not torch.is_tensor(args[0])
        self.count += isinstance(index, list) or getattr(index, "dtype", None) == torch.bool
        return func(*args, **kwargs)


@pytest.mark.parametrize("family", ["albef", "clip", "siglip"])
@pytest.mark.parametrize("name", ["pgd", "co-attack", "sam-aet+cfsa", "sam-aet-fast", "margin-ir"])
def test_synchronization_count_is_independent_of_steps(
    get_model_spec, family, name, make_attack_settings, pairs, pool, monkeypatch
):
    monkeypatch.setattr("vlarmor.models.base._check_pixel_range", lambda pixels: None)  # It reads only CPU tensors.
    model = load_model(get_model_spec(family))

    def count_synchronizations(steps):
        attack = Attack(model, make_attack_settings(name, {"steps": steps}, steps=steps, modality="image"), pool)
        attack(pairs)
        with SynchronizationCounter() as counter:
            attack(pairs)
        return counter.count

    assert count_synchronizations(2) == count_synchronizations(4) > 0


def test_tf32_applies_to_attack_but_not_evaluation(albef, make_attack_settings, pairs):
    model, precisions, conv = copy.deepcopy(albef), [], torch.backends.cudnn.conv
    model.visual_encoder.norm.register_forward_hook(lambda *_: precisions.append(conv.fp32_precision))
    attack = Attack(model, make_attack_settings("pgd"), precision="tf32")
    initial_precision = conv.fp32_precision
    precisions.clear()
    samples = attack(pairs)
    assert set(precisions) == {"tf32"} and attack.resolved_settings["precision"] == "float32"  # A CPU has no TF32.
    precisions.clear()
    RetrievalEvaluator(model).rank_set(split_clean_and_adversarial(samples)[1])
    assert set(precisions) == {"ieee"} and conv.fp32_precision == initial_precision


def test_compiled_attack_matches_eager_and_does_not_modify_model(albef, make_attack_settings, pairs, pool, monkeypatch):
    graphs = []

    def record_graph(graph, _inputs):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=record_graph))
    eager, compiled = (
        Attack(albef, make_attack_settings("sam-aet-fast", compile=enabled), pool) for enabled in (False, True)
    )
    for expected, actual in zip(eager(pairs), compiled(pairs), strict=True):
        assert (expected.adversarial == actual.adversarial).float().mean() > 0.99
    assert graphs and eager.identity == compiled.identity and "forward" not in vars(albef.visual_encoder.blocks[0])


def test_inferred_batch_size_fits_device_memory(clip, monkeypatch):
    bytes_per_image = batching.measure_activation_bytes(clip)
    assert bytes_per_image > 4 * 3 * clip.preprocess.size[0] ** 2 / 10
    monkeypatch.setattr(type(clip), "device", torch.device("cuda"))
    for image_capacity, expected in ((0.1, 1), (20, 16), (1e4, 128)):
        properties = SimpleNamespace(total_memory=4 * image_capacity * bytes_per_image)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _, properties=properties: properties)
        assert batching.infer_image_batch_size(clip) == expected


def test_pickled_sample_excludes_batch_storage(clip, make_attack_settings, pool):
    sample = Attack(clip, make_attack_settings("noise"))(pool)[0]
    assert len(pickle.dumps(sample)) < 3 * sample.clean.numel() + 2000
