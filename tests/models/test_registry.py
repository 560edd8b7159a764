import pkgutil

import pytest

from vlarmor.models.registry import FAMILIES, list_exported_families


@pytest.mark.parametrize("scheme", [scheme for scheme, family in FAMILIES.items() if family.loader])
def test_family_loader_resolves_to_function(scheme):
    assert callable(pkgutil.resolve_name(FAMILIES[scheme].loader))


def test_list_exported_families_excludes_user_code():
    assert list_exported_families() == ["albef", "hf", "open_clip", "towers"]
