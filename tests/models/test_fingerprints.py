import copy

from vlarmor.models.fingerprints import uses_only_library_code


def test_uses_only_library_code_detects_user_hook(clip):
    hooked = copy.deepcopy(clip)
    hooked.network.text_model.register_forward_hook(lambda *_: None)
    assert uses_only_library_code(clip) and not uses_only_library_code(hooked)
